"""The `shard` argument of a collective function."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from dtensor_rules import _C
from dtensor_rules._compat import groups, simulation, tracing
from dtensor_rules._errors import ShardingError
from dtensor_rules._schema import suggest

_REDUCE_OPS = {name: _C.Pending.__members__[name] for name in ("sum", "max", "min", "avg")}


class Share(NamedTuple):
    """This rank's part of a factor."""

    name: str
    size: int  # global
    offset: int
    mesh_dims: list[int]  # that cut it, outermost first


class ShardContext:
    """What a ``collective`` function knows of this rank's shard, and how it reaches the others.

    A factor is named as in the rule; ``"..."`` stands for all the dims of the ellipses together.
    Along a factor that is not split, this rank is the only one, and nothing is sent.
    """

    def __init__(
        self, name: str, shares: Sequence[Share], peers: _C.Peers, mesh: _C.LocalMesh
    ) -> None:
        self._name = name
        self._peers = peers
        self._mesh = mesh
        self._shares: dict[str, list[Share]] = {"...": []}
        for share in shares:
            self._shares.setdefault(share.name.partition("[")[0], []).append(share)
        self._mesh_dims = {
            factor: [mesh_dim for share in shares for mesh_dim in share.mesh_dims]
            for factor, shares in self._shares.items()
        }

    def _known(self, factor: str) -> str:
        if factor not in self._shares:
            raise ShardingError(
                f"{self._name}: the collective function asks for {factor!r}, which is not a factor "
                f"of this call. {suggest(str(factor), self._shares)}"
                f"It has {', '.join(self._shares)}."
            )
        return factor

    def is_split(self, factor: str) -> bool:
        """Whether more than one rank has a part of ``factor``."""
        return bool(self._mesh_dims[self._known(factor)])

    def size(self, factor: str) -> int:
        """The global size of ``factor``."""
        size = 1
        for share in self._shares[self._known(factor)]:
            size *= share.size
        return size

    def offset(self, factor: str) -> int:
        """The global index at which this rank's part begins."""
        if factor == "...":
            raise ShardingError(f"{self._name}: ... has no single offset. Give the dim a name.")
        return self._shares[self._known(factor)][0].offset

    def count(self, factor: str) -> int:
        """How many ranks split ``factor``."""
        return math.prod(self._mesh.shape[dim] for dim in self._mesh_dims[self._known(factor)])

    def index(self, factor: str) -> int:
        """This rank's place among those that split ``factor``, in the order of their parts."""
        index = 0
        for dim in self._mesh_dims[self._known(factor)]:
            index = index * self._mesh.shape[dim] + self._mesh.coordinate[dim]
        return index

    def group(self, factor: str) -> dist.ProcessGroup:
        """The process group of the ranks that split ``factor``, in the order of their parts."""
        dims, mesh = self._mesh_dims[self._known(factor)], self._mesh.device_mesh
        if isinstance(mesh, simulation.SimulatedMesh):
            raise simulation.CannotSimulate("simulated ranks have no process group")
        with tracing.outside_the_trace():
            others = [dim for dim in range(mesh.ndim) if dim not in dims]
            grid = mesh.mesh.permute([*others, *dims])
            ranks = tuple(grid[tuple(self._mesh.coordinate[d] for d in others)].flatten().tolist())
            group = mesh.get_group(dims[0]) if len(dims) == 1 else groups.group_of(ranks)
        if tuple(dist.get_process_group_ranks(group)) != ranks:
            raise ShardingError(
                f"{self._name}: the parts of {factor} lie on the ranks {ranks}, and a process "
                "group has its ranks in rising order. Shard it in the order of the mesh dims, or "
                "use shard's own collectives."
            )
        return group

    def all_reduce(self, t: torch.Tensor, factor: str, op: str = "sum") -> torch.Tensor:
        """Combines ``t`` over the ranks that split ``factor``: sum, max, min or avg."""
        if op not in _REDUCE_OPS:
            raise ShardingError(
                f"{self._name}: shard.all_reduce got op={op!r}. Use {', '.join(_REDUCE_OPS)}."
            )
        for mesh_dim in self._mesh_dims[self._known(factor)]:
            t = self._peers.all_reduce(t, _REDUCE_OPS[op], mesh_dim)
        return t

    def all_gather(self, t: torch.Tensor, factor: str) -> torch.Tensor:
        """Stacks ``t`` from the ranks that split ``factor``, in order, on a new first dim.

        ``t`` must have the same shape on all of them, though their shards may differ in size.
        """
        t = t[None]
        for mesh_dim in reversed(self._mesh_dims[self._known(factor)]):
            t = self._peers.all_gather(t, mesh_dim).flatten(0, 1)
        return t

    def shift(self, t: torch.Tensor, factor: str, by: int = 1) -> torch.Tensor:
        """``t`` of the rank ``by`` places earlier, or later if that is negative. Zeros if none is.

        ``t`` must have the same shape on all the ranks that split ``factor``.
        """
        count, index = self.count(factor), self.index(factor)
        if by == 0 or abs(by) >= count:
            return t.clone() if by == 0 else torch.zeros_like(t)
        # Each hop gives `t` one more coordinate of its destination, from the innermost.
        rows, source, stride = t[None][: int(0 <= index + by < count)], index, 1
        for dim in reversed(self._mesh_dims[factor]):
            ranks = self._mesh.shape[dim]
            span = stride * ranks
            arriving = index - index % span + (index - by) % span
            sent, received = [0] * ranks, [0] * ranks
            sent[(source + by) // stride % ranks] = len(rows)
            received[arriving // stride % ranks] = int(0 <= arriving + by < count)
            rows, source, stride = self._peers.exchange(rows, sent, received, dim), arriving, span
        return rows[0] if len(rows) else rows.sum(0, dtype=t.dtype)

    def all_to_all(
        self,
        t: torch.Tensor,
        factor: str,
        sent: Sequence[int] | None = None,
        received: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """Sends a block of ``t``'s rows to each rank that splits ``factor``, and joins theirs.

        The blocks are equal, unless ``sent`` and ``received`` give their lengths by rank.
        """
        count, dims = self.count(factor), self._mesh_dims[factor]
        if sent is not None or received is not None:
            sent, received = list(sent or ()), list(received or ())
            self._require_lengths(t, factor, sent, received)
            return self._peers.exchange(t, sent, received, dims[0]) if dims else t.clone()
        if t.ndim == 0 or t.shape[0] % count:
            raise ShardingError(
                f"{self._name}: shard.all_to_all got shape {tuple(t.shape)} for {count} ranks. "
                "Pass equally many rows for each, or give sent= and received=."
            )
        grid = t.unflatten(0, (*(self._mesh.shape[dim] for dim in dims), t.shape[0] // count))
        for axis, dim in enumerate(dims):
            ones = [1] * self._mesh.shape[dim]
            grid = self._peers.exchange(grid.movedim(axis, 0), ones, ones, dim).movedim(0, axis)
        return grid.flatten(0, len(dims)) if dims else t.clone()

    def _require_lengths(
        self, t: torch.Tensor, factor: str, sent: list[int], received: list[int]
    ) -> None:
        count = self.count(factor)
        if len(self._mesh_dims[factor]) > 1:
            raise ShardingError(
                f"{self._name}: shard.all_to_all takes sent= and received= only where one mesh dim "
                f"splits {factor}. Pad the blocks to one length, or use shard.group({factor!r})."
            )
        fits = len(sent) == len(received) == count and t.ndim > 0 and sum(sent) == t.shape[0]
        if not fits or any(length < 0 for length in sent + received):
            raise ShardingError(
                f"{self._name}: shard.all_to_all got sent={sent} and received={received} for shape "
                f"{tuple(t.shape)}. Give each a length for each of the {count} ranks, and send all "
                "the rows."
            )
