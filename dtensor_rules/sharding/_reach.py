"""Tells from its code whether a function reaches a tensor's memory, where Dynamo cannot follow."""

import ctypes
import functools
import sys
import types
from typing import Any

import torch

_MEMORY = frozenset(("data_ptr", "numpy", "untyped_storage", "__cuda_array_interface__"))
_TRACEABLE = frozenset(("torch", "triton", "dtensor_rules", *sys.stdlib_module_names))
_MAX_DEPTH = 6


def _is_known(value: Any) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return isinstance(name, str) and name.partition(".")[0] in _TRACEABLE - {"__main__", "test"}


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


def closure_values(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return values


def _mentioned(function: types.FunctionType, names: set[str]) -> list[Any]:
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += closure_values(function)
    modules = [v for v in values if isinstance(v, types.ModuleType) and not _is_known(v)]
    return values + [vars(module)[name] for module in modules for name in names & set(vars(module))]


def _parts(value: Any) -> list[Any]:
    owner = getattr(value, "__self__", None)
    if isinstance(owner, type):
        value = owner
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return [value.forward, value.backward]
    if isinstance(value, functools.partial):
        return [value.func]
    return [value.__func__] if isinstance(value, types.MethodType) else []


def reaches_memory(value: Any, depth: int = 0) -> bool:
    if depth > _MAX_DEPTH or isinstance(value, torch.Tensor | types.ModuleType):
        return False
    if isinstance(value, ctypes.CDLL):
        return True
    if parts := _parts(value):
        return any(reaches_memory(part, depth + 1) for part in parts)
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__ is not None and not _is_known(value)
    if not isinstance(value, types.FunctionType) or _is_known(value):
        return False
    names = _names(value.__code__)
    return not _MEMORY.isdisjoint(names) or any(
        reaches_memory(item, depth + 1) for item in _mentioned(value, names)
    )
