"""A rule in pieces that can be edited."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from dtensor_rules.sharding import Rule

Dims = tuple[str, ...]
_PATTERN = re.compile(r"(\w*)\[(.*?)\]")
_DIM = re.compile(r"\(.*?\)|\S+")


def factors_in(dims: Dims) -> set[str]:
    return {name for dim in dims for name in re.findall(r"(?<![@\w])[A-Za-z]\w*", dim)}


@dataclass(frozen=True)
class Draft:
    operands: Mapping[str, Dims]
    results: tuple[tuple[str, Dims], ...]  # how ranks combine each, and its dims
    clauses: tuple[str, ...] = ()

    @staticmethod
    def of(rule: Rule) -> "Draft":
        head, *clauses = str(rule).split("; ")
        operands, results = (
            [(word, tuple(_DIM.findall(dims))) for word, dims in _PATTERN.findall(side)]
            for side in head.split("->")
        )
        return Draft(dict(operands), tuple(results), tuple(clauses))

    @property
    def patterns(self) -> list[Dims]:
        return [*self.operands.values(), *(dims for _, dims in self.results)]

    def with_clause(self, clause: str) -> "Draft":
        return replace(self, clauses=(*self.clauses, clause))

    def with_dims(self, change: Callable[[Dims], Dims]) -> "Draft":
        operands = {name: change(dims) for name, dims in self.operands.items()}
        return Draft(operands, tuple((w, change(dims)) for w, dims in self.results), self.clauses)

    def with_combine(self, index: int, word: str) -> "Draft":
        results = list(self.results)
        results[index] = word, results[index][1]
        return replace(self, results=tuple(results))

    def __str__(self) -> str:
        sides = (
            ", ".join(f"{word}[{' '.join(dims)}]" for word, dims in side)
            for side in (self.operands.items(), self.results)
        )
        return "; ".join([" -> ".join(sides), *self.clauses])
