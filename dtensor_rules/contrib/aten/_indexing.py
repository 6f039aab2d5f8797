"""Ops that index along one dim split the others. Those that add up split their indices too."""

import math
from collections.abc import Callable

import torch

from dtensor_rules.contrib.aten._dims import Facts, factors, linear, listed, whole, wrapped
from dtensor_rules.contrib.aten._offer import BEFORE_2_13, offer

_COMBINE = {"sum": "sum", "add": "sum", "amax": "max", "amin": "min"}


def _shared(self: Facts, dim: int, *others: Facts) -> list[str]:
    """The dims of `self`, of which those split that all the tensors have at one size.

    Nothing broadcasts here: where an index is shorter, even of size 1, the rest is not touched.
    """
    if any(other.ndim != self.ndim for other in others):
        return ["_"] * self.ndim
    unequal = [i for i in range(self.ndim) if any(it.shape[i] != self.shape[i] for it in others)]
    return factors(self, [dim, *unequal])


def _along(dims: list[str], dim: int) -> str:
    return listed(["n" if i == dim else name for i, name in enumerate(dims)])


def _takes_ones(length: int) -> bool:
    """A rank without a part of the index gets ones for it, which a lone element cannot serve."""
    return length > 1


def _folding(self: Facts, dim: int, reduce: str, include_self: bool) -> tuple[str, str] | None:
    """If ranks may each take some indices: the word that joins their results, and the clauses."""
    folds = include_self and self.dtype != torch.bool and _takes_ones(self.shape[dim])
    word = _COMBINE.get(reduce) if folds else None
    return None if word is None else (word, "; once self" * (word == "sum"))


def _scatter(self: Facts, dim: int, index: Facts, src: Facts, reduce: str, keep: bool) -> str:
    if not self.ndim == index.ndim == src.ndim > 0:
        return f"self{whole(self)} -> {whole(self)}"
    dims, dim = _shared(self, dim, index, src), wrapped(dim, self)
    own = taken = result = listed(dims)
    clauses = linear(self, "self+src") if _COMBINE.get(reduce) == "sum" else ""
    folding = _folding(self, dim, reduce, keep) if index.shape[dim] == src.shape[dim] else None
    if dims.count("_") > 1:
        # Backward calls `gather`, whose strategy in torch pairs the wrong rows where sizes differ.
        # With an `index` clause, autograd runs on the shards instead.
        own = result = listed(["w" if i == dim else name for i, name in enumerate(dims)])
        clauses += "; whole w; index = index(w) else size"
        folding = folding if _COMBINE.get(reduce) == "sum" else None
    if folding:
        taken, result, clauses = _along(dims, dim), folding[0] + own, clauses + folding[1]
    return f"self{own}, index{taken}, src{taken} -> {result}{clauses}"


def _scatter_value(self: Facts, dim: int, index: Facts) -> str:
    dims = listed(_shared(self, dim, index))
    return f"self{dims}, index{dims if index.ndim == self.ndim else whole(index)} -> {dims}"


offer(
    "scatter_reduce.two scatter_reduce_.two",
    lambda self, dim, index, src, reduce, include_self: _scatter(
        self, dim, index, src, reduce, include_self
    ),
)
offer(
    "scatter.reduce scatter_.reduce",
    lambda self, dim, index, src, reduce: _scatter(self, dim, index, src, reduce, True),
)
offer("scatter_add_", lambda self, dim, index, src: _scatter(self, dim, index, src, "sum", True))
offer("scatter.value_reduce scatter_.value_reduce", _scatter_value)


def _index(self: Facts, dim: int, index: Facts, source: Facts, reduce: str, keep: bool) -> str:
    if not self.ndim == source.ndim > 0:
        return f"self{whole(self)} -> {whole(self)}"
    dims, dim = _shared(self, dim, source), wrapped(dim, self)
    own = listed(dims)
    clauses = linear(self, "self+source") if reduce in ("sum", "copy") else ""
    if (folding := _folding(self, dim, reduce, keep)) and index.shape == (source.shape[dim],):
        operands = f"self{own}, index[n], source{_along(dims, dim)}"
        return f"{operands} -> {folding[0]}{own}{clauses}{folding[1]}"
    return f"self{own}, source{own} -> {own}{clauses}"


def _index_by(reduce: str) -> Callable[..., str]:
    return lambda self, dim, index, source: _index(self, dim, index, source, reduce, True)


offer("index_add_", _index_by("sum"))
offer("index_copy_", _index_by("copy"))
if BEFORE_2_13:
    offer("index_add", _index_by("sum"))
    offer("index_copy", _index_by("copy"))
offer(
    "index_reduce index_reduce_",
    lambda self, dim, index, source, reduce, include_self: _index(
        self, dim, index, source, reduce, include_self
    ),
)


def _put(self: Facts, index: Facts, source: Facts, accumulate: bool) -> str:
    own, clause = whole(self), linear(self, "self+source")
    folds = accumulate and self.dtype != torch.bool and _takes_ones(math.prod(self.shape))
    if folds and index.shape == source.shape:
        return f"self{own}, index[...], source[...] -> sum{own}; once self{clause}"
    return f"self{own}, source{whole(source)} -> {own}{clause}"


offer("put put_", _put)


def _take(self: Facts, index: Facts) -> str:
    dims = "[...]" if _takes_ones(math.prod(self.shape)) else whole(index)
    return f"self{whole(self)}, index{dims} -> {dims}{linear(self, 'self')}"


offer("take", _take)


def _searchsorted(sorted_sequence: Facts) -> str:
    if sorted_sequence.ndim <= 1:
        return "self[...] -> [...]"
    return "sorted_sequence[... _], self[... n], sorter[... _] -> [... n]"


offer("searchsorted.Tensor", _searchsorted)
offer("searchsorted.Scalar", "sorted_sequence[_] -> []")
offer("isin.Tensor_Tensor", "elements[...] -> [...]")


def _segments(data: Facts, axis: int) -> tuple[str, str]:
    """The dims of the data and of its result, and the operands that delimit the segments."""
    dims = factors(data, [axis])
    leading = listed(dims[: wrapped(axis, data) + 1])
    return listed(dims), f"lengths{leading}, offsets{leading}"


def _segment_reduce(data: Facts, axis: int) -> str:
    dims, bounds = _segments(data, axis)
    return f"data{dims}, {bounds} -> {dims}"


def _segment_reduce_backward(data: Facts, axis: int) -> str:
    dims, bounds = _segments(data, axis)
    return f"grad{dims}, output{dims}, data{dims}, {bounds} -> {dims}"


offer("segment_reduce", _segment_reduce)
offer("_segment_reduce_backward", _segment_reduce_backward)
