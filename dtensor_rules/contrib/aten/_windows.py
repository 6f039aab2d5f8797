"""Padding and sliding windows split along each dim that they leave alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._dims import Facts, factors, linear, listed
from dtensor_rules.contrib.aten._offer import offer
from dtensor_rules.sharding import ShardContext


def _padded(tensor: Facts, padding: Sequence[int]) -> str:
    changed = [-1 - i // 2 for i, width in enumerate(padding) if width != 0]
    return listed(factors(tensor, changed))


def _pad(self: Facts, padding: Sequence[int]) -> str:
    dims = _padded(self, padding)
    return f"self{dims} -> {dims}{linear(self, 'self')}"


def _pad_backward(self: Facts, padding: Sequence[int]) -> str:
    dims = _padded(self, padding)
    return f"grad_output{dims}, self{dims} -> {dims}; linear grad_output"


for _name in (f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)):
    offer(_name, _pad)
    offer(f"{_name}_backward", _pad_backward)


def _unfolded(shape: Sequence[int], dim: int, size: int, step: int) -> tuple[list[str], list[str]]:
    """The dims before and after. Windows that tile their dim split it too, as whole blocks."""
    before = [f"d{i}" for i in range(len(shape))]
    after = [*before, "_"]
    if shape:
        dim %= len(shape)
        if size == step > 0 and shape[dim] % size == 0:
            before[dim] = f"({before[dim]} {size})"
        else:
            before[dim] = after[dim] = "_"
    return before, after


def _unfold(self: Facts, dimension: int, size: int, step: int) -> str:
    before, after = _unfolded(self.shape, dimension, size, step)
    return f"self{listed(before)} -> {listed(after)}{linear(self, 'self')}"


offer("unfold unfold_copy", _unfold)


def _unfold_backward(input_sizes: Sequence[int], dim: int, size: int, step: int) -> str:
    before, after = _unfolded(input_sizes, dim, size, step)
    rule = f"grad_in{listed(after)} -> {listed(before)}; linear grad_in"
    for i, name in enumerate(before):
        if name.startswith("("):
            rule += f"; collective d{i}"
        elif name != "_":
            rule += f"; input_sizes[{i}] = size({name})"
    return rule


def _unfold_tiles_backward(
    op: OpOverload,
    shard: ShardContext,
    grad: torch.Tensor,
    input_sizes: Sequence[int],
    dim: int,
    size: int,
    step: int,
) -> Any:
    local_sizes = list(input_sizes)
    local_sizes[dim] = grad.shape[dim % len(input_sizes)] * size
    return op(grad, local_sizes, dim, size, step)


offer("unfold_backward", _unfold_backward, _unfold_tiles_backward)


def _columns(kernel_size: Sequence[int]) -> str:
    return f"[... (c {math.prod(kernel_size)}) _]"


offer("im2col", lambda kernel_size: f"self[... c _ _] -> {_columns(kernel_size)}; linear self")
offer("col2im", lambda kernel_size: f"self{_columns(kernel_size)} -> [... c _ _]; linear self")
