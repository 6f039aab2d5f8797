"""Gathers and copies the DTensors of real ranks."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._compat.dtensor import shard_of
from dtensor_rules._compat.simulation import keeping_masks
from dtensor_rules.checking.oracle._comparison import Found
from dtensor_rules.checking.oracle._sample import is_inexact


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
