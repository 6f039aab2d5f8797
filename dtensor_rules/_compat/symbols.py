"""Arithmetic on sizes that torch.compile leaves open, for Python and for the rule engine."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_map_only

# In the order of Symbol::Operation and Symbol::Relation.
_OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(torch.sym_min, torch.sym_max),
)
_RELATIONS = (operator.eq, operator.ne, operator.gt)


def holds(condition: Any) -> bool:
    """Guards on a symbolic condition. One that depends on data counts as false."""
    return condition if isinstance(condition, bool) else guard_or_false(condition)


def apply(operation: int, a: Any, b: Any) -> Any:
    return _OPERATIONS[operation](a, b)


def compare(relation: int, a: Any, b: Any) -> bool:
    return holds(_RELATIONS[relation](a, b))


def example(size: Any) -> int | None:
    """The value in the call being traced, without a guard."""
    if isinstance(size, int):
        return size
    return int(size.node.hint) if size.node.has_hint() else None


def at_least_one(size: int) -> int:
    return (size or 1) if isinstance(size, int) else torch.sym_max(size, 1)


def ratio(share: int, total: int) -> float:
    """Where an empty dim is averaged over, each rank's mean is NaN already."""
    return share / at_least_one(total)


def is_contiguous(tensor: torch.Tensor) -> bool:
    if type(tensor) is torch.Tensor:
        return tensor.is_contiguous()
    return is_contiguous_or_false(tensor)


def pinned(values: Any) -> Any:
    """Nested values with each open number fixed, under a guard, at what it is in this call."""
    values = tree_map_only(torch.SymInt, int, values)
    return tree_map_only(torch.SymBool, bool, tree_map_only(torch.SymFloat, float, values))


def _free(size: Any) -> set[Any]:
    return set() if isinstance(size, int) else set(size.node.expr.free_symbols)


def pin_all_but(sizes: Iterable[Any], kept: Iterable[Any]) -> None:
    """Fixes each size that depends on more than the `kept` sizes do."""
    open_symbols = set().union(*map(_free, kept))
    pinned([size for size in sizes if not _free(size) <= open_symbols])
