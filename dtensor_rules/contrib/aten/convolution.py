"""Importing this replaces torch's handlers for convolutions by rules, forward and backward.

Those handlers run on the shards as they lie, so they fail on an input that is split by channels,
which is how DTensor's batch norm leaves its result.
"""

from typing import Any

import torch

from dtensor_rules.contrib.aten._dims import Facts
from dtensor_rules.sharding import ShardContext, register


def _patterns(
    weight: Facts, transposed: bool, groups: int, inner: str = "c"
) -> tuple[str, str, str, str]:
    """The dims of the input, the weight, the bias and the output."""
    window = " _" * (weight.ndim - 2)
    if groups > 1:
        return f"[b (g _){window}]", f"[(g _) _{window}]", "[(g _)]", f"[b (g _){window}]"
    channels = f"{inner} o" if transposed else f"o {inner}"
    return f"[b {inner}{window}]", f"[{channels}{window}]", "[o]", f"[b o{window}]"


def _forward(weight: Facts, transposed: bool, groups: int) -> str:
    x, w, bias, out = _patterns(weight, transposed, groups)
    clauses = "; groups = size(g)" if groups > 1 else ""
    operands = f"input{x}, weight{w}, bias{bias}"
    return f"{operands} -> sum{out}; linear input, weight; once bias{clauses}"


def _backward(weight: Facts, transposed: bool, groups: int, output_mask: list[bool]) -> str:
    """The bias's gradient is a sum over the batch, but the same for all input channels."""
    x, w, bias, out = _patterns(weight, transposed, groups, "_" if output_mask[2] else "c")
    clauses = "; groups = size(g); collective g" if groups > 1 else ""
    clauses += "; bias_sizes[0] = size(o)" if output_mask[2] and groups == 1 else ""
    operands = f"grad_output{out}, input{x}, weight{w}"
    return f"{operands} -> sum{x}, sum{w}, sum{bias}; linear grad_output{clauses}"


def _of_some_groups(
    shard: ShardContext, grad: torch.Tensor, x: torch.Tensor, w: torch.Tensor, _: Any, *rest: Any
) -> Any:
    """It sends nothing. The fake kernel needs the bias's local size, which is no factor's."""
    return torch.ops.aten.convolution_backward.default(grad, x, w, [grad.shape[1]], *rest)


register(torch.ops.aten.convolution.default, _forward)
register(torch.ops.aten.convolution_backward.default, _backward, collective=_of_some_groups)
