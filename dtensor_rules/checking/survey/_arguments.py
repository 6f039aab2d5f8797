"""Other values for the arguments of a call, which show what its rule depends on."""

import enum
from collections.abc import Collection, Iterator
from typing import Any

import torch

from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.sharding.internals import Parameter

_MAX_ELEMENTS_VARIED = 8
_USUAL_PADDING = (-100, -1, 0)


def _other_ints(value: int) -> list[int]:
    return [
        it for it in dict.fromkeys((value + 1, value - 1, 0, 1, 2, -1, 2 * value)) if it != value
    ]


def _is_int_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)


def other_values(value: Any) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif type(value) is int:
        yield from _other_ints(value)
    elif type(value) is float and value == 0:
        yield 0.5
    elif _is_int_list(value):
        for i, item in enumerate(value[:_MAX_ELEMENTS_VARIED]):
            for other in [not item] if isinstance(item, bool) else _other_ints(item)[:2]:
                yield type(value)([*value[:i], other, *value[i + 1 :]])


def is_opaque(value: Any) -> bool:
    """Whether other values may select another computation, and none can be made up."""
    return isinstance(value, str | enum.Enum) or (_is_int_list(value) and not value)


def variants(sample: Sample, named: Collection[str]) -> Iterator[tuple[Parameter, bool, Sample]]:
    """Calls with one argument changed, and whether to None. The rule answers for the `named`."""
    for parameter, value in sample.values():
        if parameter.name not in named:
            for other in other_values(value):
                yield parameter, False, sample.with_value(parameter, other)
        may_be_last = parameter.name in sample.names and len(set(sample.names)) == 1
        if value is not None and not may_be_last:
            yield parameter, True, sample.with_value(parameter, None)


def with_longer_dims(
    sample: Sample, whole: Collection[tuple[str, int]]
) -> Iterator[tuple[list[tuple[str, int]], Sample]]:
    """Calls in which dims of size 1 that the rule keeps `whole` are longer, and those dims.

    Grouped heads look like that where there is one group. Dims count from the end.
    """
    named = list(zip(sample.names, sample.tensors, strict=True))
    single = [
        (name, dim) for name, t in named for own, dim in whole if own == name and t.shape[dim] == 1
    ]
    together = ([it for it in single if it[1] == dim] for dim in {dim for _, dim in single})
    for dims in dict.fromkeys(map(tuple, (*together, *([it] for it in single)))):
        dim = dims[0][1]
        for length in sorted({2, *(t.shape[dim] for _, t in named if t.ndim >= -dim)} - {0, 1}):
            tensors = [torch.cat([t] * length, dim) if (n, dim) in dims else t for n, t in named]
            yield list(dims), sample.with_tensors(tensors)


def with_padding(sample: Sample) -> Iterator[Sample]:
    """A loss may leave a target out of its mean that no argument names, and the call lacks."""
    for padding in _USUAL_PADDING:
        tensors = []
        for tensor in sample.tensors:
            targets = not is_inexact(tensor) and tensor.dtype in (torch.int32, torch.int64)
            padded = tensor.contiguous().clone()
            if targets and tensor.numel() > 1:
                padded.view(-1)[: max(1, tensor.numel() // 3)] = padding
            tensors.append(padded)
        yield sample.with_tensors(tensors)
