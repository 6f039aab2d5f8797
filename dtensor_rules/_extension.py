"""Loads the compiled module that was built for the running torch."""

import importlib.metadata
import importlib.util
import json
import shlex
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch  # also loads the libraries that the module links against

_PACKAGE = Path(__file__).resolve().parent
_MODULE_FILE = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"


def _installed_from() -> str | None:
    """What pip was given, where that holds source code."""
    try:
        record = importlib.metadata.distribution("dtensor-rules").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        return None
    origin = json.loads(record or "{}")
    url: str | None = origin.get("url")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return None if url is None or url.endswith(".whl") else url


def _how_to_build() -> str:
    python = shlex.quote(sys.executable)
    if (_PACKAGE.parent / "build_support").is_dir():
        checkout = shlex.quote(str(_PACKAGE.parent))
        return f"Build it with:\n    cd {checkout} && {python} setup.py build_ext --inplace"
    command = f"{python} -m pip install --force-reinstall --no-deps --no-cache-dir"
    if source := _installed_from():
        return f"Rebuild it with:\n    {command} {shlex.quote(source)}"
    return f"Rebuild it in a checkout of dtensor_rules with:\n    {command} ."


def load(name: str) -> ModuleType:
    """libtorch has no stable C++ ABI, so only a build for this very torch is tried."""
    path = _PACKAGE / "_lib" / f"torch-{torch.__version__}" / _MODULE_FILE
    if not path.is_file():
        others = sorted(p.parent.name for p in _PACKAGE.glob(f"_lib/*/{_MODULE_FILE}"))
        found = f", only for {', '.join(others).replace('torch-', 'torch ')}" if others else ""
        raise ImportError(
            f"dtensor_rules in {_PACKAGE} is not built for torch {torch.__version__}{found}. "
            + _how_to_build(),
            name=name,
        )
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise ImportError(
            f"dtensor_rules does not load with torch {torch.__version__}: {error}\n"
            + _how_to_build(),
            name=name,
        ) from error
    return module
