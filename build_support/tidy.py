"""Runs clang-tidy on C++ and CUDA sources: `python -m build_support.tidy FILE ...`."""

import subprocess
import sys
import sysconfig
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_support.compile import job_count
from build_support.cuda import Toolkit, choose_toolkit
from build_support.target import require_torch
from build_support.units import (
    COMMON_FLAGS,
    GCC_SCHEDULING,
    JOINED,
    ROOT,
    Unit,
    join,
    list_units,
    system_includes,
)

_EMULATION = "tests/cuda_emulation"
# The clang-tidy wheel has no omp.h, and clang does not know all of GCC's warnings.
_GCC_ONLY = {"-fopenmp", "-Wno-maybe-uninitialized", *GCC_SCHEDULING}
# libstdc++ 12's own std::stable_sort calls a deprecated function, and clang reports it.
_CLANG_ONLY = ["-Wno-deprecated-declarations"]


def _units(sources: list[Path]) -> list[Unit]:
    """Files of the extension get the build's flags. CUDA is read as C++, under its emulation."""
    torch = require_torch()
    toolkit = choose_toolkit(torch)
    built = defaultdict(list)
    for unit in list_units(torch, toolkit if isinstance(toolkit, Toolkit) else None):
        built[unit.source].append(unit)
    headers = torch.root / "include"
    folders = [headers, headers / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]
    general = [*COMMON_FLAGS, "-Wall", "-Wextra", *system_includes(*folders)]
    emulated = ["-x", "c++", f"-I{_EMULATION}/include", *general, "-Wno-unknown-pragmas"]

    units = []
    for index, source in enumerate(sources):
        if source.suffix == ".cu" and source.is_relative_to("examples"):
            continue  # a launch with <<< >>> is not C++
        if source.suffix == ".cu" or source.is_relative_to(_EMULATION):
            units.append(Unit(source, emulated))
        elif variants := built[source]:
            # Instruction sets differ only in the headers that all CPU kernels share.
            units.append(variants[index % len(variants)])
        else:
            units.append(Unit(source, general))
    return units


def _passes(unit: Unit) -> bool:
    flags = [flag for flag in unit.flags if flag not in _GCC_ONLY]
    command = ["clang-tidy", "--quiet", str(unit.source), "--", *flags, *_CLANG_ONLY]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(run.stdout + run.stderr, flush=True)
    return run.returncode == 0


def main(files: list[str]) -> int:
    units = _units(sorted(Path(file) for file in files if file.endswith((".cpp", ".cu"))))
    units = join(units, [*JOINED, "csrc/kernels/cuda"], Path("build/tidy"))
    with ThreadPoolExecutor(job_count()) as pool:
        failed = list(pool.map(_passes, units)).count(False)
    print(f"clang-tidy: {failed} of {len(units)} translation units have findings")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
