"""Translates between DTensor's placements and the rule engine's layouts."""

import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, symbols, tracing
from dtensor_rules._compat.dtensor import Spec, StridedShard
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._generators import SeededGenerators

_MAX_REMEMBERED = 512
REPLICATED = _C.Layout([], [])


def _pending(placement: Placement) -> _C.Pending:
    if not isinstance(placement, Partial):
        return _C.Pending.none
    known = _C.Pending.__members__ if type(placement) is Partial else {}
    return known.get(placement.reduce_op, _C.Pending.foreign)


def _as_shard_order(cuts: list[_C.Cut], mesh_shape: Sequence[int]) -> list[_C.Cut] | None:
    """Reads each split factor as the number of shards that later mesh dims have made before."""
    ordered: list[_C.Cut] = []
    for cut in reversed(cuts):
        position, made = 0, 1
        while made != cut.pieces:
            if position == len(ordered):
                return None
            made *= mesh_shape[ordered[position].mesh_dim]
            position += 1
        ordered.insert(position, _C.Cut(cut.dim, cut.mesh_dim, 1))
    return ordered


def layout_of(
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    shard_order: Any = None,
    strides_mean_order: bool = True,
) -> _C.Layout:
    by_dim: dict[int, list[_C.Cut]] = {}
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard | StridedShard):
            pieces = int(getattr(placement, "split_factor", 1))
            by_dim.setdefault(placement.dim, []).append(_C.Cut(placement.dim, mesh_dim, pieces))
        elif not isinstance(placement, Replicate | Partial):
            raise ShardingError(
                f"the placement {placement!r} is unknown. "
                "Redistribute to Shard, Replicate or Partial first."
            )
    if any(isinstance(placement, StridedShard) for placement in placements):
        decoded = {dim: _as_shard_order(cuts, mesh_shape) for dim, cuts in by_dim.items()}
        if strides_mean_order and all(decoded.values()):
            by_dim = {dim: cuts for dim, cuts in decoded.items() if cuts}
    elif shard_order:
        by_dim = {dim: [_C.Cut(dim, m, 1) for m in mesh_dims] for dim, mesh_dims in shard_order}
    cuts = [cut for dim in sorted(by_dim) for cut in by_dim[dim]]
    idle = sorted((cut.mesh_dim, cut.dim) for cut in cuts if mesh_shape[cut.mesh_dim] == 1)
    cuts = [cut for cut in cuts if mesh_shape[cut.mesh_dim] > 1]
    cuts += [_C.Cut(dim, mesh_dim, 1) for mesh_dim, dim in idle]
    return _C.Layout(cuts, [_pending(placement) for placement in placements])


def placements_of(layout: _C.Layout, mesh_shape: Sequence[int]) -> tuple[Placement, ...]:
    cuts = _C.in_mesh_order(layout.cuts, mesh_shape)
    assert cuts is not None, "the planner makes only layouts that placements can state"
    placements: list[Placement] = [
        Replicate() if pending == _C.Pending.none else Partial(pending.name)
        for pending in map(layout.pending, range(len(mesh_shape)))
    ]
    for cut in cuts:
        placements[cut.mesh_dim] = (
            Shard(cut.dim) if cut.pieces == 1 else StridedShard(cut.dim, split_factor=cut.pieces)
        )
    return tuple(placements)


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value


@dataclass
class _KnownMesh:
    local: _C.LocalMesh
    specs: dict[_C.Layout, Spec] = field(default_factory=dict)


# By identity: an equal mesh may belong to a later process group, or to another simulated rank.
_meshes: dict[int, _KnownMesh] = {}


def _known(mesh: DeviceMesh) -> _KnownMesh:
    known = _meshes.get(id(mesh))
    if known is None:
        names = list(mesh.mesh_dim_names or map(str, range(mesh.ndim)))
        groups = dtensor.group_names(mesh)
        with tracing.outside_the_trace():
            rising = all(bool(mesh.mesh.diff(dim=dim).gt(0).all()) for dim in range(mesh.ndim))
        local = _C.LocalMesh(mesh, mesh.shape, mesh.get_coordinate(), names, groups, rising)
        known = _KnownMesh(local)
        _remember(_meshes, id(mesh), known)
    return known


def local_mesh(mesh: DeviceMesh) -> _C.LocalMesh:
    return _known(mesh).local


def bare_spec(mesh: DeviceMesh, layout: _C.Layout) -> Spec:
    """A spec without a shape."""
    known = _known(mesh)
    spec = known.specs.get(layout)
    if spec is None:
        spec = dtensor.bare_spec(mesh, placements_of(layout, known.local.shape))
        _remember(known.specs, layout, spec)
    return spec


def spec_for(mesh: DeviceMesh, layout: _C.Layout, shape: Sequence[int], like: torch.Tensor) -> Spec:
    """A spec with the dtype of `like`, and with its dims in the same memory order."""
    order = list(reversed(range(len(shape))))
    if not like.is_contiguous():
        order.sort(key=lambda dim: symbols.example(like.stride(dim)) or 0)
    strides = [0] * len(shape)
    step: Any = 1
    for dim in order:
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return dtensor.with_meta(bare_spec(mesh, layout), shape, strides, like.dtype)


def identify(spec: Spec) -> _C.Distribution:
    mesh = local_mesh(spec.mesh)
    order = dtensor.shard_order(spec), dtensor.strides_mean_order(spec)
    layout = layout_of(spec.placements, mesh.shape, *order)
    stated = dtensor.is_told_by_placements(spec)
    return _C.Distribution(mesh, layout, dtensor.without_meta(spec), stated)


# What the interpreter asks of Python.
_C.use_dtensor(
    types.SimpleNamespace(
        DTensor=DTensor,
        Parameter=torch.nn.Parameter,
        SeededGenerators=SeededGenerators,
        PENDING_TYPE=dtensor.AsyncCollectiveTensor,
        TRACED_TYPES=tracing.TRACED_TYPES,
        identify=tracing.never_compiled(identify),
        bare_spec=tracing.never_compiled(bare_spec),
        with_meta=tracing.never_compiled(dtensor.with_meta),
        reduce_foreign=tracing.never_compiled(dtensor.reduce_foreign),
        explicit_context=dtensor.explicit_context,
        example=symbols.example,
        captures_cuda_graph=tracing.is_capturing,
    )
)
