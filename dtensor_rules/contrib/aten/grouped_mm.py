"""Importing this replaces torch's strategy for `_grouped_mm` by a rule that also splits the
experts and the tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F

from dtensor_rules.contrib.aten._dims import Facts
from dtensor_rules.sharding import ShardContext, register

_op = torch.ops.aten._grouped_mm.default
_ALIGNMENT = 16  # bytes, between the rows or the columns of a matrix


def _rule(self: Facts, mat2: Facts) -> str:
    """`e` counts the experts and `t` the tokens, which `offs` assigns to them."""
    block = _ALIGNMENT // self.dtype.itemsize
    k = f"(k {block})" if self.ndim and self.shape[-1] % block == 0 else "_"
    ragged = "linear self, mat2; offs = bounds(t); plain offs"
    if (self.ndim, mat2.ndim) == (2, 3):
        return f"self[t {k}], mat2[e {k} n], offs[_] -> sum[t n]; {ragged}; collective e, t, n"
    if (self.ndim, mat2.ndim) == (3, 2):
        return f"self[e m {k}], mat2[{k} t], offs[_] -> sum[m t]; {ragged}; collective e, m, t"
    if (self.ndim, mat2.ndim) == (2, 2):
        return f"self[m t], mat2[t n], offs[e] -> sum[e m n]; {ragged}; collective e, m, n"
    return f"self[e m {k}], mat2[e {k} n] -> sum[e m n]; linear self, mat2; collective m, n"


def _aligned(matrix: torch.Tensor) -> torch.Tensor:
    """A shard may have strides that the kernel refuses, where the whole tensor has not."""
    block = _ALIGNMENT // matrix.dtype.itemsize
    for inner, outer in ((-2, -1), (-1, -2)):
        step = matrix.stride(outer)
        if matrix.stride(inner) == 1 and step >= max(1, matrix.shape[inner]):
            if step % block == 0:
                return matrix
            break
    columns = matrix.shape[-1]
    padded = F.pad(matrix, (0, -columns % block)).clone(memory_format=torch.contiguous_format)
    return padded[..., :columns]


class _AlignedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: torch.Tensor) -> torch.Tensor:
        return product.contiguous().view_as(product)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _aligned(gradient)


def _product(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    product: torch.Tensor = _AlignedGradient.apply(_op(_aligned(a), _aligned(b), *rest))
    return product


def _rotated(tokens: torch.Tensor, start: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """`count` rows from `start`, moved to the top, where the kernel's first group begins.

    The kernel leaves the gradient of the other rows uninitialised, so they are masked.
    """
    rows = torch.arange(tokens.shape[0], device=tokens.device)
    return tokens.index_select(0, (rows + start) % tokens.shape[0]).where(rows[:, None] < count, 0)


def _own_rows(
    shard: ShardContext, tokens: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor, *rest: Any
) -> torch.Tensor:
    """The product in the rows of this rank's experts, and zeros in the others."""
    bounds = F.pad(offs, (1, 0)).narrow(0, shard.offset("e"), weights.shape[0] + 1)
    start, ends = bounds[0], bounds[1:] - bounds[0]
    product = _product(_rotated(tokens, start, ends[-1]), weights, ends, *rest)
    rows = torch.arange(tokens.shape[0], device=tokens.device)
    return product.where(rows[:, None] < ends[-1], 0)[(rows - start) % tokens.shape[0]]


def _split(
    shard: ShardContext, a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None, *rest: Any
) -> torch.Tensor:
    if offs is None or not shard.is_split("e"):
        return _product(a, b, offs, *rest)
    if b.ndim == 3:
        return shard.all_reduce(_own_rows(shard, a, b, offs, *rest), "e")
    if a.ndim == 3:
        return shard.all_reduce(_own_rows(shard, b.T, a.mT, offs, *rest).T.contiguous(), "e")
    # In this form `offs` is split, and the rank before knows where the first group starts.
    start = shard.shift(offs[-1:], "e")
    ends = offs - start
    return _product(_rotated(a.T, start, ends[-1]).T, _rotated(b, start, ends[-1]), ends, *rest)


register(_op, _rule, collective=_split)
