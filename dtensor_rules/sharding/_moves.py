"""Carries out the steps of a redistribution that the rule engine has found."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import Placement

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _chunks, _exchange
from dtensor_rules.sharding._layouts import Ranks

_Kind = _C.MoveKind
FREE = (_Kind.slice, _Kind.to_partial)


def communicates(moves: Sequence[_C.Move]) -> bool:
    return any(move.kind not in FREE for move in moves)


def _to_partial(local: torch.Tensor, op: str, rank: int) -> torch.Tensor:
    """Rank 0 keeps the value. Dividing it instead would round, and turn integers into floats."""
    if op == "foreign":
        raise ShardingError(
            "a mutated tensor has a Partial placement that only DTensor can make. "
            "Redistribute it to Replicate first."
        )
    if rank == 0 or op not in ("sum", "product"):
        return local
    return torch.zeros_like(local) if op == "sum" else torch.ones_like(local)


def _step(
    local: torch.Tensor, move: _C.Move, ranks: Ranks, placements: Sequence[Placement]
) -> torch.Tensor:
    kind, mesh_dim = move.kind, move.mesh_dim
    count, rank = ranks.shape[mesh_dim], ranks.coordinate[mesh_dim]
    if kind == _Kind.slice:
        return _chunks.take(local, move.made, count, rank)
    if kind == _Kind.to_partial:
        return _to_partial(local, move.pending.name, rank)
    if kind == _Kind.all_reduce:
        if move.pending == _C.Pending.foreign:
            return dtensor.reduce_foreign(placements[mesh_dim], local, ranks.mesh, mesh_dim)
        return _exchange.all_reduce(local, move.pending.name, ranks, mesh_dim)
    if kind != _Kind.reduce_scatter:
        local = _chunks.pad(local, move.joined_length, move.undone, count)
    if kind == _Kind.all_gather:
        parts = _exchange.all_gather(local, ranks, mesh_dim)
        return _chunks.join(parts, move.joined_length, move.undone)
    parts = _chunks.stack_parts(local, move.made, count)
    if kind == _Kind.reduce_scatter:
        padded = _exchange.reduce_scatter(parts, move.pending.name, ranks, mesh_dim)
    else:
        parts = _exchange.all_to_all(parts, ranks, mesh_dim)
        padded = _chunks.join(parts, move.joined_length, move.undone)
    return _chunks.unpad(padded, local.shape[move.made.dim], move.made, count, rank)


def carry_out(
    local: torch.Tensor,
    moves: Sequence[_C.Move],
    ranks: Ranks,
    placements: Sequence[Placement] = (),
) -> torch.Tensor:
    """The result is contiguous, aligned and shares no memory with `local`, unless nothing moves.

    `placements` are those that the tensor starts with.
    """
    if not moves:
        return local
    if local.requires_grad:
        local = local.detach()
    for move in moves:
        local = _step(local, move, ranks, placements)
    if moves[-1].kind in FREE:
        return local.clone(memory_format=torch.contiguous_format)
    return local.contiguous()
