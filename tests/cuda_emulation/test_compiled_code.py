"""What nvcc makes of the kernels: no register spills, 128-bit accesses, and loads in flight."""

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


def kernels_of(compiled, pattern):
    """The PTX of each kernel whose mangled name matches."""
    entries = [it for done in compiled.values() for it in done.result()[0].split(".entry ")[1:]]
    kernels = dict(entry.split("\n}\n")[0].split("(", 1) for entry in entries)
    found = {name: code for name, code in kernels.items() if re.search(pattern, name)}
    assert len(found) >= 4
    return found.items()


def most_loads_in_flight(code):
    """Reading from the top, the most loads from global memory whose results are not yet used."""
    pending, most = set(), 0
    for line in code.splitlines():
        registers = re.findall(r"%\w+", line)
        if "ld.global" in line:
            pending.add(registers[0])
            most = max(most, len(pending))
        elif pending.intersection(registers[1:]):
            pending.clear()
    return most


def test_elementwise_kernels_of_full_packs_move_128_bits(compiled):
    # In a mangled name, Li8E is the template argument 8: the elements in a pack.
    for name, code in kernels_of(compiled, "elementwise_kernelILi[248]E"):
        assert re.search(f"ld{WIDE}", code), name
        assert re.search(f"st{WIDE}", code), name


def test_rows_of_any_width_move_128_bits_with_8_loads_in_flight(compiled):
    """These are all the kernels of rows: there is none for odd widths."""
    for name, code in kernels_of(compiled, "^(?!.*(elementwise|ColumnShare|sum_columns))"):
        assert re.search(r"cp\.async\.cg\.shared\.global .*, 16;", code), name
        assert set(re.findall(r"cp\.async\.wait_\w+ ?\d*", code)) == {"cp.async.wait_group 7"}, name
        assert re.search(f"st{WIDE}", code) or "LogitStatisticsArgs" in name, name


def test_the_next_weights_are_loaded_before_the_store(compiled):
    for name, code in kernels_of(compiled, "rms_norm_(backward_)?kernel"):
        last_loop = code.rpartition("cp.async.wait_group")[2]
        assert re.search(f"(ld|st){WIDE}", last_loop)[1] == "ld", name


def test_columns_have_8_loads_in_flight(compiled):
    for name, code in kernels_of(compiled, "ColumnShare|sum_columns"):
        assert most_loads_in_flight(code) >= 8, name


def test_rows_compile_for_a_gpu_without_asynchronous_copies(tmp_path):
    flags = [*COMMON_FLAGS, "--expt-relaxed-constexpr", "-arch=sm_75", "--ptx"]
    command = [NVCC, *flags, "-o", tmp_path / "old.ptx", "csrc/kernels/cuda/cross_entropy.cu"]
    subprocess.run(command, cwd=ROOT, check=True)
    assert "cp.async" not in (tmp_path / "old.ptx").read_text()
