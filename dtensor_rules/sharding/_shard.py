"""The `shard` argument of a collective function."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dtensor_rules import _C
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

    def __init__(self, name: str, shares: Sequence[Share], peers: _C.Peers) -> None:
        self._name = name
        self._peers = peers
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
        return bool(self._mesh_dims[self._known(factor)])

    def size(self, factor: str) -> int:
        """The global size."""
        size = 1
        for share in self._shares[self._known(factor)]:
            size *= share.size
        return size

    def offset(self, factor: str) -> int:
        """The global index at which this rank's part begins."""
        if factor == "...":
            raise ShardingError(f"{self._name}: ... has no single offset. Give the dim a name.")
        return self._shares[self._known(factor)][0].offset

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
