"""Collectives along one mesh dim for tensors of any dtype, strides and size.

All ranks of the mesh dim pass tensors of one shape.
"""

from collections.abc import Callable

import torch

from dtensor_rules._compat import collectives
from dtensor_rules._compat.symbols import holds
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._layouts import Ranks

# What both gloo and NCCL take.
_NATIVE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
}
_LOGICAL = {"sum": "max", "product": "min"}


def _copy(
    rows: torch.Tensor, count: int, send: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Sends the rows along the first dim, and returns `count` such rows."""
    shape = (count, *rows.shape[1:])
    if holds(rows.numel() == 0):
        return rows.new_empty(shape)
    flat = rows.resolve_conj().resolve_neg().reshape(rows.shape[0], -1).contiguous()
    if rows.dtype in _NATIVE:
        return send(flat).view(shape)
    if rows.dtype is torch.bool:
        return send(flat.to(torch.uint8)).to(torch.bool).view(shape)
    return (
        send(flat.view(-1).view(torch.uint8).view(rows.shape[0], -1)).view(rows.dtype).view(shape)
    )


def _reduce(
    tensor: torch.Tensor, op: str, count: int, send: Callable[[torch.Tensor, str], torch.Tensor]
) -> torch.Tensor:
    if op == "avg":  # gloo has none
        return (_reduce(tensor, "sum", count, send) / count).to(tensor.dtype)
    if tensor.dtype in _NATIVE:
        return send(tensor.contiguous(), op)
    if tensor.is_complex():
        if op != "sum":
            raise ShardingError(f"complex tensors have no {op} over ranks. Only sums are possible.")
        real = torch.view_as_real(tensor.resolve_conj())
        return torch.view_as_complex(send(real.contiguous(), op))
    if tensor.dtype is torch.bool:
        return send(tensor.to(torch.uint8).contiguous(), _LOGICAL.get(op, op)).to(torch.bool)
    wide = torch.float32 if tensor.is_floating_point() else torch.int64
    return send(tensor.to(wide).contiguous(), op).to(tensor.dtype)


def all_gather(tensor: torch.Tensor, ranks: Ranks, mesh_dim: int) -> torch.Tensor:
    """The tensors of all ranks, along a new first dim."""
    count = ranks.shape[mesh_dim]
    return _copy(tensor[None], count, lambda t: collectives.all_gather(t, ranks.mesh, mesh_dim))


def all_to_all(stacked: torch.Tensor, ranks: Ranks, mesh_dim: int) -> torch.Tensor:
    count = ranks.shape[mesh_dim]
    return _copy(stacked, count, lambda t: collectives.all_to_all(t, ranks.mesh, mesh_dim))


def all_reduce(tensor: torch.Tensor, op: str, ranks: Ranks, mesh_dim: int) -> torch.Tensor:
    if holds(tensor.numel() == 0):
        return tensor.clone()
    return _reduce(
        tensor,
        op,
        ranks.shape[mesh_dim],
        lambda t, op: collectives.all_reduce(t, op, ranks.mesh, mesh_dim),
    )


def reduce_scatter(stacked: torch.Tensor, op: str, ranks: Ranks, mesh_dim: int) -> torch.Tensor:
    """The reduction of what the ranks hold at this rank's index of the first dim."""
    if holds(stacked.numel() == 0):
        return stacked[0].clone()
    return _reduce(
        stacked,
        op,
        ranks.shape[mesh_dim],
        lambda t, op: collectives.reduce_scatter(t, op, ranks.mesh, mesh_dim),
    )[0]
