"""Cuts whole tensors into the shards of ranks, and puts what ranks hold together again."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._compat.simulation import REDUCTIONS, unseen_copy
from dtensor_rules.checking.oracle._comparison import Found
from dtensor_rules.checking.oracle._sample import (
    copy_with_room,
    dense_like,
    is_inexact,
    shape_text,
    wide,
)
from dtensor_rules.checking.oracle._terms import split_into_terms
from dtensor_rules.checking.oracle._values import Values
from dtensor_rules.sharding.internals import spec_for

Coordinate = tuple[int, ...]


class Misshapen(Exception):
    """What the ranks hold makes up no tensor."""


def coordinates(mesh_shape: Sequence[int]) -> list[Coordinate]:
    return list(itertools.product(*map(range, mesh_shape)))


def pending_dims(layout: _C.Layout, mesh_shape: Sequence[int]) -> list[int]:
    return [dim for dim in range(len(mesh_shape)) if layout.pending(dim) != _C.Pending.none]


def _cut(
    whole: torch.Tensor, cuts: Sequence[_C.Cut], mesh_shape: Sequence[int], at: Sequence[int]
) -> torch.Tensor:
    for cut in cuts:
        whole = _C.take_part(whole, cut, mesh_shape[cut.mesh_dim], at[cut.mesh_dim])
    return whole


def shards_of(
    values: Values, i: int, layout: _C.Layout, mesh_shape: Sequence[int]
) -> list[torch.Tensor]:
    """Each rank's own copy of its shard of tensor `i`."""
    whole, dims = values.sample.tensors[i], pending_dims(layout, mesh_shape)
    terms: dict[Coordinate, torch.Tensor] = {(): whole}
    for dim in dims:
        count = mesh_shape[dim]
        terms = {
            (*key, rank): term
            for key, total in terms.items()
            for rank, term in enumerate(
                split_into_terms(total, count, (i, key)) if key else values.terms(i, count)
            )
        }
    return [
        copy_with_room(_cut(terms[tuple(at[d] for d in dims)], layout.cuts, mesh_shape, at), whole)
        for at in coordinates(mesh_shape)
    ]


def as_dtensor(
    local: torch.Tensor,
    shape: Sequence[int],
    layout: _C.Layout,
    mesh: DeviceMesh,
    whole: torch.Tensor | None = None,
) -> DTensor:
    """`whole` gives the order of the strides, which a shard with a dim of size 1 does not tell."""
    like = local if whole is None else dense_like(whole)
    return dtensor.make_dtensor(local, spec_for(mesh, layout, shape, like))


def placed_like(whole: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """`whole` split as `result` is, and replicated where that is Partial."""
    if not isinstance(result, DTensor):
        return whole
    distribution = _C.distribution(result)
    mesh, cuts = distribution.mesh, distribution.layout.cuts
    local = _cut(whole, cuts, mesh.shape, mesh.coordinate).contiguous()
    return as_dtensor(local, whole.shape, _C.Layout(cuts, []), mesh.device_mesh)


@dataclass
class Held:
    """One rank's part of a tensor. It pickles."""

    local: torch.Tensor
    shape: tuple[int, ...]
    cuts: tuple[tuple[int, int, int], ...] = ()
    pending: tuple[str, ...] = ()
    strides: tuple[int, ...] = ()  # that the DTensor states
    local_strides: tuple[int, ...] = ()


def hold(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, DTensor):
        return Held(unseen_copy(dtensor.settled(value)), tuple(value.shape))
    mesh, layout = value.device_mesh, _C.distribution(value).layout
    pending = tuple(layout.pending(dim).name for dim in range(mesh.ndim))
    if "foreign" in pending:
        with torch.no_grad():
            return hold(value.redistribute(mesh, [Replicate()] * mesh.ndim))
    cuts = tuple((cut.dim, cut.mesh_dim, cut.pieces) for cut in layout.cuts)
    local = dtensor.local_of(value)
    strides = value.stride(), local.stride()
    return Held(unseen_copy(local), tuple(value.shape), cuts, pending, *strides)


def _dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dims of more than one element, innermost first. None if there are gaps or overlaps."""
    order = sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    steps = itertools.accumulate((shape[dim] for dim in order), operator.mul, initial=1)
    return order if all(strides[d] == step for d, step in zip(order, steps, strict=False)) else None


def require_true_strides(held: Sequence[Any]) -> None:
    """DTensor picks between a view and a copy by the global strides, so they must be the same on
    all ranks. If they are dense, a pointer kernel takes each shard to be so, in the same order.
    """
    parts = {rank: it for rank, it in enumerate(held) if isinstance(it, Held) and it.strides}
    for rank, part in parts.items():
        number, first = next(iter(parts.items()))
        if part.shape == first.shape and part.strides != first.strides:
            raise Misshapen(
                f"has the strides {first.strides} on rank {number}, "
                f"but {part.strides} on rank {rank}"
            )
        shape, order = part.local.shape, _dense_order(part.shape, part.strides)
        if order is None or not part.local.numel() or len(shape) != len(part.shape):
            continue
        if _dense_order(shape, part.local_strides) != [dim for dim in order if shape[dim] > 1]:
            raise Misshapen(
                f"states the strides {part.strides}, but rank {rank} holds a shard of "
                f"{shape_text(shape)} with the strides {part.local_strides}"
            )


def _merge(
    parts: dict[Coordinate, torch.Tensor],
    mesh_dim: int,
    combine: Callable[[list[torch.Tensor]], torch.Tensor],
) -> dict[Coordinate, torch.Tensor]:
    groups: dict[Coordinate, list[torch.Tensor]] = {}
    for at, part in parts.items():
        groups.setdefault((*at[:mesh_dim], 0, *at[mesh_dim + 1 :]), []).append(part)
    return {at: combine(group) for at, group in groups.items()}


def join(parts: Sequence[torch.Tensor], cut: _C.Cut) -> torch.Tensor:
    if cut.pieces == 1:
        return torch.cat(list(parts), cut.dim)
    length = sum(part.shape[cut.dim] for part in parts)
    padded = [_C.pad_part(part, length, cut, len(parts)) for part in parts]
    return _C.join_parts(torch.stack(padded), length, cut, len(parts))


def reduce(parts: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    total = functools.reduce(REDUCTIONS[op], parts)
    return total / len(parts) if op == "avg" else total


def assemble(held: Sequence[Any], mesh_shape: Sequence[int]) -> Iterator[tuple[int, Found]]:
    """Each copy of the whole value that the ranks hold, with the first rank that has part of it."""
    first, everywhere = held[0], coordinates(mesh_shape)
    if not all(isinstance(part, Held) for part in held):
        for rank, part in enumerate(held):
            yield rank, Found(part.local if isinstance(part, Held) else part)
        return
    cuts = [_C.Cut(*cut) for cut in first.cuts]
    for rank, (part, at) in enumerate(zip(held, everywhere, strict=True)):
        due = _C.local_shape(first.shape, _C.Layout(cuts, []), mesh_shape, at)
        if list(part.local.shape) != due or part.shape != first.shape:
            raise Misshapen(
                f"is {shape_text(first.shape)} by rank 0, so rank {rank} should hold "
                f"{shape_text(due)}, but it holds {shape_text(part.local.shape)}"
            )
        if (part.cuts, part.pending) != (first.cuts, first.pending):
            raise Misshapen(f"has other placements on rank {rank} than on rank 0")
    parts = {at: part.local for at, part in zip(everywhere, held, strict=True)}
    for cut in reversed(cuts):
        parts = _merge(parts, cut.mesh_dim, functools.partial(join, cut=cut))
    reductions = [(dim, op) for dim, op in enumerate(first.pending) if op != "none"]
    sizes: dict[Coordinate, torch.Tensor] = {}
    if reductions:
        parts = {at: wide(part) for at, part in parts.items()}
        if is_inexact(first.local) and all(op in ("sum", "avg") for _, op in reductions):
            sizes = {at: part.abs() for at, part in parts.items()}
    for dim, op in reductions:
        parts, sizes = (_merge(p, dim, functools.partial(reduce, op=op)) for p in (parts, sizes))
    for at, whole in parts.items():
        yield everywhere.index(at), Found(whole.to(first.local.dtype), sizes.get(at))
