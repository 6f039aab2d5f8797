"""Norms split the dims over which they take no statistic."""

from typing import Any

import torch

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._dims import Facts, blanks, factors, listed, wrapped
from dtensor_rules.contrib.aten._offer import give, lacking, offer
from dtensor_rules.sharding import ShardContext
from dtensor_rules.sharding.internals import callee_of

_GROUPS = "N = size(n); group = size(g); collective g"


def _grouped(input: Facts) -> str:
    return f"[n (g _) {blanks(input.ndim - 2)}]"


def _group_norm(input: Facts) -> str:
    dims = _grouped(input)
    return f"input{dims}, weight[(g _)], bias[(g _)] -> {dims}, [n g], [n g]; {_GROUPS}"


def _group_norm_backward(input: Facts) -> str:
    dims = _grouped(input)
    operands = f"grad_out{dims}, input{dims}, mean[n g], rstd[n g], weight[(g _)]"
    return f"{operands} -> {dims}, sum[(g _)], sum[(g _)]; linear grad_out; {_GROUPS}"


def _with_own_channels(op: OpOverload, shard: ShardContext, first: torch.Tensor, *rest: Any) -> Any:
    """Both directions end with `C`, `HxW`, `group` and one more argument."""
    return op(first, *rest[:-4], first.shape[1], *rest[-3:])


offer("native_group_norm", _group_norm, _with_own_channels)


def _contiguously(
    cls: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The kernel reads the gradient in the input's memory format, but a shard that moves is
    contiguous.
    """
    return callee_of(op)(args[0].contiguous(), args[1].contiguous(), *args[2:])


for _op in lacking("native_group_norm_backward"):
    give(_op, _group_norm_backward, _with_own_channels)
    operators.set_dtensor_entry(_op, _contiguously)


def _only(tensor: Facts, dim: int) -> str:
    return listed(factors(tensor, set(range(tensor.ndim)) - {wrapped(dim, tensor)}))


offer("renorm renorm_", lambda self, dim: f"self{_only(self, dim)} -> {_only(self, dim)}")


def _weight_norm_backward(saved_v: Facts, dim: int) -> str:
    dims = _only(saved_v, dim)
    operands = f"grad_w{dims}, saved_v{dims}, saved_g{dims}, saved_norms{dims}"
    return f"{operands} -> {dims}, {dims}; linear grad_w"


offer("_weight_norm_interface_backward", _weight_norm_backward)
