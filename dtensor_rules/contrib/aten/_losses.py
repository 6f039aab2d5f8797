"""Losses split their samples. The backward pass of a mean divides by the global count."""

from collections.abc import Callable
from typing import Any

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._dims import Facts, whole
from dtensor_rules.contrib.aten._offer import offer
from dtensor_rules.sharding import ShardContext

_NONE, _MEAN, _SUM = range(3)


def _loss(reduction: int, unreduced: str) -> str:
    return {_MEAN: "mean[]", _SUM: "sum[]"}.get(reduction, unreduced)


def _backward(operands: str, dims: str, reduction: int, factor: str) -> str:
    grad = f"[{factor}]" if reduction == _NONE or factor == "..." else "[]"
    clause = f"; collective {factor}" if reduction == _MEAN else ""
    return f"grad_output{grad}, {operands} -> {dims}; linear grad_output{clause}"


def _as_sum(factor: str) -> Callable[..., Any]:
    def run(op: OpOverload, shard: ShardContext, *args: Any) -> Any:
        names = [argument.name for argument in operators.schema_of(op).arguments]
        values = dict(zip(names, args, strict=True))
        values["grad_output"] = values["grad_output"] / shard.size(factor)
        values["reduction"] = _SUM
        return op(*values.values())

    return run


def _elementwise(name: str, *others: str) -> None:
    operands = ", ".join(f"{it}[...]" for it in ("self", "target", *others))
    offer(name, lambda reduction: f"{operands} -> {_loss(reduction, '[...]')}")
    offer(
        f"{name}_backward",
        lambda reduction: _backward(operands, "[...]", reduction, "..."),
        _as_sum("..."),
    )


for _name in ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"):
    _elementwise(_name)
_elementwise("binary_cross_entropy", "weight")
_elementwise("binary_cross_entropy_with_logits", "weight", "pos_weight")


def _margin(self: Facts, target: Facts, reduction: int) -> str:
    if self.ndim == 2 and target.ndim == 1:
        return f"self[b _], target[b] -> {_loss(reduction, '[b]')}"
    return f"self{whole(self)} -> {whole(target) if reduction == _NONE else '[]'}"


def _margin_backward(self: Facts, target: Facts, reduction: int) -> str:
    if self.ndim == 2 and target.ndim == 1:
        return _backward("self[b _], target[b]", "[b _]", reduction, "b")
    return f"self{whole(self)} -> {whole(self)}"


def _multilabel(self: Facts, target: Facts, reduction: int) -> str:
    if self.ndim == 2:
        return f"self[b _], target[b _] -> {_loss(reduction, '[b]')}, [b _]"
    return f"self{whole(self)} -> [], {whole(target)}"


def _multilabel_backward(self: Facts, reduction: int) -> str:
    if self.ndim == 2:
        return _backward("self[b _], target[b _], is_target[b _]", "[b _]", reduction, "b")
    return f"self{whole(self)} -> {whole(self)}"


offer("multi_margin_loss", _margin)
offer("multi_margin_loss_backward", _margin_backward, _as_sum("b"))
offer("multilabel_margin_loss_forward", _multilabel)
offer("multilabel_margin_loss_backward", _multilabel_backward, _as_sum("b"))
