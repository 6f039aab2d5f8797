"""Gathers and copies the DTensors of real ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._compat.dtensor import shard_of
from dtensor_rules._compat.simulation import keeping_masks
from dtensor_rules.checking.oracle._comparison import Found
from dtensor_rules.checking.oracle._sample import is_inexact
from dtensor_rules.sharding.internals import PlannedCall


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """It lies as `tensor` does, and has no history."""
    local = shard_of(tensor).detach().clone()
    if not isinstance(tensor, DTensor):
        return local
    return dtensor.make_dtensor(local, dtensor.spec_of(tensor))


def _whole(tensor: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """A copy of what `tensor` would be if this rank's part of it were `shard`."""
    if not isinstance(tensor, DTensor):
        return shard.detach().clone()
    with keeping_masks([tensor]):
        return _C.gather(shard.detach().clone(), tensor.shape, _C.distribution(tensor))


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


def whole_result(value: Any) -> Found:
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


def _joined(planned: PlannedCall, part: Any, shape: Sequence[int], layout: _C.Layout) -> Any:
    if isinstance(part, DTensor) or not layout.cuts:
        return part
    distribution = _C.Distribution(planned.mesh, layout, None, False)
    return _C.gather(shard_of(part).detach().clone(), shape, distribution)


def joined_operands(planned: PlannedCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Under `local`, each plain part is replaced by the whole. All else stays as it is."""
    pairs = zip(tensors, planned.operands, strict=True)
    return [_joined(planned, tensor, it.shape, it.layout) for tensor, it in pairs]


def joined_results(planned: PlannedCall, tensors: Sequence[torch.Tensor], results: Any) -> Any:
    """The same for the results of the latest call, which may hand back one of its `tensors`."""
    if planned.splits is None:
        return results

    def join(value: Any, index: int, element: int) -> Any:
        for tensor, operand in zip(tensors, planned.operands, strict=True):
            if value is tensor:
                return _joined(planned, value, operand.shape, operand.layout)
        place = planned.prepared.departure(index, element) if torch.is_tensor(value) else None
        return value if place is None else _joined(planned, value, *place)

    return planned.prepared.map_results(results, join, as_called=True)
