"""Compiles the test extensions, once for each content and torch."""

import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = ROOT / "dtensor_rules" / "include"
TORCH = Path(torch.__file__).parent
COMPILER = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++20", f"-I{INCLUDE}"]
TORCH_HEADERS = ["-isystem", str(TORCH / "include")]


@functools.cache
def build(name):
    source = Path(__file__).with_name("extensions") / f"{name}.cpp"
    command = [*COMPILER, *TORCH_HEADERS, "-O0", "-DNDEBUG", "-fPIC", "-shared", str(source)]
    command += [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    texts = [path.read_text() for path in (source, *sorted(INCLUDE.rglob("*.h")))]
    digest = hashlib.sha256(repr((command, torch.__version__, texts)).encode())
    library = ROOT / "build" / "test-extensions" / f"{name}-{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:  # ranks get here together
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*command, "-o", str(library.with_suffix(".tmp"))], check=True)
            library.with_suffix(".tmp").replace(library)
    return library


def load_broken():
    torch.ops.load_library(str(build("broken")))
    torch.ops.broken.take_calls()
    return torch.ops.broken
