from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_rules.ops._logits import (
    LOGITS,
    PROJECTION,
    Operands,
    as_number,
    gather_statistics,
    spread_bad_value,
)
from dtensor_rules.sharding import ShardContext, register

_cross_entropy: Callable[..., Tensor] = torch.ops.dtensor_rules.cross_entropy.default
_linear_cross_entropy: Callable[..., Tensor] = torch.ops.dtensor_rules.linear_cross_entropy.default
_linear_cross_entropy_backward = torch.ops.dtensor_rules.linear_cross_entropy_backward.default
_local = torch.ops.dtensor_rules_local

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    softcap: float | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """``F.cross_entropy`` with the classes in the last dim. 16-bit logits give float32.

    ``target`` holds int64 class indices, and has the shape of ``logits`` without that dim.
    ``softcap`` first turns each logit ``z`` into ``softcap * tanh(z / softcap)``. ``z_loss`` adds
    that factor times the squared logsumexp to the loss of each token that is not ignored.
    """
    if reduction != "mean" and isinstance(logits, DTensor):
        target = spread_bad_value(target, logits, -1, ignore_index)
    return _cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        softcap=as_number("cross_entropy", "softcap", softcap),
        label_smoothing=label_smoothing,
        z_loss=as_number("cross_entropy", "z_loss", z_loss),
        reduction=reduction,
    )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """``cross_entropy(hidden @ weight.T + bias, target)``, which never holds all the logits."""
    if reduction != "mean" and isinstance(hidden, DTensor):
        target = spread_bad_value(target, weight, 0, ignore_index)
    return _linear_cross_entropy(
        hidden,
        weight,
        target,
        bias,
        ignore_index=ignore_index,
        softcap=as_number("linear_cross_entropy", "softcap", softcap),
        label_smoothing=label_smoothing,
        z_loss=as_number("linear_cross_entropy", "z_loss", z_loss),
        reduction=reduction,
    )


def _split_loss(
    op: str,
    shard: ShardContext,
    operands: tuple[Tensor | None, ...],
    target: Tensor,
    ignore_index: int = -100,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss, the normalizers and the count."""
    pieces = gather_statistics(
        op,
        shard,
        operands,
        ignore_index=ignore_index,
        softcap=softcap,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )
    classes = shard.size("v")
    losses, normalizers, totals = _local.token_losses.default(
        pieces, target, classes, ignore_index, softcap, z_loss
    )
    if reduction == "mean":
        totals = shard.all_reduce(totals, "...")
    # A target that is out of range, or differs among the pieces, raises here,
    # when no rank has anything more to wait for.
    loss, count = _local.reduce_losses.default(
        losses, totals, target, classes, ignore_index, reduction, op
    )
    return loss, normalizers, count


_PLAIN, _LINEAR = "dtensor_rules::cross_entropy", "dtensor_rules::linear_cross_entropy"


def _split(shard: ShardContext, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return _split_loss(_PLAIN, shard, (logits, target), target, **options)[0]


def _split_forward(shard: ShardContext, logits: Tensor, target: Tensor, *options: Any) -> object:
    return _split_loss(_PLAIN, shard, (logits, target), target, *options)


def _split_linear(
    shard: ShardContext,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return _split_loss(_LINEAR, shard, (hidden, weight, target, bias), target, **options)[0]


def _split_linear_forward(shard: ShardContext, *args: Any) -> object:
    operands, (*options, reduction, wanted) = args[:4], args[4:]
    results = loss, normalizers, count = _split_loss(_LINEAR, shard, operands, args[2], *args[4:-1])
    if not any(wanted):
        return *results, None, None, None
    # The gradients need all ranks' statistics, and so a second pass.
    place = shard.size("v"), shard.offset("v")
    grads = _linear_cross_entropy_backward(
        loss.new_ones(()), *operands, *options, normalizers, count, *place, wanted
    )

    def summed(grad: Tensor | None, factor: str) -> Tensor | None:
        if grad is None:
            return None
        collective = factor == "v" or reduction == "mean"
        return shard.all_reduce(grad.to(loss.dtype), factor) if collective else grad.to(loss.dtype)

    return *results, *map(summed, grads, ("v", "...", "..."))


def _rule(operands: Operands, saved: str = "") -> Callable[[str], str]:
    def rule(reduction: str) -> str:
        loss = {"mean": "[]", "sum": "sum[]"}.get(reduction, "[...]")
        collective = "v, ..." if reduction == "mean" else "v"
        return f"{operands.patterns} -> {loss}{saved}; collective {collective}; {operands.clauses}"

    return rule


_SAVED = ", [... _], same[]"

register(_PLAIN, _rule(LOGITS), collective=_split)
register(f"{_PLAIN}_forward", _rule(LOGITS, _SAVED), collective=_split_forward)
register(f"{_PLAIN}_backward", LOGITS.backward_rule("grad"))
register(_LINEAR, _rule(PROJECTION), collective=_split_linear)
register(
    f"{_LINEAR}_forward",
    _rule(PROJECTION, f"{_SAVED}, [... _], sum[v _], sum[v]"),
    collective=_split_linear_forward,
)
register(f"{_LINEAR}_backward", PROJECTION.backward_rule("grad"))
