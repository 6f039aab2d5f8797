"""DTENSOR_RULES_CHECK=1: the first use of each plan is also computed unsharded, and compared."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import simulation
from dtensor_rules._errors import ShardingError
from dtensor_rules.checking._comparison import Found
from dtensor_rules.checking._reference import AFTERWARDS, Reference, label_results
from dtensor_rules.checking._sample import Sample, is_inexact
from dtensor_rules.checking._variants import leaving_no_trace
from dtensor_rules.checking._violation import placed, worded
from dtensor_rules.sharding import _exchange
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._layouts import Ranks
from dtensor_rules.sharding._moves import carry_out
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._route import Route, shard_of

_SWITCH = "DTENSOR_RULES_CHECK"
_LIMIT = "DTENSOR_RULES_CHECK_MAX_BYTES"
_DEFAULT_LIMIT = 64 << 20
_MAX_NOTICES = 1024
_PASSED, _UNABLE, _WRONG = range(3)

_log = logging.getLogger("dtensor_rules")
_noticed: set[str] = set()


def _skip(route: Route, why: str) -> None:
    text = f"{route.name}: {_SWITCH} skips this plan, as {why}"
    if text not in _noticed and len(_noticed) < _MAX_NOTICES:
        _noticed.add(text)
        _log.warning("%s", text)


def _fits(route: Route, tensors: Iterable[Any]) -> bool:
    text = os.environ.get(_LIMIT) or str(_DEFAULT_LIMIT)
    if not (text.isascii() and text.isdigit()):
        raise ShardingError(f"{_LIMIT} is {text!r}. Set it to a number of bytes, such as 1000000.")
    size = sum(t.numel() * t.element_size() for t in tensors if isinstance(t, torch.Tensor))
    if size > int(text):
        _skip(route, f"its whole tensors take {size} bytes. {_LIMIT} is {text}.")
    return size <= int(text)


def _whole(tensor: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """A copy of what `tensor` would be if this rank's part of it were `shard`."""
    if not isinstance(tensor, DTensor):
        return shard.detach().clone()
    distribution = _C.distribution(tensor)
    ranks = distribution.ranks
    moves = ranks.find_moves(tensor.shape, shard.dtype, distribution.layout, Ranks.replicated)
    return carry_out(shard, moves, ranks, tensor.placements) if moves else shard.detach().clone()


def whole_argument(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor, with its dims in the memory order that the kernel knows."""
    shard = shard_of(tensor)
    whole = _whole(tensor, shard)
    if shard.is_contiguous() or 0 in tensor.stride():
        return whole.contiguous()
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    return torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device).copy_(
        whole
    )


def _found(value: Any) -> Found:
    if not isinstance(value, torch.Tensor):
        return Found(value)
    shard = shard_of(value).detach()
    if not isinstance(value, DTensor) or not is_inexact(shard):
        return Found(_whole(value, shard))
    layout = _C.distribution(value).layout
    if _C.Pending.sum not in map(layout.pending, range(value.device_mesh.ndim)):
        return Found(_whole(value, shard))
    terms = shard.to(torch.float32) if shard.element_size() < 4 else shard
    return Found(_whole(value, terms).to(shard.dtype), _whole(value, terms.abs()))


def _agree(values: Sequence[int], ranks: Ranks, device: torch.device) -> list[int]:
    """The largest of each over the mesh."""
    largest = torch.tensor(values, dtype=torch.int64, device=device)
    for mesh_dim in range(len(ranks.shape)):
        largest = _exchange.all_reduce(largest, "max", ranks, mesh_dim)
    agreed: list[int] = largest.tolist()
    return agreed


def _spread(text: str, ranks: Ranks, device: torch.device) -> str:
    """The text of the last rank that has one."""
    number = 0
    for size, index in zip(ranks.shape, ranks.coordinate, strict=True):
        number = number * size + index
    data = list(text.encode())
    speaker, length = _agree([number if data else -1, len(data)], ranks, device)
    mine = data if number == speaker else []
    return bytes(_agree(mine + [0] * (length - len(mine)), ranks, device)).rstrip(b"\0").decode()


def _compare(
    callee: Callee, route: Route, sample: Sample, found: dict[str, Found]
) -> tuple[int, str]:
    partial = any(
        operand.layout.pending(mesh_dim) != _C.Pending.none
        for operand in route.operands
        for mesh_dim in range(len(route.ranks.shape))
    )
    try:
        reference = Reference(callee.kernel, sample)
        texts = (reference.difference(label, value, partial) for label, value in found.items())
        text = next(filter(None, texts), "")
    except Exception as error:  # such as running out of memory
        return _UNABLE, f"the unsharded call raised {type(error).__name__}: {error}"
    return (_WRONG if text else _PASSED), text


def _check(callee: Callee, route: Route, args: Args, kwargs: Kwargs) -> Any:
    given = Sample(callee.signature, args, kwargs)
    ranks, device = route.ranks, given.device
    with simulation.without_modes(), leaving_no_trace(device):
        sample = given.with_tensors(list(map(whole_argument, given.tensors)))
    results = callee.execute_new(route, args, kwargs)
    values = label_results(results)
    if not _fits(route, (*given.tensors, *values.values())):
        return results
    values.update((k + AFTERWARDS, t) for k, t in zip(given.labels, given.tensors, strict=True))
    with simulation.without_modes(), leaving_no_trace(device):
        found = {label: _found(value) for label, value in values.items()}
        status, text = _compare(callee, route, sample, found)
        (worst,) = _agree([status], ranks, device)
        text = _spread(text if status == worst else "", ranks, device) if worst else ""
    if worst == _UNABLE:
        _skip(route, text)
    elif worst == _WRONG:
        choices = route.explain().choices.items()
        plan = " and ".join(f"mesh dim {name} {choice}" for name, choice in choices)
        raise worded(
            route.name,
            f"differs from the unsharded call when {plan}",
            route.rule.rule,
            ranks.shape,
            placed(sample, [operand.layout for operand in route.operands], ranks.shape),
            text,
            "dtensor_rules.verify, on a small sample of this call, names the likely cure.",
        )
    return results


def first_use(callee: Callee, route: Route, args: Args, kwargs: Kwargs) -> Any:
    ranks = route.ranks
    on = os.environ.get(_SWITCH, "").lower() not in ("", "0", "false", "off")
    if on and ranks.inside and not isinstance(ranks.mesh, simulation.SimulatedMesh):
        tensors = route.tensors(args, kwargs)
        if route.traced:
            _skip(route, "torch.compile is tracing it. Run a step in eager mode to check it.")
        elif not any(tensor.is_meta for tensor in tensors) and _fits(route, tensors):
            return _check(callee, route, args, kwargs)
    return callee.execute_new(route, args, kwargs)
