"""A rule in pieces that can be edited."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from dtensor_rules import _C
from dtensor_rules.sharding.internals import Rule, parsed


@dataclass(frozen=True)
class Dim:
    """A part is a factor, `_` or a number. The ellipsis has none."""

    parts: tuple[str | int, ...] = ()
    index_argument: str = ""

    @property
    def is_group(self) -> bool:
        return len(self.parts) > 1 or any(isinstance(part, int) for part in self.parts)

    @property
    def block_factor(self) -> str | None:
        """The `f` of `(f 32)` or `(2 f 32)`."""
        match self.parts:
            case (str(factor), int()) | (int(), str(factor), int()):
                return factor
        return None

    def __str__(self) -> str:
        text = " ".join(map(str, self.parts)) or "..."
        text += f"@{self.index_argument}" if self.index_argument else ""
        return f"({text})" if self.is_group else text


Dims = tuple[Dim, ...]
ELLIPSIS, WHOLE = Dim(), Dim(("_",))


def factors_in(dims: Iterable[Dim]) -> set[str]:
    return {part for dim in dims for part in dim.parts if isinstance(part, str)} - {"_"}


def dims_text(dims: Dims) -> str:
    return f"[{' '.join(map(str, dims))}]"


@dataclass(frozen=True)
class Draft:
    operands: Mapping[str, Dims]
    results: tuple[tuple[str, Dims], ...]  # how ranks combine each, and its dims
    clauses: tuple[str, ...] = ()

    @staticmethod
    def of(rule: Rule) -> "Draft":
        known = parsed(rule)
        operands, results = (
            [(word, tuple(Dim(*dim[:2]) for dim in dims)) for word, _, dims in side]
            for side in (known.operands, known.results)
        )
        clauses = [
            clause
            for word, text in known.clauses.items()
            for clause in (text.replace(", ", "; linear ") if word == "linear" else text).split(
                "; "
            )
        ]
        return Draft(dict(operands), tuple(results), tuple(clauses))

    @property
    def mentions(self) -> list[_C.Mention]:
        return parsed(Rule(str(self))).mentions

    @property
    def dims(self) -> list[Dim]:
        return [dim for dims in self.patterns for dim in dims]

    @property
    def patterns(self) -> list[Dims]:
        return [*self.operands.values(), *(dims for _, dims in self.results)]

    def with_clause(self, *clauses: str) -> "Draft":
        return replace(self, clauses=(*self.clauses, *clauses))

    def without(self, *clauses: str) -> "Draft":
        return replace(self, clauses=tuple(it for it in self.clauses if it not in clauses))

    def with_dims(self, change: Callable[[Dims], Dims]) -> "Draft":
        operands = {name: change(dims) for name, dims in self.operands.items()}
        return Draft(operands, tuple((w, change(dims)) for w, dims in self.results), self.clauses)

    def with_dim(self, old: Dim, new: Dim) -> "Draft":
        return self.with_dims(lambda dims: tuple(new if dim == old else dim for dim in dims))

    def with_combine(self, index: int, word: str) -> "Draft":
        results = list(self.results)
        results[index] = word, results[index][1]
        return replace(self, results=tuple(results))

    def __str__(self) -> str:
        sides = (
            ", ".join(word + dims_text(dims) for word, dims in side)
            for side in (self.operands.items(), self.results)
        )
        return "; ".join([" -> ".join(sides), *self.clauses])
