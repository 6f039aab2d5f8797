"""The command-line options that load the user's ops and rules."""

import argparse
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from dtensor_rules._errors import LoadError
from dtensor_rules._schema import suggest
from dtensor_rules.doctor import load_library
from dtensor_rules.sharding.internals import subject_named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--library",
        action="append",
        default=[],
        metavar="FILE.so",
        help="load this library of ops first (repeatable)",
    )
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module or .py file first (repeatable)",
    )


def import_module(name: str) -> ModuleType:
    """Looks in the working directory too, as `python -m` does."""
    path = Path(name)
    if path.suffix == ".py":
        if not path.is_file():
            raise LoadError(f"there is no file {name}. Give a module's name, or a .py file's path.")
        name = path.stem
    folder = str(path.resolve().parent if path.suffix == ".py" else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not all(name.split(".")) or "/" in name:
        raise LoadError(f"{name!r} is not a module's name. Write package.module, or file.py.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise LoadError(f"cannot import {name}: {error}. Install it, or give its path.") from error


def subject(text: str) -> Any:
    """What `module:name` stands for, or a name that `list` prints. That of an op stays text."""
    module, colon, path = text.rpartition(":")
    if "::" in text or not colon:
        return subject_named(text)
    found: Any = import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            raise LoadError(f"{module} has no {path}. {suggest(name, dir(found))}".strip())
        found = getattr(found, name)
    if isinstance(found, type) and issubclass(found, torch.nn.Module):
        raise LoadError(f"{path} is a class of modules. Name an instance, with its parameters.")
    return found


def load(options: argparse.Namespace) -> None:
    for path in options.library:
        load_library(path)
    for name in options.modules:
        import_module(name)
