"""Translates between DTensor's placements and the rule engine's layouts."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, symbols
from dtensor_rules._compat.dtensor import Spec, StridedShard
from dtensor_rules._errors import ShardingError

_MAX_REMEMBERED = 512
_numbers = itertools.count()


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


class Ranks:
    """A mesh, as this rank sees it."""

    replicated = _C.Layout([], [])

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.shape = list(mesh.shape)
        self.names = list(mesh.mesh_dim_names or map(str, range(mesh.ndim)))
        coordinate = mesh.get_coordinate()
        self.inside = coordinate is not None
        # A rank outside the mesh works out shapes as the first rank would.
        self.coordinate = list(coordinate or [0] * mesh.ndim)
        self.distributions: dict[Any, Distribution] = {}
        self._specs: dict[_C.Layout, Spec] = {}

    def bare_spec(self, layout: _C.Layout) -> Spec:
        spec = self._specs.get(layout)
        if spec is None:
            spec = dtensor.bare_spec(self.mesh, placements_of(layout, self.shape))
            _remember(self._specs, layout, spec)
        return spec

    def find_moves(
        self, shape: Sequence[int], dtype: torch.dtype, source: _C.Layout, target: _C.Layout
    ) -> list[_C.Move]:
        return _C.find_moves(shape, dtype.itemsize, source, target, self.shape, self.coordinate)


def _strides(shape: Sequence[int], local: torch.Tensor) -> list[int]:
    """Strides for the global shape that order and broadcast its dims as the shard's do."""
    order: Sequence[int] = range(len(shape) - 1, -1, -1)
    if not symbols.is_contiguous(local):
        found = [symbols.example(stride) for stride in local.stride()]
        order = sorted((dim for dim in order if found[dim] != 0), key=lambda dim: found[dim] or 1)
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step = step * symbols.at_least_one(shape[dim])
    return strides


def spec_for(bare: Spec, shape: Sequence[int], local: torch.Tensor) -> Spec:
    return dtensor.with_meta(bare, shape, _strides(shape, local), local.dtype)


class Distribution:
    """How a DTensor lies on its mesh. The warm path knows it by its number."""

    def __init__(self, ranks: Ranks, spec: Spec) -> None:
        self.number = next(_numbers)
        self.ranks = ranks
        self.bare_spec = dtensor.without_meta(spec)
        # Results may take this spec. Compiled graphs forget anything else about one.
        self.usual = dtensor.is_told_by_placements(spec)
        self.divided = not all(isinstance(placement, Replicate) for placement in spec.placements)
        self.layout = layout_of(
            spec.placements,
            ranks.shape,
            dtensor.shard_order(spec),
            dtensor.strides_mean_order(spec),
        )


# By identity: an equal mesh may belong to a later process group, or to another simulated rank.
_ranks: dict[int, Ranks] = {}


def ranks_of(mesh: DeviceMesh) -> Ranks:
    ranks = _ranks.get(id(mesh))
    if ranks is None:
        ranks = Ranks(mesh)
        _remember(_ranks, id(mesh), ranks)
    return ranks


def identify(spec: Spec) -> Distribution:
    ranks = ranks_of(spec.mesh)
    key = (spec.placements, dtensor.shard_order(spec), dtensor.strides_mean_order(spec))
    try:
        found = ranks.distributions.get(key)
    except TypeError:  # a symbolic split factor
        return Distribution(ranks, spec)
    if found is None:
        found = Distribution(ranks, spec)
        _remember(ranks.distributions, key, found)
    return found


_C.use_dtensor(DTensor, identify)
