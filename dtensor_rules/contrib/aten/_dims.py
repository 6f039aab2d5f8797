"""Spells the dims of tensors whose number of dims, or whose sizes, decide a rule."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch


class Facts(Protocol):
    """What a rule function sees of a tensor."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...


def factors(tensor: Facts, whole: Iterable[int] = ()) -> list[str]:
    """`d0`, `d1`, ..., with `_` at the dims in `whole`, which may count from the end."""
    kept = {wrapped(dim, tensor) for dim in whole}
    return ["_" if dim in kept else f"d{dim}" for dim in range(tensor.ndim)]


def wrapped(dim: int, tensor: Facts) -> int:
    """A tensor without dims takes 0 and -1. A dim out of range is left for the kernel to refuse."""
    return dim % max(tensor.ndim, 1)


def listed(dims: Sequence[str]) -> str:
    return f"[{' '.join(dims)}]"


def blanks(count: int) -> str:
    return " ".join("_" * count)


def whole(tensor: Facts) -> str:
    return f"[{blanks(tensor.ndim)}]"


def linear(tensor: Facts, operands: str) -> str:
    """The clause, unless `tensor` holds bools, whose sum over ranks is no bool."""
    return "" if tensor.dtype == torch.bool else f"; linear {operands}"
