"""Matches what a function returned with the results of its rule."""

from collections.abc import Callable
from typing import Any

import torch

from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._operands import NOT_IN_LIST
from dtensor_rules.sharding._route import Route

# Takes a value, the rule's result that it is or belongs to, if any, and its index in a list.
Visit = Callable[[Any, int | None, int], Any]


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, torch.Tensor)


def _visit(route: Route, value: Any, index: int | None, visit: Visit) -> Any:
    if isinstance(value, list | tuple) and _holds_tensors(value):
        if not any(isinstance(item, list | tuple | dict) for item in value):
            return _operands.like(value, [visit(item, index, e) for e, item in enumerate(value)])
    elif not isinstance(value, dict):
        return visit(value, index, NOT_IN_LIST)
    raise ShardingError(
        f"{route.name} returned a dict or nested lists, whose tensors a rule cannot name. "
        "Return a tensor, a list of tensors, or a tuple of those."
    )


def map_results(route: Route, results: Any, visit: Visit) -> Any:
    """The rule lists either all that the function returns, or just the tensors."""
    count = len(route.rule.combines)
    several = isinstance(results, list | tuple)
    if count == 0:
        return _visit(route, results, None, visit)
    if count == 1 and not (
        several and any(not isinstance(item, torch.Tensor | None) for item in results)
    ):
        return _visit(route, results, 0, visit)
    items = list(results) if several else [results]
    listed = list(range(len(items)))
    if len(items) != count:
        listed = [i for i, item in enumerate(items) if item is None or _holds_tensors(item)]
    if len(listed) != count:
        raise ShardingError(
            f"{route.name} returned {len(items)} result{'' if len(items) == 1 else 's'}, but the "
            f"rule has {count}. Write one [...] after the arrow for each; a list of tensors is one."
        )
    indices = {position: index for index, position in enumerate(listed)}
    visited = [_visit(route, item, indices.get(i), visit) for i, item in enumerate(items)]
    return _operands.like(results, visited)
