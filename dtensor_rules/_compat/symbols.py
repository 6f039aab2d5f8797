"""Sizes that torch.compile leaves open."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def example(size: Any) -> int | None:
    """The value in the call being traced, without a guard."""
    if isinstance(size, int):
        return size
    return int(size.node.hint) if size.node.has_hint() else None


def pinned(values: Any) -> Any:
    """Nested values with each open number fixed, under a guard, at what it is in this call."""
    values = tree_map_only(torch.Size, lambda shape: torch.Size(map(int, shape)), values)
    values = tree_map_only(torch.SymInt, int, values)
    return tree_map_only(torch.SymBool, bool, tree_map_only(torch.SymFloat, float, values))


def _free(size: Any) -> set[Any]:
    return set() if isinstance(size, int) else set(size.node.expr.free_symbols)


def is_fixed(size: Any) -> bool:
    return not _free(size)


def pin_alike(global_shape: Iterable[Any], local_shape: Iterable[Any]) -> None:
    """Fixes a shard's size where the global one is fixed. AOTAutograd would do so only after it has
    counted a result's open sizes, and then takes the wrong outputs for that result's parts."""
    pinned([own for size, own in zip(global_shape, local_shape, strict=True) if is_fixed(size)])


def pin_all_but(sizes: Iterable[Any], kept: Iterable[Any]) -> None:
    """Fixes each size that depends on more than the `kept` sizes do."""
    open_symbols = set().union(*map(_free, kept))
    pinned([size for size in sizes if not _free(size) <= open_symbols])
