"""Tries one way of splitting a call, with no rule: how do the results of the parts fit together?"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.oracle._comparison import Found
from dtensor_rules.checking.oracle._reference import AFTERWARDS, Outcome, Reference, perform
from dtensor_rules.checking.oracle._sample import Sample, copy_with_room, is_inexact, wide
from dtensor_rules.checking.oracle._state import STATE
from dtensor_rules.checking.simulator import _placing
from dtensor_rules.sharding.internals import Parameter, Signature

_MAX_RESULT_PIECES = 8


@dataclass(frozen=True, order=True)
class Along:
    """The dim is `pieces` times the factor times a block."""

    dim: int
    pieces: int = 1


# How the parts of a result fit together: along a dim, or by a word such as sum.
Combination = Along | str


@dataclass(frozen=True)
class Candidate:
    dims: tuple[tuple[str, Along], ...]  # by the name of the argument
    sizes: tuple[Parameter, ...] = ()
    offset: Parameter | None = None
    once: tuple[str, ...] = ()

    def finest(self, sample: Sample) -> int:
        """The factor's size divides this."""
        dims = dict(self.dims)
        return math.gcd(
            *(
                tensor.shape[along.dim] // along.pieces
                for name, tensor in zip(sample.names, sample.tensors, strict=True)
                if (along := dims.get(name))
            )
        )


def result_index(label: str) -> int | None:
    number = label.removeprefix("result ").partition("[")[0]
    return int(number) if number.isdigit() else None


def _part(whole: torch.Tensor, along: Along, size: int, start: int, end: int) -> torch.Tensor:
    grid: torch.Tensor = whole.unflatten(
        along.dim, (along.pieces, size, whole.shape[along.dim] // along.pieces // size)
    )
    return grid.narrow(along.dim + 1, start, end - start).flatten(along.dim, along.dim + 2)


def _run_part(reference: Reference, split: Candidate, size: int, start: int, end: int) -> Outcome:
    sample, dims = reference.sample, dict(split.dims)
    tensors = []
    for name, whole in zip(sample.names, sample.tensors, strict=True):
        part = _part(whole, dims[name], size, start, end) if name in dims else whole
        part = torch.zeros_like(part) if start and name in split.once else part
        tensors.append(copy_with_room(part, whole))
    for parameter in split.sizes:
        sample = sample.with_value(parameter, end - start)
    if split.offset is not None:
        base = Signature.value(split.offset, sample.args, sample.kwargs)
        sample = sample.with_value(split.offset, base + start)
    return perform(reference.call, sample, tensors, hold=lambda value: value, state=reference.state)


def _candidates(
    expected: Any, parts: Sequence[Any], size: int, shares: Sequence[int]
) -> list[Combination]:
    """The ways that the shapes allow, the most useful first."""
    if not torch.is_tensor(expected):
        return ["same"]
    if not all(torch.is_tensor(p) and p.ndim == expected.ndim for p in parts):
        return []
    if all(part.shape == expected.shape for part in parts):
        if expected.is_complex():
            return ["same", "sum", "mean"]
        return ["same", "max", "min", "sum", *["mean"] * is_inexact(expected)]
    for dim, length in enumerate(expected.shape):
        rest = list(expected.shape)
        block = length // size
        if block * size == length and all(
            list(part.shape) == [*rest[:dim], block * share, *rest[dim + 1 :]]
            for part, share in zip(parts, shares, strict=True)
        ):
            return [Along(dim, p) for p in range(1, _MAX_RESULT_PIECES + 1) if block % p == 0]
    return []


def _combine(way: Combination, parts: Sequence[Any], shares: Sequence[int]) -> Iterator[Found]:
    if way == "same":
        yield from map(Found, parts)
    elif isinstance(way, Along):
        grids = [p.unflatten(way.dim, (way.pieces, p.shape[way.dim] // way.pieces)) for p in parts]
        yield Found(torch.cat(grids, way.dim + 1).flatten(way.dim, way.dim + 1))
    else:
        terms = list(map(wide, parts))
        if way == "mean":
            terms = [t * (share / sum(shares)) for t, share in zip(terms, shares, strict=True)]
        summed = way in ("sum", "mean")
        total = _placing.reduce(terms, "sum" if summed else way).to(parts[0].dtype)
        yield Found(total, _placing.reduce([t.abs() for t in terms], "sum") if summed else None)


def try_split(
    reference: Reference, split: Candidate, size: int, inner_bounds: Sequence[int]
) -> dict[str, list[Combination]] | None:
    """For each result and argument, the ways that give what one process gives.

    None if the op rejects the parts or crashes on them, or if the results' shapes fit in no way.
    """

    def run() -> dict[str, list[Combination]] | None:
        ways = _ways(reference, split, size, inner_bounds)
        reference.require_intact()
        return ways

    return guessed(run, None)


def _ways(
    reference: Reference, split: Candidate, size: int, inner_bounds: Sequence[int]
) -> dict[str, list[Combination]] | None:
    bounds = list(itertools.pairwise(sorted({0, *inner_bounds, size})))
    shares = [end - start for start, end in bounds]
    try:
        outcomes = [_run_part(reference, split, size, *pair) for pair in bounds]
    except Exception:
        return None
    if any(outcome.keys() != reference.outcome.keys() for outcome in outcomes):
        return None
    sample, dims = reference.sample, dict(split.dims)
    parts = {label: [outcome[label] for outcome in outcomes] for label in reference.outcome}
    ways = {
        label: _candidates(expected, parts[label], size, shares)
        for label, expected in reference.outcome.items()
    }
    for i, name in enumerate(sample.names):
        label = sample.labels[i] + AFTERWARDS
        if i not in reference.mutated:
            del ways[label]
        else:  # it goes back to where it came from
            ways[label] = [way for way in ways[label] if way == dims.get(name)]
    for label in (label for label in ways if label.startswith(STATE)):
        ways[label] = [way for way in ways[label] if way == "same"]
    if not all(ways.values()):
        return None

    def fits(label: str, way: Combination) -> bool:
        return not any(reference.difference(label, f) for f in _combine(way, parts[label], shares))

    return {label: [way for way in found if fits(label, way)] for label, found in ways.items()}
