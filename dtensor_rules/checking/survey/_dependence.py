"""Tries a rule on calls that the run has not made, to find which arguments it depends on."""

import enum
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._experiments import guessed, has_autograd
from dtensor_rules.checking.infer._draft import Draft
from dtensor_rules.checking.oracle._randomness import draws_numbers
from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.survey._quick import reference_for, splits_if_right, with_fresh_values
from dtensor_rules.checking.survey._resizing import lengthened
from dtensor_rules.sharding.internals import Parameter, Signature

_MAX_ELEMENTS_VARIED = 8
_USUAL_PADDING = (-100, -1, 0)


def _other_ints(value: int) -> list[int]:
    return [
        it for it in dict.fromkeys((value + 1, value - 1, 0, 1, 2, -1, 2 * value)) if it != value
    ]


def _is_int_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)


def _other_values(value: Any) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif type(value) is int:
        yield from _other_ints(value)
    elif type(value) is float:
        # A power of 1 is linear, and a large limit may never be reached.
        yield from [0.5] if value == 0 else [2 * value, *[0.5] * (abs(value) > 1)]
    elif _is_int_list(value):
        for i, item in enumerate(value[:_MAX_ELEMENTS_VARIED]):
            for other in [not item] if isinstance(item, bool) else _other_ints(item)[:2]:
                yield type(value)([*value[:i], other, *value[i + 1 :]])


def is_opaque(value: Any) -> bool:
    """Whether other values may select another computation, and none can be made up."""
    return isinstance(value, str | enum.Enum) or (_is_int_list(value) and not value)


def _variants(sample: Sample, named: Collection[str]) -> Iterator[tuple[Parameter, bool, Sample]]:
    """Calls with one argument changed, and whether to None. The rule answers for the `named`."""
    for parameter, value in sample.values():
        if parameter.name not in named:
            for other in _other_values(value):
                yield parameter, False, sample.with_value(parameter, other)
        may_be_last = parameter.name in sample.names and len(set(sample.names)) == 1
        if value is not None and not may_be_last:
            yield parameter, True, sample.with_value(parameter, None)


def _with_longer_dims(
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


def _with_padding(sample: Sample) -> Iterator[Sample]:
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


class _Verdict(enum.Enum):
    REFUSED = enum.auto()  # by the kernel, so the call needs no rule
    RIGHT = enum.auto()
    WRONG = enum.auto()
    MISFIT = enum.auto()  # a real call would raise


@dataclass
class Dependence:
    """For which changes to a call its rule is wrong. Dims count from the end."""

    values: set[str] = field(default_factory=set)  # other values of these arguments
    absence: set[str] = field(default_factory=set)  # None for these
    sizes: set[tuple[str, int]] = field(default_factory=set)  # other sizes of these dims
    # The sizes that may grow, together with the int arguments that are equal to them.
    free_sizes: set[int] = field(default_factory=set)
    draws: bool = False  # some change makes the kernel draw random numbers


def _verdict(harness: Harness, sample: Sample, fresh_only: bool = False) -> tuple[_Verdict, bool]:
    """And whether the call draws random numbers."""

    def run() -> tuple[_Verdict, bool]:
        if (given := reference_for(harness.given, sample)) is None:
            return _Verdict.REFUSED, False
        changed = harness.with_references(with_fresh_values(given)[-1 if fresh_only else 0 :])
        try:
            changed.options()
        except ShardingError:
            return _Verdict.MISFIT, False
        is_right = splits_if_right(changed) is not None
        return _Verdict.RIGHT if is_right else _Verdict.WRONG, draws_numbers(given)

    return guessed(run, (_Verdict.REFUSED, False))


def dependence_of(harness: Harness, whole: Collection[tuple[str, int]]) -> Dependence:
    sample, rule, found = harness.sample, harness.options().rule, Dependence()

    def breaks(other: Sample) -> bool:
        verdict, draws = _verdict(harness, other)
        found.draws |= draws
        return verdict in (_Verdict.WRONG, _Verdict.MISFIT)

    # A flag may change just the backward pass, which some children cannot run.
    blind = harness.target.op is None and not has_autograd()
    named = {it.parameter.name for it in rule.integers if it.element is None}
    for parameter, absent, other in _variants(sample, named):
        names = found.absence if absent else found.values
        is_flag = isinstance(Signature.value(parameter, other.args, other.kwargs), bool)
        if parameter.name not in names and (breaks(other) or (blind and is_flag)):
            names.add(parameter.name)
    for dims, other in _with_longer_dims(sample, whole):
        if found.sizes.isdisjoint(dims) and breaks(other):
            found.sizes.update(dims)
    # A kernel that trusts its arguments takes sizes that do not fit each other. Only a number in
    # the rule can be to blame for that, as it may be one of the sample's sizes.
    has_numbers = any(type(it) is int for dim in Draft.of(rule.rule).dims for it in dim.parts)
    for size, other in lengthened(sample):
        verdict, _ = _verdict(harness, other, fresh_only=True)
        if verdict is _Verdict.RIGHT:
            found.free_sizes.add(size)
        elif verdict is _Verdict.WRONG or (verdict is _Verdict.MISFIT and has_numbers):
            found.sizes.update(dims_of_size(sample, size))
    return found


def dims_of_size(sample: Sample, size: int) -> list[tuple[str, int]]:
    pairs = zip(sample.names, sample.tensors, strict=True)
    return [(name, dim) for name, t in pairs for dim in range(-t.ndim, 0) if t.shape[dim] == size]


def ignores_padding(harness: Harness) -> bool:
    """Whether the rule is wrong once some targets are set to a usual padding."""
    if not harness.may_hold_padding(harness.options().rule.combines):
        return False
    return any(_verdict(harness, it)[0] is _Verdict.WRONG for it in _with_padding(harness.sample))
