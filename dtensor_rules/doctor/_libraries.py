"""Loads libraries of ops, after trying them in a process that may abort."""

import ctypes
import json
import mmap
import os
import re
from collections.abc import Callable

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._errors import LoadError
from dtensor_rules.doctor import _rules
from dtensor_rules.doctor._isolation import run_isolated
from dtensor_rules.doctor._schema_text import corrected, is_valid

_SCHEMA_STRING = re.compile(rb"\0([\w:.]{1,200} ?\([ -~]{0,2000}?\) ?-> ?[ -~]{1,500})(?=\0)")
_TORCH_SYMBOL = re.compile(r"\b(c10|at|torch|caffe2)::|^(aoti_)?torch_|^THP")


class UnsafeLibrary(LoadError):
    """The library itself is at fault, which the doctor reports as a finding."""

    def __init__(self, subject: str, code: str, problem: str, fix: str) -> None:
        super().__init__(f"{subject}: {problem}\n{fix}")
        self.subject, self.code, self.problem, self.fix = subject, code, problem, fix

    def __reduce__(self) -> tuple[type[LoadError], tuple[str]]:
        return LoadError, (str(self),)


def _reason(text: str) -> str:
    """An exception's message, without the C++ stack that follows it."""
    text = text.rpartition("what():")[2]
    return re.split(r"\n\s*Exception raised from|\nframe #0", text)[0].strip()


def _bad_schemas(reason: str, path: str | None) -> list[str]:
    """The one that the parser points at, and any others that would abort the next attempts."""
    found = re.findall(r"^(.*\S.*)\n *~+ <--- HERE", reason, re.MULTILINE)
    if path is not None and (found or "schema" in reason.lower()):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            strings = [match[1].decode() for match in _SCHEMA_STRING.finditer(data)]
        found += [text for text in strings if not is_valid(text) and corrected(text)]
    return list(dict.fromkeys(text.strip() for text in found))


def _explain_abort(subject: str, path: str | None, death: str, output: str) -> UnsafeLibrary:
    reason = _reason(output)

    def abort(code: str, problem: str, fix: str) -> UnsafeLibrary:
        return UnsafeLibrary(subject, code, f"Loading it would abort the process: {problem}", fix)

    if match := re.search(r"Only a single TORCH_LIBRARY .*? namespace (\w+)", reason):
        place = re.search(r"registered at (\S+?:\d+)", reason)
        where = f", at {place[1]}" if place and "/dev/null" not in place[1] else ""
        return abort(
            "duplicate-namespace",
            f"the namespace {match[1]} already has a TORCH_LIBRARY block{where}.",
            "If this is a second copy of a library, load only one. Otherwise choose another "
            f"namespace, or write\n    TORCH_LIBRARY_FRAGMENT({match[1]}, m)",
        )
    if "same name and overload name multiple times" in reason:
        fix = "If this is a second copy of a library, load only one. Otherwise rename the op."
        return abort("duplicate-op", f"it defines an op again.\n{reason}", fix)
    if schemas := _bad_schemas(reason, path):
        fixed = [text for text in map(corrected, schemas) if text]
        complaint = reason.splitlines()[0].partition(". ")[0].rstrip(": ")
        problem = f"torch cannot parse a schema ({complaint})."
        fix = "A schema has torch's types, and not those of C++. Write"
        return abort(
            "bad-schema",
            "\n".join([problem, *map(_definition, schemas)]),
            "\n".join([fix, *map(_definition, fixed)])
            if fixed
            else 'A schema looks like "name(Tensor x, int dim=0) -> Tensor".',
        )
    if "schema" in reason.lower():
        fix = "Make the schema and the kernel's C++ signature agree."
        return abort("bad-schema", f"torch refuses a registration.\n{reason}", fix)
    fix = "The fault is in a static initialiser, or in a build for another torch."
    return abort("load-failed", f"a trial {death}.\n{reason}".strip(), fix)


def _definition(schema: str) -> str:
    return f"    m.def({json.dumps(schema)});"


def _for_another_torch(subject: str, error: str) -> UnsafeLibrary | None:
    symbol = re.search(r"undefined symbol: ([\w.$]+)", error)
    if symbol and _TORCH_SYMBOL.search(name := dispatcher.demangle(symbol[1])):
        lack = f"undefined symbol: {symbol[1]}\n    {name}"
    elif library := re.search(r"(lib(?:torch|c10|cudart)\S*): cannot open", error):
        lack = f"it needs {library[1]}, which is not there."
    else:
        return None
    return UnsafeLibrary(
        subject,
        "other-torch",
        f"It was built for another torch than {torch.__version__}: {lack}",
        "Rebuild it against this one, with pip install --no-build-isolation --no-cache-dir.",
    )


def load_library(path: str | os.PathLike[str]) -> None:
    """`torch.ops.load_library`, but a library that would abort the process raises `LoadError`.

    The library is first loaded in a fork, so its static initialisers run twice.
    """
    file = os.path.realpath(os.fsdecode(path))
    if not os.path.isfile(file):
        problem = "is a folder" if os.path.isdir(file) else "does not exist"
        raise LoadError(f"{file} {problem}. Give the path of a shared library (.so).")
    if file not in torch.ops.loaded_libraries:
        outcome = run_isolated(lambda: bool(ctypes.CDLL(file)))
        if outcome.death:
            raise _explain_abort(file, file, outcome.death, outcome.output)
        if error := outcome.error.removeprefix("OSError: "):
            raise _for_another_torch(file, error) or LoadError(f"cannot load {file}: {error}")
        torch.ops.load_library(file)
    _rules.take_declared()


def check_import(module: str, do_import: Callable[[str], object]) -> None:
    """Raises `LoadError` if importing `module` would abort, or needs another torch."""

    def trial() -> str:
        try:
            do_import(module)
        except (ImportError, OSError) as error:
            return f"{error} {error.__cause__ or ''}"  # torch.ops.load_library hides the reason
        return ""

    outcome = run_isolated(trial)
    if outcome.death:
        raise _explain_abort(module, None, outcome.death, outcome.output)
    if error := _for_another_torch(module, outcome.value or ""):
        raise error
