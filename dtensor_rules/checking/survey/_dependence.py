"""Tries a rule on calls that the run has not made, to find which arguments it depends on."""

import enum
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._experiments import guessed, has_autograd
from dtensor_rules.checking.infer._draft import Dim, Draft
from dtensor_rules.checking.oracle._randomness import draws_numbers
from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.survey._quick import (
    is_right_along,
    reference_for,
    splits_if_right,
    with_fresh_values,
)
from dtensor_rules.checking.survey._resizing import lengthened
from dtensor_rules.sharding.internals import Parameter, Rule

_MAX_ELEMENTS_VARIED = 8
_MANY_STEPS = 1024
_USUAL_PADDING = (-100, -1, 0)


def _other_values(value: Any) -> Iterator[Any]:
    """A number may be a mode, a threshold or a sentinel, and a power of 1 is linear."""
    others: Iterable[Any] = ()
    if isinstance(value, bool):
        others = [not value]
    elif type(value) is int:
        others = value + 1, value - 1, 0, 1, 2, -1, 2 * value, value + _MANY_STEPS
    elif type(value) is float:
        others = 0.5, 2 * value, 0.0, -value
    yield from (other for other in dict.fromkeys(others) if other != value)
    if isinstance(value, list | tuple) and type(value) in (list, tuple, torch.Size):
        for i, item in enumerate(value[:_MAX_ELEMENTS_VARIED]):
            for other in itertools.islice(_other_values(item), 2):
                yield type(value)([*value[:i], other, *value[i + 1 :]])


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


def other_integers(sample: Sample, rule: str) -> Iterator[Sample]:
    """Values of the integer tensors that the call lacks, and that a real run may well have."""
    draft = Draft.of(Rule(rule))
    in_blocks = {name for name, dims in draft.operands.items() if any(map(_has_number, dims))}

    def changed(change: Callable[[str, torch.Tensor], torch.Tensor | None]) -> Iterator[Sample]:
        pairs = list(zip(sample.names, sample.tensors, strict=True))
        made = [
            None if is_inexact(tensor) or not tensor.numel() else change(name, tensor)
            for name, tensor in pairs
        ]
        if any(it is not None for it in made):
            tensors = [
                old if new is None else new for new, old in zip(made, sample.tensors, strict=True)
            ]
            yield sample.with_tensors(tensors)

    def padded(padding: int, share: int, _: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.dtype not in (torch.int32, torch.int64) or tensor.numel() < 2:
            return None
        flat = tensor.flatten().clone()
        flat[: max(1, len(flat) // share)] = padding
        return flat.view(tensor.shape)

    def shifted(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        for dim, size in enumerate(tensor.shape if name in in_blocks else ()):
            tensor = tensor.index_select(dim, (torch.arange(size, device=tensor.device) - 1).relu())
        return tensor if name in in_blocks else None

    def stepped(_: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.numel() != 1:
            return None
        return ~tensor if tensor.dtype == torch.bool else tensor + 1

    # A loss may leave a target out of its mean that no argument names.
    if "mean[" in rule and any(map(is_inexact, sample.tensors)):
        for padding, share in itertools.product(_USUAL_PADDING, (3, 1 << 30)):
            yield from changed(functools.partial(padded, padding, share))
    # Documents of equal lengths look like blocks, and short ones like a window.
    yield from changed(shifted)
    if in_blocks or any(clause.startswith("halo") for clause in draft.clauses):
        yield from changed(lambda _, tensor: tensor.amax().expand_as(tensor).clone())
    yield from changed(stepped)  # a lone number may be a mode or an offset


def _has_number(dim: Dim) -> bool:
    return any(type(part) is int for part in dim.parts)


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

    # An argument may change just the backward pass, which some children cannot run.
    blind = (harness.target.op is None or rule.is_positional) and not has_autograd()
    named = {it.parameter.name for it in rule.integers if it.element is None}
    for parameter, absent, other in _variants(sample, named):
        names = found.absence if absent else found.values
        if parameter.name not in names and (breaks(other) or blind):
            names.add(parameter.name)
    for dims, other in _with_longer_dims(sample, whole):
        if found.sizes.isdisjoint(dims) and breaks(other):
            found.sizes.update(dims)
    # A kernel that trusts its arguments takes sizes that do not fit each other. Only a number in
    # the rule can be to blame for that, as it may be one of the sample's sizes.
    has_numbers = any(map(_has_number, Draft.of(rule.rule).dims))
    for size, longer in lengthened(sample):
        verdicts = (_verdict(harness, other, fresh_only=True)[0] for other in longer)
        verdict = next((it for it in verdicts if it is not _Verdict.REFUSED), _Verdict.REFUSED)
        if verdict is _Verdict.RIGHT:
            found.free_sizes.add(size)
        elif verdict is _Verdict.WRONG or (verdict is _Verdict.MISFIT and has_numbers):
            found.sizes.update(dims_of_size(sample, size))
    return found


def dims_of_size(sample: Sample, size: int) -> list[tuple[str, int]]:
    pairs = zip(sample.names, sample.tensors, strict=True)
    return [(name, dim) for name, t in pairs for dim in range(-t.ndim, 0) if t.shape[dim] == size]


def failing_on_other_integers(harness: Harness) -> tuple[int, set[str]] | None:
    """The first of `other_integers` that the rule is wrong for, and the choices to blame."""

    def failing(sample: Sample) -> set[str]:
        def run() -> set[str]:
            if (given := reference_for(harness.given, sample)) is None:
                return set()
            changed = harness.with_references([given])
            return {it for it in changed.options().choices if not is_right_along(changed, it)}

        return guessed(run, set())

    found = list(map(failing, other_integers(harness.sample, str(harness.target.rule))))
    first = next((i for i, choices in enumerate(found) if choices), None)
    return None if first is None else (first, set().union(*found))
