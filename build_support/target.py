"""Finds the torch of the environment being installed into, which build isolation hides."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from build_support import BuildError

OLDEST_TORCH = (2, 11)

# Reads torch/version.py without importing torch, which takes seconds.
_PROBE = """
import sys
del sys.path[0]
import importlib.util, json, os, runpy, sysconfig
root = os.path.dirname(importlib.util.find_spec("torch").origin)
facts = runpy.run_path(os.path.join(root, "version.py"))
print(json.dumps([sysconfig.get_config_var("SOABI"), root, facts["__version__"], facts["cuda"]]))
"""


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str
    cuda: str | None

    @property
    def tag(self) -> str:
        """Names the folder in which dtensor_rules/_extension.py looks for this build."""
        return f"torch-{self.version}"


def _front_end() -> str | None:
    """The interpreter that runs a front end such as `python -m build`."""
    try:
        program = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")[0]
    except OSError:
        return None
    name = os.fsdecode(program)
    return shutil.which(name) if Path(name).name.startswith("python") else None


def _interpreters() -> Iterator[list[str]]:
    if chosen := os.environ.get("DTENSOR_RULES_PYTHON"):
        yield [chosen, "-E"]
        return
    yield [sys.executable]
    # pip isolates through PYTHON* variables, which -E ignores.
    yield [sys.executable, "-E"]
    # Other front ends isolate through a temporary venv.
    if front_end := _front_end():
        yield [front_end, "-E"]
        return
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            yield [os.path.join(prefix, "bin", "python"), "-E"]
            return


def find_torch() -> Torch | None:
    for interpreter in _interpreters():
        try:
            probe = subprocess.run(
                [*interpreter, "-c", _PROBE], capture_output=True, text=True, check=True
            )
        except (OSError, subprocess.CalledProcessError):
            continue
        abi, root, version, cuda = json.loads(probe.stdout.splitlines()[-1])
        if abi == sysconfig.get_config_var("SOABI"):
            return Torch(Path(root).resolve(), version, cuda)
    if chosen := os.environ.get("DTENSOR_RULES_PYTHON"):
        raise BuildError(
            f"DTENSOR_RULES_PYTHON={chosen} must be a Python "
            f"{sysconfig.get_python_version()} interpreter that has torch installed"
        )
    return None


def require_torch() -> Torch:
    torch = find_torch()
    oldest = ".".join(map(str, OLDEST_TORCH))
    if torch is None:
        raise BuildError(
            f"{sys.executable} has no torch to build against. Run `pip install 'torch>={oldest}'`, "
            "or set DTENSOR_RULES_PYTHON to an interpreter that has it."
        )
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST_TORCH:
        raise BuildError(
            f"{torch.root} is torch {torch.version}, but {oldest} or newer is needed. "
            "Run `pip install --upgrade torch` first."
        )
    return torch
