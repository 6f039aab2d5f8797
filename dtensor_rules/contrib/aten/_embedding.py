"""`embedding_bag` splits the table by columns or, except for a maximum, by rows.

Offsets count in the whole list of indices, so that is gathered. It is smaller than the result.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._offer import offer
from dtensor_rules.sharding import ShardContext

_MAX = 2  # the other modes are sum and mean
# For a matrix of indices, `F.embedding_bag` makes the offsets itself.
_PLAIN = "plain offsets"


def _bag(mode: int) -> str:
    if mode == _MAX:
        return f"weight[_ d] -> [_ d], same[_], same[_], [_ d]; {_PLAIN}"
    return f"weight[v d] -> [_ d], same[_], same[_], same[_]; collective v; {_PLAIN}"


def _require_rows(indices: torch.Tensor, first: int, end: int) -> None:
    """An index that no rank has would otherwise be left out. A GPU's host does not wait."""
    known = ((indices >= first) & (indices < end)).all()
    torch.ops.aten._assert_async.msg(known, "an index is outside the embedding table")


def _own_rows(
    shard: ShardContext, weight: torch.Tensor, indices: torch.Tensor, padding_idx: int
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """An equivalent table, indices and padding index, with zeros for the rows of other ranks.

    The table has a row for each index, and one more that stands for the padding.
    """
    local = indices.flatten() - shard.offset("v")
    own = (local >= 0) & (local < weight.shape[0])
    table = F.pad(weight[local.where(own, 0)].where(own[:, None], 0), (0, 0, 0, 1))
    count = indices.numel()
    renumbered = torch.arange(count, dtype=indices.dtype, device=indices.device).view(indices.shape)
    return table, renumbered.where(indices != padding_idx, count), count if padding_idx >= 0 else -1


def _bag_by_rows(
    op: OpOverload, shard: ShardContext, weight: torch.Tensor, indices: torch.Tensor, *rest: Any
) -> Any:
    _require_rows(indices, 0, shard.size("v"))
    table, renumbered, padding_idx = _own_rows(shard, weight, indices, rest[-1])
    bags, *for_backward = op(table, renumbered, *rest[:-1], padding_idx)
    return shard.all_reduce(bags, "v"), *for_backward


offer("_embedding_bag _embedding_bag_forward_only", _bag, _bag_by_rows)


def _bag_backward(clauses: str) -> Callable[[int], str]:
    return lambda mode: (
        f"grad[_ d]{', maximum_indices[_ d]' * (mode == _MAX)} -> [_ d]; linear grad{clauses}"
    )


offer("_embedding_bag_backward", _bag_backward(f"; {_PLAIN}"))
offer("_embedding_bag_dense_backward", _bag_backward(""))


def _weights_backward_by_rows(
    op: OpOverload,
    shard: ShardContext,
    grad: torch.Tensor,
    weight: torch.Tensor,
    indices: torch.Tensor,
    *rest: Any,
) -> Any:
    table, renumbered, padding_idx = _own_rows(shard, weight, indices, rest[-1])
    return shard.all_reduce(op(grad, table, renumbered, *rest[:-1], padding_idx), "v")


offer(
    "_embedding_bag_per_sample_weights_backward",
    f"grad[_ d], weight[v d] -> sum[_]; linear grad; collective v; {_PLAIN}",
    _weights_backward_by_rows,
)


def _renorm_by_rows(
    op: OpOverload, shard: ShardContext, weight: torch.Tensor, indices: torch.Tensor, *rest: Any
) -> Any:
    """The indices of other ranks point at a spare row, as their number depends on the data."""
    _require_rows(indices, -shard.size("v"), shard.size("v"))
    local = indices % shard.size("v") - shard.offset("v")
    own = (local >= 0) & (local < weight.shape[0])
    table = op(F.pad(weight, (0, 0, 0, 1)), local.where(own, weight.shape[0]), *rest)
    return weight.copy_(table[:-1])


offer("embedding_renorm_", "self[v _] -> [v _]; collective v", _renorm_by_rows)
