"""Finds the torch of the environment being installed into, which build isolation hides."""

import json
import os
import re
import subprocess
import sys
import sysconfig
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
    interpreter: tuple[str, ...] = (sys.executable,)  # the command that can import it

    @property
    def tag(self) -> str:
        """Names the folder in which dtensor_rules/_extension.py looks for this build."""
        return f"torch-{self.version}"


def _creator() -> str | None:
    """The interpreter that made this venv, if the venv records it."""
    lines = Path(sys.prefix, "pyvenv.cfg").read_text().splitlines()
    settings = {key: value for key, _, value in (line.partition(" = ") for line in lines)}
    if "command" in settings:
        return settings["command"].partition(" -m ")[0]
    # The venv module of 3.10 records no command, but its home is the creator's own folder.
    if sys.version_info < (3, 11) and not settings.keys() & {"virtualenv", "uv"}:
        return os.path.join(settings["home"], "python3")
    return None


def _is_for_build_command() -> bool:
    """Whether this is the temporary venv of `python -m build`."""
    return Path(sys.prefix).name.startswith("build-env-")


def _target_python() -> str | None:
    """The interpreter of the environment that the build is for, unless nothing tells."""
    # pip isolates through PYTHON* variables. Other front ends make a temporary venv.
    if "pip-build-env-" in os.environ.get("PYTHONPATH", "") or sys.prefix == sys.base_prefix:
        return sys.executable
    if "build-env-" in Path(sys.prefix).name and (creator := _creator()):
        return creator
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return os.path.join(active, "bin", "python") if active else None


def _torch_of(*interpreter: str) -> Torch | None:
    try:
        probe = subprocess.run(
            [*interpreter, "-c", _PROBE], capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    abi, root, version, cuda = json.loads(probe.stdout.splitlines()[-1])
    if abi != sysconfig.get_config_var("SOABI"):
        return None
    return Torch(Path(root).resolve(), version, cuda, interpreter)


def find_torch() -> Torch | None:
    if chosen := os.environ.get("DTENSOR_RULES_PYTHON"):
        if torch := _torch_of(chosen, "-E"):
            return torch
        raise BuildError(
            f"DTENSOR_RULES_PYTHON={chosen} must be the absolute path of a Python "
            f"{sysconfig.get_python_version()} interpreter that has torch installed"
        )
    if torch := _torch_of(sys.executable):
        return torch
    target = _target_python()
    return _torch_of(target, "-E") if target else None


def torch_to_fetch() -> list[str]:
    """An installer gives an environment without torch the newest, so the build takes that too."""
    if find_torch():
        return []
    target = _target_python()
    if target is None or _is_for_build_command():
        found = f"{target} has no torch" if target else "build isolation hides your environment"
        raise BuildError(
            f"{found}, and a wheel loads only under the torch that it was built for. In an "
            "environment that has torch, run `python -m build --no-isolation` (for an installer, "
            "--no-build-isolation), or set DTENSOR_RULES_PYTHON to that environment's python."
        )
    return [f"torch>={OLDEST_TORCH[0]}.{OLDEST_TORCH[1]}"]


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
