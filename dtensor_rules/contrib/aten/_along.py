"""Ops that work along some dims, and leave the others alone."""

from collections.abc import Sequence

from dtensor_rules.contrib.aten._dims import Facts, factors, linear, listed
from dtensor_rules.contrib.aten._offer import BEFORE_2_13, offer


def _along(self: Facts, dim: int) -> str:
    dims = listed(factors(self, [dim]))
    return f"self{dims} -> {dims}"


offer("cumsum_ cumprod_", _along)
if BEFORE_2_13:
    offer("glu", _along)
offer("unsafe_split.Tensor", lambda self, dim: _along(self, dim) + linear(self, "self"))
offer(
    "tril_ triu_",
    lambda self: f"self[... m _] -> [... m _]; diagonal += offset(m){linear(self, 'self')}",
)


def _transpose(self: Facts, dim0: int, dim1: int) -> str:
    before, after = factors(self), factors(self)
    if before:
        after[dim0], after[dim1] = before[dim1], before[dim0]
    return f"self{listed(before)} -> {listed(after)}{linear(self, 'self')}"


offer("transpose_copy.int", _transpose)


def _hash(self: Facts, dim: Sequence[int], keepdim: bool) -> str:
    dims = factors(self, dim or range(self.ndim))
    return f"self{listed(dims)} -> {listed([name for name in dims if keepdim or name != '_'])}"


offer("hash_tensor", _hash)
