"""The `shard` argument of a collective function."""

from collections.abc import Sequence
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat.autograd import in_autograd_function
from dtensor_rules._errors import ShardingError
from dtensor_rules._schema import suggest
from dtensor_rules.sharding import _exchange
from dtensor_rules.sharding._layouts import Ranks

_REDUCE_OPS = ("sum", "max", "min", "avg")


# Each rank's gradient of a value that all ranks share is one term of a sum, so the backward of each
# collective below is its adjoint.
class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: torch.Tensor, op: str, ranks: Ranks, mesh_dim: int) -> torch.Tensor:
        reduced = _exchange.all_reduce(t, op, ranks, mesh_dim)
        ctx.op, ctx.where = op, (ranks, mesh_dim)
        if op in ("max", "min"):
            ctx.save_for_backward((t == reduced).to(t.dtype))
        return reduced

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if ctx.op in ("sum", "avg"):
            return _AllReduce.apply(gradient, ctx.op, *ctx.where), None, None, None
        (won,) = ctx.saved_tensors
        total, winners = _AllReduce.apply(torch.stack([gradient, won]), "sum", *ctx.where)
        return total * won / winners, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: torch.Tensor, ranks: Ranks, mesh_dim: int) -> torch.Tensor:
        ctx.where = (ranks, mesh_dim)
        return _exchange.all_gather(t, ranks, mesh_dim).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ranks, mesh_dim = ctx.where
        total = _AllReduce.apply(gradient, "sum", ranks, mesh_dim)
        return total[ranks.coordinate[mesh_dim]], None, None


class ShardContext:
    """What a ``collective`` function knows of this rank's shard, and how it reaches the others.

    A factor is named as in the rule; ``"..."`` stands for all the dims of the ellipses together.
    Along a factor that is not split, this rank is the only one, and nothing is sent.
    """

    def __init__(
        self, name: str, ranks: Ranks, shares: Sequence[_C.FactorShare], differentiable: bool
    ) -> None:
        self._name = name
        self._ranks = ranks
        self._differentiable = differentiable
        self._own_backward = 0  # a bit for each mesh dim along which an autograd.Function has sent
        self._shares: dict[str, list[_C.FactorShare]] = {"...": []}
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

    def _records(self, t: torch.Tensor, factor: str) -> bool:
        if self._differentiable and in_autograd_function():
            self._own_backward |= sum(1 << dim for dim in self._mesh_dims[self._known(factor)])
        return self._differentiable and t.requires_grad and torch.is_grad_enabled()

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
        reduce = _AllReduce.apply if self._records(t, factor) else _exchange.all_reduce
        for mesh_dim in self._mesh_dims[self._known(factor)]:
            t = reduce(t, op, self._ranks, mesh_dim)
        return t

    def all_gather(self, t: torch.Tensor, factor: str) -> torch.Tensor:
        """Stacks ``t`` from the ranks that split ``factor``, in order, on a new first dim.

        ``t`` must have the same shape on all of them, though their shards may differ in size.
        """
        gather = _AllGather.apply if self._records(t, factor) else _exchange.all_gather
        t = t[None]
        for mesh_dim in reversed(self._mesh_dims[self._known(factor)]):
            t = gather(t, self._ranks, mesh_dim).flatten(0, 1)
        return t


def own_backward(shard: ShardContext | None) -> int:
    """The mesh dims along which the function brings its own backward, as bits.

    Such a backward expects the whole gradient of a result that the ranks share.
    """
    return 0 if shard is None else shard._own_backward
