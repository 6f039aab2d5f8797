"""The type checker of spmd_types, which is never imported from here."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

_CHECKER = "spmd_types._checker"

# Whether any TorchFunctionMode is active, as the checker is one. It costs the least to ask.
has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled


def package() -> Any:
    return sys.modules["spmd_types"]


def is_checking() -> bool:
    return _CHECKER in sys.modules and bool(package().is_type_checking())


def is_strict() -> bool:
    """Whether a tensor that lacks a type beside typed ones is an error."""
    return bool(sys.modules["spmd_types._state"].is_strict())


def _patch(checker: Any, typed_call: Callable[[Any], Callable[..., Any] | None]) -> None:
    mode = getattr(checker, "_SpmdTypeMode", None)
    core = getattr(mode, "_typecheck_core", None)
    if mode is None or core is None:  # then its DTensor propagation reads our rules
        return

    def by_rule(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = typed_call(func)
        if call is None or any(isinstance(value, package().Scalar) for value in args):
            return core(self, func, types, args, kwargs)
        return call(args, kwargs or {})

    mode._typecheck_core = by_rule


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, then: Callable[[Any], None]) -> None:
        self._then = then

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != _CHECKER:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then(module: Any) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_then
        return spec  # type: ignore[no-any-return]


def take_over_ops(typed_call: Callable[[Any], Callable[..., Any] | None]) -> None:
    """Lets `typed_call(op)` run and type the ops for which it gives a function of `args, kwargs`.

    The checker has no hook for an op. On its own it would give all results one type, need a Meta
    kernel, and hide the message of a refusal.
    """
    if _CHECKER in sys.modules:
        _patch(sys.modules[_CHECKER], typed_call)
    else:
        sys.meta_path.insert(0, _AfterImport(lambda checker: _patch(checker, typed_call)))
