"""Ops that select or count.

Shards must have the lengths that `Shard` gives them, so where the data decide a result's size, or
where its elements go, the op runs on replicas. Histograms over known bins add up.
"""

from collections.abc import Sequence

from dtensor_rules.contrib.aten._dims import Facts, blanks, linear, whole
from dtensor_rules.contrib.aten._offer import offer

offer("nonzero nonzero_static", lambda self: f"self{whole(self)} -> [_ _]")
offer("masked_select", lambda self: f"self{whole(self)} -> [_]{linear(self, 'self')}")
offer("repeat_interleave.Tensor", "repeats[_] -> [_]")
offer("bincount", "self[_] -> [_]")
for _name in ("linspace", "logspace"):
    offer(f"{_name}.Tensor_Tensor {_name}.Tensor_Scalar", "start[] -> [_]")
    offer(f"{_name}.Scalar_Tensor", "end[] -> [_]")


def _masked_scatter(self: Facts, mask: Facts, source: Facts) -> str:
    result = blanks(max(self.ndim, mask.ndim))
    return f"self{whole(self)}, source{whole(source)} -> [{result}]{linear(self, 'self+source')}"


def _masked_scatter_backward(grad_output: Facts, sizes: Sequence[int]) -> str:
    return f"grad_output{whole(grad_output)} -> [{blanks(len(sizes))}]; linear grad_output"


offer("masked_scatter masked_scatter_", _masked_scatter)
offer("masked_scatter_backward", _masked_scatter_backward)


def _unique(self: Facts, return_inverse: bool, dim: int | None = None) -> str:
    """The values and the inverse. What is not asked for has one dim, and is empty."""
    if dim is not None:
        return f"self{whole(self)} -> {whole(self)}, [_]"
    return f"self{whole(self)} -> [_], {whole(self) if return_inverse else '[_]'}"


def _unique_and_counts(self: Facts, return_inverse: bool, dim: int | None = None) -> str:
    return f"{_unique(self, return_inverse, dim)}, [_]"


offer("_unique", _unique)
offer("_unique2 unique_dim unique_consecutive unique_dim_consecutive", _unique_and_counts)


def _histogram(self: Facts, density: bool, known_bins: bool) -> str:
    if density or not known_bins:
        return f"self{whole(self)} -> [_], [_]"
    return "self[...], weight[...] -> sum[_], same[_]"


def _histogramdd(self: Facts, density: bool, known_bins: bool) -> str:
    counts = f"[{blanks(self.shape[-1])}]"
    if density or not known_bins:
        return f"self{whole(self)} -> {counts}"
    return f"self[... _], weight[...] -> sum{counts}"


offer("histogram.bins_tensor", lambda self, density: _histogram(self, density, True))
offer("histogram.bin_ct", lambda self, density, range: _histogram(self, density, range is not None))
offer("_histogramdd_from_bin_tensors", lambda self, density: _histogramdd(self, density, True))
offer(
    "_histogramdd_from_bin_cts",
    lambda self, density, range: _histogramdd(self, density, range is not None),
)
offer("_histogramdd_bin_edges", lambda self: f"self{whole(self)} -> [_]")
