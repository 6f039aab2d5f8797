"""Finds the factors of a call by trying splits, the likeliest first."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.infer._splits import (
    Along,
    Candidate,
    Combination,
    result_index,
    try_split,
)
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.checking.oracle._variants import most_telling
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.sharding.internals import Parameter

# For each dim. A count, so that the rule found does not depend on the machine's speed.
SPLITS_TRIED = 250
_PIECES = {1: 0, 2: 2, 3: 2, 4: 3}  # how unlikely each is

# An alternative, with how unlikely it is.
Weighted = tuple[float, Any]


@dataclass(frozen=True)
class FoundFactor:
    split: Candidate
    size: int
    ways: dict[int, Combination]  # by result, for those that are not None
    broadcasts: tuple[tuple[str, int], ...] = ()  # arguments' dims of size 1 that stand for it


def lengths_of(sample: Sample) -> dict[str, list[int | None]]:
    """By argument, the sizes of its dims. None where the tensors of a list differ."""
    shapes: dict[str, list[torch.Size]] = {}
    for name, tensor in zip(sample.names, sample.tensors, strict=True):
        shapes.setdefault(name, []).append(tensor.shape)
    return {
        name: [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*group, strict=True)]
        for name, group in shapes.items()
        if len(set(map(len, group))) == 1
    }


def offset_arguments(sample: Sample) -> list[Parameter]:
    """Any int may be one. Those that equal a length come last, as they are more likely that."""
    lengths = {size for t in sample.tensors for size in (*t.shape, t.numel())}
    return [p for p, _ in sorted(sample.integers(), key=lambda pair: pair[1] in lengths)]


def _likeliest_first(axes: Sequence[Sequence[Weighted]]) -> Iterator[Weighted]:
    """One alternative from each axis, in order of their total weight."""
    ranked = [sorted(axis, key=lambda alternative: alternative[0]) for axis in axes]
    heap = [(sum(axis[0][0] for axis in ranked), (0,) * len(ranked), 0)]
    while heap:
        weight, picks, first = heapq.heappop(heap)
        yield weight, [axis[pick][1] for axis, pick in zip(ranked, picks, strict=True)]
        for i in range(first, len(ranked)):
            if picks[i] + 1 < len(ranked[i]):
                step = ranked[i][picks[i] + 1][0] - ranked[i][picks[i]][0]
                heapq.heappush(
                    heap, (weight + step, (*picks[:i], picks[i] + 1, *picks[i + 1 :]), i)
                )


def _divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)} - {1})


def _is_prime(number: int) -> bool:
    return _divisors(number) == [number]


class Search:
    def __init__(self, harness: Harness, budget: int = SPLITS_TRIED) -> None:
        self._harness, self._budget = harness, budget
        self._sample = harness.sample
        self._quick = most_telling(harness.references)
        self._lengths = lengths_of(self._sample)
        self._taken: set[tuple[str | int, int]] = set()  # dims of arguments and results
        self._used: set[str] = set()  # int arguments
        self._tried: set[object] = set()
        self._words: dict[int, str] = {}  # a result has one for all the factors that it lacks

    def factors(self) -> list[FoundFactor]:
        found = []
        for name, lengths in self._lengths.items():
            for dim, length in enumerate(lengths):
                if (length or 0) > 1 and (name, dim) not in self._taken:
                    splits = itertools.islice(self._splits(name, dim, length or 0), self._budget)
                    if factor := next(filter(None, map(self._examine, splits)), None):
                        found.append(self._take(factor))
        return [self._with_broadcasts(factor) for factor in found]

    def _take(self, factor: FoundFactor) -> FoundFactor:
        split = factor.split
        self._taken.update((name, along.dim) for name, along in split.dims)
        self._used.update(p.name for p in (*split.sizes, split.offset) if p is not None)
        for index, way in factor.ways.items():
            if isinstance(way, Along):
                self._taken.add((index, way.dim))
            else:
                self._words[index] = way
        return factor

    def _partners(self, name: str, length: int, pieces: int, from_right: int) -> list[Weighted]:
        """The dims of an argument that may be split together with one of `length`."""
        found: list[Weighted] = []
        lengths, unit = self._lengths[name], length // pieces
        for (dim, other), count in itertools.product(enumerate(lengths), _PIECES):
            if not other or other % count or (name, dim) in self._taken:
                continue
            common = math.gcd(other // count, unit)
            if other // count == unit:
                weight = 0.0 if count == pieces else 0.5 if count == 1 else 1.5
            else:
                weight = (2 if common in (unit, other // count) else 4) + _PIECES[count]
            if common > 1:
                found.append((weight + 0.1 * (len(lengths) - dim != from_right), Along(dim, count)))
        return [*found, (1 if any(weight < 1 for weight, _ in found) else 0, None)]

    def _group_partners(self, name: str, count: int) -> list[Weighted]:
        found: list[Weighted] = [
            (0.1 * dim, Along(dim))
            for dim, length in enumerate(self._lengths[name])
            if length and length % count == 0 and (name, dim) not in self._taken
        ]
        return [*found, (1 if found else 0, None)]

    def _sizes(self, length: int) -> list[tuple[Parameter, int]]:
        """The int arguments that may count the groups in a dim."""
        return [
            (parameter, value)
            for parameter, value in self._sample.integers()
            if value > 1 and length % value == 0 and parameter.name not in self._used
        ]

    def _splits(self, name: str, dim: int, length: int) -> Iterator[Candidate]:
        others = [other for other in self._lengths if other != name]
        from_right = len(self._lengths[name]) - dim

        def with_pieces(pieces: int) -> Iterator[Weighted]:
            unit = length // pieces
            integers = [
                # A kernel that is told the global length may write beyond a part, so this is first.
                [(0, parameter), (0.5, None)] if value == unit else [(0, None), (1, parameter)]
                for parameter, value in self._sizes(unit)
            ]
            partners = [self._partners(other, length, pieces, from_right) for other in others]
            for weight, picks in _likeliest_first([*partners, *integers]):
                dims = [(name, Along(dim, pieces)), *zip(others, picks, strict=False)]
                sizes = tuple(filter(None, picks[len(others) :]))
                yield weight + _PIECES[pieces], Candidate(tuple(d for d in dims if d[1]), sizes)

        def in_groups(parameter: Parameter, count: int) -> Iterator[Weighted]:
            partners = [self._group_partners(other, count) for other in others]
            for weight, picks in _likeliest_first(partners):
                dims = [(name, Along(dim)), *zip(others, picks, strict=True)]
                yield weight + 1.2, Candidate(tuple(d for d in dims if d[1]), (parameter,))

        streams = [with_pieces(p) for p in _PIECES if length % p == 0 and length > p]
        streams += [
            in_groups(parameter, value)
            for parameter, value in self._sizes(length)
            if others and value < length
        ]
        return (split for _, split in heapq.merge(*streams, key=lambda pair: pair[0]))

    def _possible_sizes(self, split: Candidate) -> list[int]:
        sizes = _divisors(split.finest(self._sample))
        for parameter, value in self._sample.integers():
            if parameter in split.sizes:
                sizes = [size for size in sizes if size == value]
        return sizes

    def _examine(self, split: Candidate) -> FoundFactor | None:
        key = frozenset(split.dims), tuple(parameter.name for parameter in split.sizes)
        sizes = [] if key in self._tried else self._possible_sizes(split)
        self._tried.add(key)
        shapes_fit = False
        # A split that works also works at a size that divides its own.
        for size in sizes if split.sizes else filter(_is_prime, sizes):
            ways = try_split(self._quick, split, size, [size // 2])
            shapes_fit = shapes_fit or ways is not None
            if ways is not None and all(ways.values()):
                finer = (self._confirm(split, n) for n in reversed(sizes) if n % size == 0)
                if factor := next(filter(None, finer), None):
                    return self._without_idle_sizes(factor)
        mended = (self._confirm(m, sizes[-1]) for m in self._mended(split)) if shapes_fit else ()
        return next(filter(None, mended), None)

    def _mended(self, split: Candidate) -> Iterator[Candidate]:
        sample, dims = self._sample, dict(split.dims)
        floats = any(map(is_inexact, sample.tensors))
        pairs = zip(sample.names, sample.tensors, strict=True)
        addends = [name for name, tensor in pairs if is_inexact(tensor) or not floats]
        lacking = [name for name in self._lengths if name in addends and name not in dims]
        for count in (1, 2):
            yield from (replace(split, once=n) for n in itertools.combinations(lacking, count))
        for parameter in offset_arguments(sample):
            if parameter.name not in self._used and parameter not in split.sizes:
                yield replace(split, offset=parameter)

    def _confirm(
        self, split: Candidate, size: int, references: Sequence[Reference] = ()
    ) -> FoundFactor | None:
        """Tries several boundaries on all the samples."""
        common: dict[int, list[Combination]] = {}
        boundaries = {(1, size - 1), (-(-size // 2),), (size // 3, size // 3 + 1)}
        for reference in references or (self._quick, *self._harness.references):
            for inner in sorted(boundaries):
                ways = try_split(reference, split, size, inner)
                if ways is None or not all(ways.values()):
                    return None
                for label, found in ways.items():
                    index = result_index(label)
                    if index is not None and reference.outcome[label] is not None:
                        common[index] = [way for way in common.get(index, found) if way in found]
        if not references:
            common = {i: [w for w in ways if self._is_free(i, w)] for i, ways in common.items()}
        if not all(common.values()) or (
            split.once and not any("sum" in w for w in common.values())
        ):
            return None
        return FoundFactor(split, size, {index: ways[0] for index, ways in common.items()})

    def _is_free(self, index: int, way: Combination) -> bool:
        if isinstance(way, Along):
            return (index, way.dim) not in self._taken
        return self._words.get(index, way) == way

    def _has_no_effect(self, parameter: Parameter, value: int) -> bool:
        def run() -> bool:
            quick = self._quick
            try:
                outcome = quick.of(quick.sample.with_value(parameter, value)).outcome
            except Exception:
                return False
            return quick.matches(outcome)

        return guessed(run, False)

    def _holds_on(self, sample: Sample, split: Candidate, factor: FoundFactor) -> bool:
        def run() -> bool:
            if (harness := self._harness.with_sample(sample)) is None:
                return False
            found = self._confirm(split, factor.size, harness.references)
            return found is not None and found.ways == factor.ways

        return guessed(run, False)

    def _without_idle_sizes(self, factor: FoundFactor) -> FoundFactor:
        """An argument may equal the factor's size by chance, and have no effect at all."""
        for parameter in factor.split.sizes:
            if self._has_no_effect(parameter, factor.size - 1):
                rest = tuple(other for other in factor.split.sizes if other != parameter)
                factor = self._confirm(replace(factor.split, sizes=rest), factor.size) or factor
        return factor

    def _with_broadcasts(self, factor: FoundFactor) -> FoundFactor:
        """A dim of size 1 stands for the factor if the same split works once it has full size."""
        split, sample = factor.split, self._sample
        places = {
            len(self._lengths[name]) - along.dim
            for name, along in split.dims
            if self._lengths[name][along.dim] == factor.size
        }
        for (name, lengths), place in itertools.product(self._lengths.items(), sorted(places)):
            dim = len(lengths) - place
            named = name in dict(split.dims) or name in dict(factor.broadcasts)
            if named or dim < 0 or lengths[dim] != 1 or (name, dim) in self._taken:
                continue
            tensors = [
                torch.cat([t] * factor.size, dim) if own == name else t
                for own, t in zip(sample.names, sample.tensors, strict=True)
            ]
            wider = replace(split, dims=(*split.dims, (name, Along(dim))))
            if self._holds_on(sample.with_tensors(tensors), wider, factor):
                self._taken.add((name, dim))
                factor = replace(factor, broadcasts=(*factor.broadcasts, (name, dim)))
        return factor
