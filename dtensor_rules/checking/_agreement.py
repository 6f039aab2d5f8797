"""Lets real ranks learn what only some of them have seen, so that all raise or none does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from dtensor_rules._compat import simulation
from dtensor_rules.sharding import _exchange
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._layouts import Ranks
from dtensor_rules.sharding._route import Route


class SomeRaised(Exception):
    """Raised on all ranks. Its cause is this rank's own error, if it had one."""


def agree(values: Sequence[int], ranks: Ranks, device: torch.device) -> list[int]:
    """The largest of each over the mesh."""
    largest = torch.tensor(values, dtype=torch.int64, device=device)
    for mesh_dim in range(len(ranks.shape)):
        largest = _exchange.all_reduce(largest, "max", ranks, mesh_dim)
    agreed: list[int] = largest.tolist()
    return agreed


def spread(text: str, ranks: Ranks, device: torch.device) -> str:
    """The text of the last rank that has one, if any has."""
    number = 0
    for size, index in zip(ranks.shape, ranks.coordinate, strict=True):
        number = number * size + index
    data = list(text.encode(errors="replace"))
    speaker, length = agree([number if data else -1, len(data)], ranks, device)
    if not length:
        return ""
    mine = data if number == speaker else []
    return bytes(agree(mine + [0] * (length - len(mine)), ranks, device)).rstrip(b"\0").decode()


def _may_communicate_after_kernel(callee: Callee, route: Route) -> bool:
    """A function may write to any argument, which then moves back."""
    writes = callee.above_autograd or bool(route.moves_back)
    return route.runs_collective or (writes and route.communicates)


def together(callee: Callee, route: Route, device: torch.device, call: Callable[[], Any]) -> Any:
    """Makes a call along the route. If it raises on some ranks, the others raise too.

    Where the others may wait in a collective of the call, a rank cannot tell them: it raises alone.
    """
    if _may_communicate_after_kernel(callee, route):
        return call()
    results, error, text = None, None, ""
    try:
        results = call()
    except Exception as caught:
        error, text = caught, f"rank {dist.get_rank()} raised {type(caught).__name__}: {caught}"
    with simulation.without_modes():
        failed, spared = agree([error is not None, error is None], route.ranks, device)
        text = spread(text, route.ranks, device) if failed else ""
    if not failed:
        return results
    # Our errors name their own cure, and activation checkpointing ends a rerun with one of its own.
    if error is not None and not spared and type(error).__module__ != "builtins":
        raise error
    raise SomeRaised(text) from error
