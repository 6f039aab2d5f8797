from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_rules.sharding import ShardContext, register

_cross_entropy: Callable[..., Tensor] = torch.ops.dtensor_rules.cross_entropy.default
_linear_cross_entropy: Callable[..., Tensor] = torch.ops.dtensor_rules.linear_cross_entropy.default
_linear_cross_entropy_backward = torch.ops.dtensor_rules.linear_cross_entropy_backward.default
_local = torch.ops.dtensor_rules_local

Reduction = Literal["mean", "sum", "none"]


def _spread_bad_value(target: Tensor, scores: Tensor, class_dim: int, ignore_index: int) -> Tensor:
    """A target that every rank holds whole, filled with a value out of range if it has one.

    Only a mean talks across tokens. Otherwise the rank whose slice has that value would raise
    alone. On CUDA the error is a device assertion, which no rank can catch and go on from.
    """
    if isinstance(target, DTensor) and not all(p.is_replicate() for p in target.placements):
        return target
    if not (target.is_cpu and target.dtype == torch.int64 and scores.ndim):
        return target
    values = (target.to_local() if isinstance(target, DTensor) else target).flatten()
    none = torch.iinfo(torch.int64).min
    fine = ((values >= 0) & (values < scores.shape[class_dim])) | (values == ignore_index)
    bad = F.pad(values.clamp_min(none + 1).masked_fill(fine, none), (0, 1), value=none).amax()
    return torch.where(bad == none, target, bad)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """``F.cross_entropy`` with the classes in the last dim. 16-bit logits give float32.

    ``target`` holds int64 class indices, and has the shape of ``logits`` without that dim.
    """
    if reduction != "mean" and isinstance(logits, DTensor):
        target = _spread_bad_value(target, logits, -1, ignore_index)
    return _cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """``cross_entropy(hidden @ weight.T, target)``, which never holds all the logits."""
    if reduction != "mean" and isinstance(hidden, DTensor):
        target = _spread_bad_value(target, weight, 0, ignore_index)
    return _linear_cross_entropy(
        hidden,
        weight,
        target,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )


def _split_loss(
    name: str,
    shard: ShardContext,
    operands: tuple[Tensor, ...],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss, the normalizers and the count. The last of the `operands` is the target."""
    target, classes = operands[-1], shard.size("v")
    measure = getattr(_local, f"{name}_measure").default
    own = measure(*operands, shard.offset("v"), classes, ignore_index, label_smoothing)
    pieces = shard.all_gather(own, "v")
    losses, normalizers, totals = _local.token_losses.default(
        pieces, target, classes, ignore_index, label_smoothing
    )
    if reduction == "mean":
        totals = shard.all_reduce(totals, "...")
    # A target that is out of range, or differs among the pieces, raises here,
    # when no rank has anything more to wait for.
    loss, count = _local.reduce_losses.default(
        losses, totals, target, classes, ignore_index, reduction, f"dtensor_rules::{name}"
    )
    return loss, normalizers, count


def _split(shard: ShardContext, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return _split_loss("cross_entropy", shard, (logits, target), **options)[0]


def _split_forward(shard: ShardContext, logits: Tensor, target: Tensor, *options: Any) -> object:
    return _split_loss("cross_entropy", shard, (logits, target), *options)


def _split_linear(shard: ShardContext, *operands: Tensor, **options: Any) -> Tensor:
    return _split_loss("linear_cross_entropy", shard, operands, **options)[0]


def _split_linear_forward(shard: ShardContext, *args: Any) -> object:
    operands, (*options, reduction), wanted = args[:3], args[3:6], args[6:]
    loss, normalizers, count = _split_loss("linear_cross_entropy", shard, operands, *args[3:6])
    if not any(wanted):
        return loss, normalizers, count, None, None
    # The gradients need all ranks' statistics, and so a second pass.
    one, classes, start = loss.new_ones(()), shard.size("v"), shard.offset("v")
    by_hidden, by_weight = _linear_cross_entropy_backward(
        one, *operands, normalizers, count, classes, *options, start, *wanted
    )
    if by_hidden is not None:
        by_hidden = shard.all_reduce(by_hidden, "v")
    if by_weight is not None and reduction == "mean":  # only then is ... a collective factor
        by_weight = shard.all_reduce(by_weight, "...")
    return loss, normalizers, count, by_hidden, by_weight


def _rule(operands: str, saved: str = "", clauses: str = "") -> Callable[[str], str]:
    def rule(reduction: str) -> str:
        loss = {"mean": "[]", "sum": "sum[]"}.get(reduction, "[...]")
        collective = "v, ..." if reduction == "mean" else "v"
        return f"{operands} -> {loss}{saved}; collective {collective}; plain target{clauses}"

    return rule


_LOGITS = "logits[... v], target[...]"
_PROJECTION = "hidden[... _], weight[v _], target[...]"
_SAVED = ", [... _], same[]"
_KEEP = "; keep weight"
_BACKWARD = "grad[...], {}, normalizers[... _] -> {}; start += offset(v); plain target"

register("dtensor_rules::cross_entropy", _rule(_LOGITS), collective=_split)
register("dtensor_rules::cross_entropy_forward", _rule(_LOGITS, _SAVED), collective=_split_forward)
register("dtensor_rules::cross_entropy_backward", _BACKWARD.format(_LOGITS, "[... v]"))
register(
    "dtensor_rules::linear_cross_entropy", _rule(_PROJECTION, "", _KEEP), collective=_split_linear
)
register(
    "dtensor_rules::linear_cross_entropy_forward",
    _rule(_PROJECTION, f"{_SAVED}, [... _], sum[v _]", _KEEP),
    collective=_split_linear_forward,
)
register(
    "dtensor_rules::linear_cross_entropy_backward",
    _BACKWARD.format(_PROJECTION, "sum[... _], sum[v _]") + _KEEP,
)
