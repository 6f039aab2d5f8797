"""What nvcc makes of the kernels: no register spills, and 128-bit accesses on aligned paths."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from build_support.compile import job_count
from build_support.units import COMMON_FLAGS, ROOT

NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
SOURCES = sorted(path.relative_to(ROOT) for path in ROOT.glob("csrc/kernels/cuda/*.cu"))
WIDE = r"\.global(\.\w+)*?\.(v4\.[ubf]32|v2\.[ubf]64)"

pytestmark = pytest.mark.skipif(NVCC is None, reason="needs nvcc")


def compile_for_h100(source, folder):
    """The PTX, and the assembler's report."""
    flags = [*COMMON_FLAGS, "-O3", "--expt-relaxed-constexpr", "-arch=sm_90", "-Xptxas=-v"]
    output = ["--cubin", "--keep", f"--keep-dir={folder}", "-o", folder / f"{source.stem}.cubin"]
    run = subprocess.run([NVCC, *flags, *output, source], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return Path(folder, f"{source.stem}.ptx").read_text(), run.stderr


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ptx")
    with ThreadPoolExecutor(job_count()) as pool:
        return {source: pool.submit(compile_for_h100, source, folder) for source in SOURCES}


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_nothing_lives_in_local_memory(source, compiled):
    _, report = compiled[source].result()
    frames = re.findall(
        r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill", report
    )
    assert frames
    assert [name for name, stack, spilled in frames if int(stack) or int(spilled)] == []


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_kernels_of_full_packs_move_128_bits(source, compiled):
    ptx, _ = compiled[source].result()
    kernels = dict(body.split("(", 1) for body in ptx.split(".entry ")[1:])
    # In a mangled name, Li8E is the template argument 8: the elements in a pack.
    packed = {n: code for n, code in kernels.items() if re.search(r"Li[248]E|logits_kernel", n)}
    assert len(packed) >= 4
    for name, code in packed.items():
        assert re.search(f"ld{WIDE}", code), name
        assert re.search(f"st{WIDE}", code) or "LogitStatisticsArgs" in name, name
