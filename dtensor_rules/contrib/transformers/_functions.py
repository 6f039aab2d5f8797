"""Looks into decorated functions, and copies them with one thing exchanged."""

import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from dtensor_rules.contrib.transformers._terms import NotFusable


def layers_of(function: Any) -> list[Any]:
    """A function and those that it decorates, outermost first."""
    inner = getattr(function, "__wrapped__", None)
    return [function, *(layers_of(inner) if inner else ())]


def package_of(function: Any) -> str:
    """Where its code is from. functools.wraps overwrites `__module__`, and leaves the globals."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def stock_body(function: Any) -> FunctionType:
    """The undecorated function, if transformers wrote all of it."""
    layers = layers_of(function)
    if any(package_of(layer) not in ("transformers", "kernels") for layer in layers):
        raise NotFusable("its forward, or a decorator on it, is not transformers' own")
    body: FunctionType = layers[-1]
    return body


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that a function may read."""
    names: list[str] = []
    codes = [function.__code__]
    for code in codes:
        names += code.co_names
        codes += filter(inspect.iscode, code.co_consts)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _copy(function: FunctionType, scope: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_globals(function: FunctionType, replaced: dict[str, Any]) -> FunctionType:
    # Given a module name, torch.compile would look the globals up in that module.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    return _copy(function, scope | replaced, function.__closure__)


def with_body(function: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    """Copies the decorators around another body. They rename arguments and record outputs."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__ or ()
    if inner is None:
        return body
    if not any(cell.cell_contents is inner for cell in cells):
        raise NotFusable("its forward has a decorator that cannot be copied")
    new = CellType(with_body(inner, body))
    closure = tuple(new if cell.cell_contents is inner else cell for cell in cells)
    return _copy(function, function.__globals__, closure)
