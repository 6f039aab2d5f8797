"""Proposes the clauses that let a factor be split though its positions depend on each other."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from dtensor_rules.checking.infer._draft import Draft, factors_in
from dtensor_rules.checking.infer._reach import Reach, reaches
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._positions import INDEX_DTYPES, are_bounds
from dtensor_rules.checking.simulator._trials import LINEAR

_OTHERS = ("size", "-1")
_MAX_BOUNDS = 3
_HALO = re.compile(r"halo (\w+)\((\w+), (\w+)\)(?: of (.*))?")
_POSITIONS = re.compile(r"(\w+) = (bounds|index)\((\w+)")


def halos_along(draft: Draft, factor: str) -> list[re.Match[str]]:
    """The groups are the factor, the two widths, and the operands."""
    return [it for it in map(_HALO.fullmatch, draft.clauses) if it and it[1] == factor]


def carry_along(draft: Draft, factor: str) -> str | None:
    return next(
        (it for it in draft.clauses if re.match(rf"carry .* along {re.escape(factor)}\b", it)), None
    )


def states_in(carry: str) -> list[str]:
    return carry.removeprefix("carry ").partition(" along ")[0].split(", ")


class Proposals:
    """Rules like `draft`, the likeliest first. None has been tried.

    A halo that is wider than half the sample's `size` may be as wide as any sequence.
    """

    def __init__(self, harness: Harness, draft: Draft, factor: str, size: int) -> None:
        self._harness, self._draft, self._factor, self._size = harness, draft, factor, size
        sample, signature = harness.sample, harness.target.signature
        spelled = {p.name: name for name in draft.operands if (p := signature.find(name))}
        pairs = zip(sample.names, sample.tensors, strict=True)
        self._tensors = {spelled.get(name, name): tensor for name, tensor in pairs}
        self._claimed = {it[1]: it for it in map(_POSITIONS.match, draft.clauses) if it}
        self.bounds = self._holding("bounds", self._may_be_bounds)[:_MAX_BOUNDS]

    def _holding(self, clause: str, fits: Callable[[torch.Tensor], bool]) -> list[str]:
        return [
            name
            for name, tensor in self._tensors.items()
            if (
                self._claimed[name].group(2, 3) == (clause, self._factor)
                if name in self._claimed
                else fits(tensor) and not self._has_factor(name)
            )
        ]

    def _has_factor(self, name: str) -> bool:
        return self._factor in factors_in(self._draft.operands.get(name, ()))

    def _may_be_bounds(self, tensor: torch.Tensor) -> bool:
        return are_bounds(self._harness.sample, tensor) and int(tensor[-1]) == self._size

    def _may_be_indices(self, tensor: torch.Tensor) -> bool:
        if tensor.dtype not in INDEX_DTYPES or not tensor.numel():
            return False
        return int(tensor.min()) >= -1 and int(tensor.max()) <= self._size

    def _with_positions(self, draft: Draft, clauses: Mapping[str, str]) -> Draft:
        old = (self._claimed[name].string for name in clauses if name in self._claimed)
        return draft.without(*old).with_clause(*(f"{name} = {it}" for name, it in clauses.items()))

    def _with_bounds(self, draft: Draft, extended: Sequence[str]) -> Iterator[Draft]:
        """Each tensor of bounds goes with the rank's own part, or with an extended one."""
        wide = [k for it in halos_along(draft, self._factor) if it[4] for k in it[4].split(", ")]

        def parts(name: str) -> Iterator[str]:
            said = self._claimed[name].string.partition(" = ")[2] if name in self._claimed else ""
            is_own = said and said.rpartition(" of ")[2].removesuffix(")") not in wide
            yield said if is_own else f"bounds({self._factor})"
            yield from (f"bounds({self._factor} of {k})" for k in extended[:1])

        for picked in itertools.product(*map(parts, self.bounds)):
            yield self._with_positions(draft, dict(zip(self.bounds, picked, strict=True)))

    def indices(self) -> Iterator[tuple[str, str, Draft]]:
        """With the argument, and the id that it gets for those of other ranks."""
        for name, other in itertools.product(self._holding("index", self._may_be_indices), _OTHERS):
            clause = f"index({self._factor}) else {other}"
            yield name, other, self._with_positions(self._draft, {name: clause})

    def _in_turn(self, draft: Draft, states: Sequence[str]) -> Draft:
        groups = (it for it in draft.clauses if it.startswith(LINEAR))
        return draft.without(*(it for it in groups if {*states} & {*it[len(LINEAR) :].split("+")}))

    def _states(self) -> dict[int, str]:
        """By result, the operand that it may be the last value of."""
        found: dict[int, str] = {}
        for index, (_, dims) in enumerate(self._draft.results):
            value = self._harness.given.outcome.get(f"result {index}")
            for name, own in reversed([*self._draft.operands.items()]):
                given = self._tensors.get(name, value)
                fits = torch.is_tensor(value) and given is not None and given.shape == value.shape
                if (
                    fits
                    and own == dims
                    and not self._has_factor(name)
                    and name not in found.values()
                ):
                    found[index] = name
        return found

    def carries(self) -> Iterator[Draft]:
        draft, factor = next(self._with_bounds(self._draft, ())), self._factor
        if clause := carry_along(draft, factor):
            states = states_in(clause)
            drafts = [draft, draft.without(clause).with_clause(re.sub(r" per \w+", "", clause))]
        elif found := self._states():
            for index in found:
                draft = draft.with_combine(index, "last")
            states = [*found.values()]
            clause = f"carry {', '.join(states)} along {factor}"
            drafts = [draft.with_clause(f"{clause} per {name}") for name in self.bounds[:1]]
            drafts.append(draft.with_clause(clause))
        else:
            return
        yield from drafts
        yield from (self._in_turn(it, states) for it in drafts)

    @functools.cached_property
    def reaches(self) -> dict[str, Reach]:
        return reaches(self._harness, self._draft, self._factor, self._size)

    def _halo(self, names: Sequence[str], widest: int) -> str:
        sides = zip(*((self.reaches[n].before, self.reaches[n].after) for n in names), strict=True)
        before, after = (width if width <= widest else "all" for width in map(max, sides))
        return f"halo {self._factor}({before}, {after})"

    def halos(self) -> Iterator[Draft]:
        """One without `of` that reaches the end would only make every rank do all the work.

        An operand that is read from end to end has no window: its dim is `_`.
        """
        old = halos_along(self._draft, self._factor)
        reading = [name for name, reach in self.reaches.items() if reach != Reach()]
        if not reading or any(reach.wraps for reach in self.reaches.values()):
            return
        draft = self._draft.without(*(it.string for it in old))
        halo = self._halo(reading, self._size - 2 if old else self._size // 2)
        if not old and halo.endswith("(all, all)"):
            return
        named = [name for it in old if it[4] for name in it[4].split(", ")]
        if not named and (old or "all" not in halo):
            yield from self._with_bounds(draft.with_clause(halo), ())
        if named or len(reading) < len(self.reaches):
            extended = [name for name in draft.operands if name in (*named, *reading)]
            yield from self._with_bounds(
                draft.with_clause(f"{halo} of {', '.join(extended)}"), extended
            )

    def segments(self) -> Iterator[Draft]:
        extended = [it[4].split(", ")[0] for it in halos_along(self._draft, self._factor) if it[4]]
        if self.bounds:
            yield from self._with_bounds(self._draft, extended)

    def finished(self, draft: Draft) -> Draft:
        """With a word for each result that lacks the factor."""
        results = [
            (word or ("" if self._factor in factors_in(dims) else "sum"), dims)
            for word, dims in draft.results
        ]
        return replace(draft, results=tuple(results))
