"""Takes shards out of DTensors and puts results into them, so that gradients find their way back.

Where the ranks of a mesh dim do different work, each rank's gradient of a tensor that they share
is one term of a sum, and the gradient of each term of a sum is the whole gradient. That makes the
two directions adjoints of each other, so higher derivatives need nothing more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, tracing
from dtensor_rules._compat.autograd import bare_apply
from dtensor_rules._compat.dtensor import Spec
from dtensor_rules._compat.tracing import never_compiled
from dtensor_rules.sharding import _absent, _observers
from dtensor_rules.sharding._explanation import describe
from dtensor_rules.sharding._layouts import Ranks, spec_for
from dtensor_rules.sharding._moves import carry_out, communicates
from dtensor_rules.sharding._route import shard_of

_GATHERS = (_C.MoveKind.all_gather, _C.MoveKind.all_to_all)


class Station:
    """Where a tensor of some shape lies while a kernel works on it."""

    def __init__(
        self, label: str, ranks: Ranks, shape: Sequence[int], layout: _C.Layout, divided: int
    ) -> None:
        self.label = label
        self.ranks = ranks
        self.shape = shape
        self.layout = layout
        self.divided = divided
        self._arrival: tuple[object, list[_C.Move]] = (object(), [])
        self._spec: tuple[object, Spec] | None = None

    @functools.cached_property
    def dual(self) -> "Station":
        """Where its gradient lies."""
        cuts = self.layout.cuts
        shared = self.divided & ~sum(1 << cut.mesh_dim for cut in cuts)
        pending = [
            _C.Pending.sum
            if shared >> mesh_dim & 1 and self.layout.pending(mesh_dim) == _C.Pending.none
            else _C.Pending.none
            for mesh_dim in range(len(self.ranks.shape))
        ]
        label = f"the gradient of {self.label}"
        return Station(label, self.ranks, self.shape, _C.Layout(cuts, pending), self.divided)

    def _moves(self, dtype: torch.dtype, source: _C.Layout, target: _C.Layout) -> list[_C.Move]:
        return self.ranks.find_moves(self.shape, dtype, source, target) if self.ranks.inside else []

    def _check_strict(self, moves: Sequence[_C.Move], source: _C.Layout, target: _C.Layout) -> None:
        if _observers.is_strict() and communicates(moves):
            ends = (describe(layout, self.ranks.shape) for layout in (source, target))
            _observers.forbid(f"{self.label} would move from " + " to ".join(ends))

    def fetch(self, tensor: torch.Tensor) -> tuple[torch.Tensor, _C.Layout | None]:
        """Brings a tensor here. Also says where its gradient must go, unless it may stay here."""
        distribution = _C.distribution(tensor) if isinstance(tensor, DTensor) else None
        source = Ranks.replicated if distribution is None else distribution.layout
        arrival = self._arrival
        if arrival[0] is not distribution:
            arrival = self._arrival = distribution, self._moves(tensor.dtype, source, self.layout)
        shard, moves = shard_of(tensor), arrival[1]
        if not moves:
            return alias(shard, tensor), source if distribution is None else None
        self._check_strict(moves, source, self.layout)
        if distribution is None:
            return carry_out(shard, moves, self.ranks), source
        moved = carry_out(shard, moves, self.ranks, distribution.bare_spec.placements)
        if not any(move.kind in _GATHERS for move in moves):
            return moved, None
        # A gathered parameter's gradient would otherwise be kept at full size.
        dual = self.dual.layout
        pending = list(map(dual.pending, range(len(self.ranks.shape))))
        for cut in source.cuts:
            pending[cut.mesh_dim] = _C.Pending.none
        return moved, _C.Layout(source.cuts, pending)

    def send(self, local: torch.Tensor, target: _C.Layout) -> torch.Tensor:
        moves = self._moves(local.dtype, self.layout, target)
        self._check_strict(moves, self.layout, target)
        return carry_out(local, moves, self.ranks)

    def spec(self, local: torch.Tensor) -> Spec:
        facts = (local.stride(), local.dtype) if type(local) is torch.Tensor else object()
        known = self._spec
        if known is None or known[0] != facts:
            known = self._spec = facts, self.spec_at(self.layout, local)
        return known[1]

    def spec_at(self, layout: _C.Layout, local: torch.Tensor) -> Spec:
        return spec_for(self.ranks.bare_spec(layout), self.shape, local)


def alias(tensor: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """`tensor` without its history. A write to it, or to `twin`, counts as one to both."""
    if type(tensor) is torch.Tensor:
        return _C.detach_as(tensor, twin)
    return tensor.detach()


def dress(local: torch.Tensor, spec: Spec) -> DTensor:
    made = dtensor.make_dtensor(local.detach() if local.requires_grad else local, spec)
    if not tracing.is_traced(local):
        _C.count_versions_with(made, local)
    return made


class _ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, station: Station) -> torch.Tensor:
        shard, home = station.fetch(tensor)
        ctx.way_back = station, home, isinstance(tensor, DTensor)
        return shard

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        station, home, distributed = ctx.way_back
        return from_shard(gradient, station.dual, home, distributed=distributed), None


class _ToShardInPlace(_ToShard):
    """For an ordinary DTensor that lies at the station already."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, station: Station) -> torch.Tensor:
        ctx.way_back = station, None, True
        return _own_shard(tensor)


def _own_shard(tensor: Any) -> torch.Tensor:
    return _C.detach_as(dtensor.raw_local_of(tensor), tensor)


def _deliver(
    local: torch.Tensor,
    station: Station,
    target: _C.Layout | None,
    spec: Spec | None,
    distributed: bool,
) -> torch.Tensor:
    if target is None:
        return dress(local, spec or station.spec(local))
    local = station.send(local, target)
    return dress(local, spec or station.spec_at(target, local)) if distributed else local


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, station: Station, *rest: Any) -> torch.Tensor:
        ctx.station = station
        return _deliver(alias(local, local), station, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return to_shard(gradient, ctx.station.dual), None, None, None, None


_to_shard, _to_shard_in_place, _from_shard = map(
    bare_apply, (_ToShard, _ToShardInPlace, _FromShard)
)


def entry(station: Station, records: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """`to_shard` for the warm path, which has checked all that it would."""
    if not records:
        return never_compiled(_own_shard)
    return never_compiled(lambda tensor: _to_shard_in_place(tensor, station))


def to_shard(tensor: torch.Tensor, station: Station) -> torch.Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        shard: torch.Tensor = _to_shard(tensor, station)
        return shard
    return station.fetch(tensor)[0]


def from_shard(
    local: torch.Tensor,
    station: Station,
    target: _C.Layout | None = None,
    spec: Spec | None = None,
    distributed: bool = True,
) -> torch.Tensor:
    """The tensor whose shard at `station` is `local`, lying at `target` if that is given."""
    if local.requires_grad and torch.is_grad_enabled():
        made: torch.Tensor = _from_shard(local, station, target, spec, distributed)
        return made
    return _deliver(local, station, target, spec, distributed)


class _WriteBack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, local: torch.Tensor, station: Station, home: _C.Layout
    ) -> torch.Tensor:
        ctx.station = station
        ctx.mark_dirty(tensor)
        shard_of(tensor).copy_(station.send(local, home))
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, to_shard(gradient, ctx.station.dual), None, None


def write_back(
    tensor: torch.Tensor, local: torch.Tensor, station: Station, home: _C.Layout
) -> None:
    """Gives `tensor`, which lies at `home`, the values and the history of the shard `local`."""
    _WriteBack.apply(tensor, local, station, home)


def is_entry(node: object) -> bool:
    """Whether gradients leave the shards through this node of the autograd graph."""
    return hasattr(node, "way_back")


class _Absent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.specs = [dtensor.spec_of(t) if isinstance(t, DTensor) else None for t in tensors]
        return _absent.absent(spec, tensors[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, *(spec and _absent.absent(spec, gradient.device) for spec in ctx.specs)


def absent_result(spec: Spec, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A result on a rank outside the mesh, through which backward runs as it does inside."""
    made: torch.Tensor = _Absent.apply(spec, *tensors)
    return made
