"""Reads and checks the arguments of @pytest.mark.distributed."""

import math
from dataclasses import dataclass
from typing import Any

import pytest

from _dtensor_rules_pytest import BACKENDS

_ARGUMENTS = ("world_size", "mesh_shape", "mesh_dim_names", "timeout", "backend")
_DEFAULT_WORLD_SIZE = 2


class MarkerError(ValueError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"@pytest.mark.distributed: {problem}")


@dataclass(frozen=True)
class Marker:
    world_size: int
    mesh_shape: tuple[int, ...]
    mesh_dim_names: tuple[str, ...] | None
    timeout: float
    backend: str | None = None


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _arguments(item: pytest.Item) -> dict[str, Any]:
    """The closest marker wins. A test that sets its size inherits no mesh from its module."""
    given: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("distributed"))):
        own = dict(zip(_ARGUMENTS[:1], marker.args, strict=False), **marker.kwargs)
        if len(own) != len(marker.args) + len(marker.kwargs) or own.keys() - set(_ARGUMENTS):
            raise MarkerError(
                f"got {marker.args} and {marker.kwargs}, but takes world_size and the keywords "
                + ", ".join(_ARGUMENTS[1:])
            )
        if own.keys() & {"world_size", "mesh_shape"}:
            given = {name: given.get(name) for name in ("timeout", "backend")}
        given.update(own)
    return {name: value for name, value in given.items() if value is not None}


def read_marker(item: pytest.Item) -> Marker:
    given = _arguments(item)
    shape = given.get("mesh_shape")
    if shape is not None and not (
        isinstance(shape, tuple | list) and shape and all(map(_is_count, shape))
    ):
        raise MarkerError(f"mesh_shape must be a tuple of positive integers, not {shape!r}")
    size = given.get("world_size", math.prod(shape) if shape else _DEFAULT_WORLD_SIZE)
    if not _is_count(size):
        raise MarkerError(f"world_size must be a positive integer, not {size!r}")
    shape = tuple(shape or (size,))
    if math.prod(shape) != size:
        raise MarkerError(f"mesh_shape {shape} holds {math.prod(shape)} ranks, not {size}")
    names = given.get("mesh_dim_names")
    if names is not None and not (isinstance(names, tuple | list) and len(names) == len(shape)):
        raise MarkerError(f"mesh_dim_names must be a tuple of {len(shape)} names, not {names!r}")
    timeout = given.get("timeout", item.config.getoption("distributed_timeout"))
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise MarkerError(f"timeout must be a positive number of seconds, not {timeout!r}")
    backend = given.get("backend")
    if backend not in (None, *BACKENDS):
        raise MarkerError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    return Marker(size, shape, tuple(names) if names else None, timeout, backend)
