"""Runs the shipped .cu files on the host, under ASan and UBSan, against float64.

This checks indexing, alignment, barriers and arithmetic. It says nothing of speed, streams or the
GPU's own maths functions.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
KERNELS = sorted(path.stem for path in (ROOT / "csrc/kernels/cuda").glob("*.cu"))
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def ninja_file(compiler, torch_headers):
    """Paths are relative to a folder in build/, so the checkout's own may hold anything."""
    tests, csrc = "../../tests/cuda_emulation", "../../csrc"
    includes = f"-I{tests}/include -I{csrc} -isystem {shlex.quote(str(torch_headers))}"
    command = f"{compiler} -std=c++20 -g1 -Wall -Wextra -Wno-unknown-pragmas {includes}"
    lines = [
        "rule compile",
        f"  command = {command.replace('$', '$$')} $flags -MMD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {compiler} {SANITIZERS} $in -o $out",
    ]
    for name in ("emulator", "matrix"):
        lines += [f"build {name}.o: compile {tests}/{name}.cpp", "  flags = -O1"]
    for name in KERNELS:
        lines += [
            f"build {name}.o: compile {csrc}/kernels/cuda/{name}.cu",
            f"  flags = {SANITIZERS}",
            f"build {name}_test.o: compile {tests}/{name}_test.cpp",
            f"build {name}: link {name}.o {name}_test.o emulator.o matrix.o",
        ]
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def programs():
    folder = ROOT / f"build/cuda_emulation-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    headers = Path(torch.__file__).parent / "include"
    (folder / "build.ninja").write_text(ninja_file(os.environ.get("CXX", "g++"), headers))
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
    build = subprocess.run([ninja], cwd=folder, capture_output=True, text=True, timeout=900)
    assert build.returncode == 0, build.stdout + build.stderr
    return folder


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_match_float64(name, programs):
    # LeakSanitizer needs ptrace, which containers often forbid, and the kernels allocate nothing.
    env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    run = subprocess.run([programs / name], env=env, capture_output=True, text=True, timeout=600)
    last_case = run.stdout.splitlines()[-1:]
    assert last_case, run.stderr
    assert run.returncode == 0, f"{last_case[0]}\n{run.stderr}"
