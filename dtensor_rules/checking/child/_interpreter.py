"""A child that is a new interpreter. Unlike a fork it can use a GPU, but all must be sent to it."""

import contextlib
import importlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from multiprocessing.connection import Connection
from typing import IO, Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.operators import OpOverload, OpOverloadPacket
from dtensor_rules._schema import resolve_op
from dtensor_rules.checking.child._experiments import History, serve
from dtensor_rules.checking.child._settings import ProcessSettings
from dtensor_rules.doctor._isolation import crash_quietly
from dtensor_rules.sharding.internals import callee_of, register, rules

_MAIN = f"from {__name__} import main; main()"
_CONNECTION = "DTENSOR_RULES_CHILD_CONNECTION"
_BUILT_IN = ("aten", "prim", "prims")


class CannotSend(Exception):
    """A new interpreter cannot get what the check needs. The text says why."""


def _registrations(namespace: str) -> dict[str, dict[str, str]]:
    names = (name for name in dispatcher.op_names() if name.startswith(f"{namespace}::"))
    return {name: dispatcher.registrations(name) for name in names}


def _modules_behind(namespace: str, registrations: dict[str, dict[str, str]]) -> list[str]:
    """The modules that may define a namespace's ops, the likeliest first."""
    files = {place.rpartition(":")[0] for it in registrations.values() for place in it.values()}
    likely, compiled = [], []
    for name, module in list(sys.modules.items()):
        names = dict(getattr(module, "__dict__", {}))
        file, package = str(names.get("__file__")), name.partition(".")[0]
        defined = (it for it in names.values() if type(it) is torch.library.CustomOpDef)
        registers = file in files or any(resolve_op(op).namespace == namespace for op in defined)
        if package == namespace or (registers and name != "__main__"):
            likely.append(name)
        elif file.endswith(tuple(EXTENSION_SUFFIXES)) and package not in sys.stdlib_module_names:
            compiled.append(name)
    return [*likely, *compiled]


@dataclass(frozen=True)
class _Namespace:
    """Ops cannot be pickled. They are there once the same code has registered the same kernels."""

    name: str
    registrations: dict[str, dict[str, str]]
    modules: list[str]

    def load(self) -> None:
        modules = iter(self.modules)
        while _registrations(self.name) != self.registrations:
            if (module := next(modules, None)) is None:
                raise CannotSend(f"importing modules does not give the ops of {self.name}")
            with contextlib.suppress(ImportError):
                importlib.import_module(module)


def _packet(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name)


def _dumps(value: object, namespaces: set[str]) -> bytes:
    """Lambdas and closures go by value, and ops by name. It adds those to `namespaces`."""
    import cloudpickle  # type: ignore

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            if isinstance(item, OpOverloadPacket):
                namespace, name = str(item).split(".")
                namespaces.add(namespace)
                return _packet, (namespace, name)
            if isinstance(item, OpOverload | torch.library.CustomOpDef):
                op = resolve_op(item)
                namespaces.add(op.namespace)
                return resolve_op, (op.name(),)
            return super().reducer_override(item)

    data = io.BytesIO()
    Pickler(data).dump(value)
    return data.getvalue()


class Parcel:
    """A check, with the ops, rules and settings that it needs. Making it raises CannotSend."""

    def __init__(self, check: Callable[[], object], device: torch.device) -> None:
        used: set[str] = set()
        try:
            self._check = _dumps(check, used)
            callees = (callee_of(name) for name in rules() if name.partition("::")[0] in used)
            self._rules = _dumps([(c.name, c.source.given, c.collective) for c in callees], used)
        except Exception as error:
            raise CannotSend(f"pickling it raised {type(error).__name__}: {error}") from None
        tables = {name: _registrations(name) for name in sorted(used.difference(_BUILT_IN))}
        self._namespaces = [_Namespace(k, it, _modules_behind(k, it)) for k, it in tables.items()]
        self._libraries = sorted(torch.ops.loaded_libraries)
        self._settings = ProcessSettings.current()
        self.device = device

    def run(self) -> object:
        try:
            self._settings.apply()
            for path in self._libraries:
                torch.ops.load_library(path)
            for namespace in self._namespaces:
                namespace.load()
            for name, rule, collective in pickle.loads(self._rules):
                register(name, rule, collective=collective)
            check = pickle.loads(self._check)
        except CannotSend:
            raise
        except Exception as error:
            raise CannotSend(f"unpickling it raised {type(error).__name__}: {error}") from None
        return check()

    def start(self, connection: Connection, known: History, stderr: IO[bytes]) -> int:
        with open(os.memfd_create("check"), "w+b") as letter:
            pickle.dump((self, known), letter)
            letter.seek(0)
            number = max(connection.fileno(), letter.fileno(), stderr.fileno()) + 1
            moves = {0: letter.fileno(), 2: stderr.fileno(), number: connection.fileno()}
            environment = os.environ | {
                _CONNECTION: str(number),
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "PYTHONHASHSEED": "0",  # every child must walk its sets in one order
            }
            return os.posix_spawn(
                sys.executable,
                [sys.executable, "-c", _MAIN],
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, old, new) for new, old in moves.items()],
            )


def main() -> None:
    crash_quietly()
    parcel, known = pickle.load(sys.stdin.buffer)
    serve(Connection(int(os.environ.pop(_CONNECTION))), known, parcel.device, parcel.run)
