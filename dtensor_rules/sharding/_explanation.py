"""A plan in words: what moves, by which collective, how many bytes, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dtensor_rules import _C
from dtensor_rules._compat.symbols import example
from dtensor_rules.sharding._moves import FREE
from dtensor_rules.sharding._operands import NOT_IN_LIST, Operand
from dtensor_rules.sharding._rule import Rule, parsed


@dataclass(frozen=True)
class Step:
    """One step of a redistribution. ``bytes`` is what the busiest rank sends."""

    tensor: str
    kind: str
    mesh_dim: str
    bytes: int
    why: str


def describe(layout: _C.Layout, mesh_shape: Sequence[int]) -> str:
    """The placements, spelled as the command line takes them."""
    words = [
        "R" if pending == _C.Pending.none else f"P({pending.name})"
        for pending in map(layout.pending, range(len(mesh_shape)))
    ]
    for cut in _C.in_mesh_order(layout.cuts, mesh_shape) or layout.cuts:
        words[cut.mesh_dim] = f"S{cut.dim}" + (f"/{cut.pieces}" if cut.pieces > 1 else "")
    return ",".join(words)


def _size_text(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= 10 * scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _choice_text(choice: str) -> str:
    if choice.startswith("linear "):
        return f"keeps {choice.removeprefix('linear ')} Partial"
    return f"splits {choice}" if choice else "replicates"


class Explanation:
    """The plan of a call. ``str()`` of it is a table.

    ``steps`` lists all that moves, ``collectives`` those steps that communicate, and ``bytes``
    their total. What a rule's own ``collective`` function sends shows only when it runs.
    """

    def __init__(
        self,
        name: str,
        rule: Rule,
        plan: _C.Plan,
        operands: Sequence[Operand],
        mesh_shape: Sequence[int],
        mesh_names: Sequence[str],
    ) -> None:
        self.name = name
        self.rule = rule
        self.runs_collective = plan.runs_collective
        self._plan = plan
        self._operands = operands
        self._mesh_shape = mesh_shape
        self._mesh_names = mesh_names
        self._origin = [0] * len(mesh_shape)
        moves = plan.moves(self._origin)
        self._steps = [self._steps_of(i, moves.get(i, [])) for i in range(len(operands))]
        self.steps = [step for steps in self._steps for step in steps]
        free = [kind.name for kind in FREE]
        self.collectives = [step for step in self.steps if step.kind not in free]
        self.bytes = sum(step.bytes for step in self.collectives)

    def _steps_of(self, i: int, moves: Sequence[_C.Move]) -> list[Step]:
        operand = self._operands[i]
        reasons = [self._plan.reason(i, move.mesh_dim) for move in moves]
        if moves and operand.mutated:
            place, size = self._plan.operand(i).layout, operand.dtype.itemsize
            back = _C.find_moves(
                operand.shape, size, place, operand.layout, self._mesh_shape, self._origin
            )
            moves = [*moves, *back]
            reasons += ["it is mutated, so it is written back"] * len(back)
        names = self._mesh_names
        return [
            Step(operand.label, move.kind.name, names[move.mesh_dim], math.ceil(move.bytes), why)
            for move, why in zip(moves, reasons, strict=True)
        ]

    @property
    def choices(self) -> dict[str, str]:
        """What each mesh dim does, in words."""
        problems = map(self._plan.choices, range(self._plan.problem_count))
        return {
            name: "; ".join(dict.fromkeys(map(_choice_text, made)))
            for name, made in zip(self._mesh_names, zip(*problems, strict=True), strict=True)
        }

    def summary(self) -> str:
        """The collectives, on one line."""
        steps = (
            f"{step.kind} of {step.tensor} on mesh dim {step.mesh_dim}, "
            f"{_size_text(step.bytes)} ({step.why})"
            for step in self.collectives
        )
        return f"{self.name}: {'; '.join(steps) or 'no redistribution'}"

    def _rows(self) -> list[list[str]]:
        rows = [["tensor", "shape", "from", "to", "step", "mesh dim", "sent", "why"]]
        for i, (operand, steps) in enumerate(zip(self._operands, self._steps, strict=True)):
            head = [
                operand.label,
                "x".join(str(example(size)) for size in operand.shape) or "()",
                describe(operand.layout, self._mesh_shape),
                describe(self._plan.operand(i).layout, self._mesh_shape),
            ]
            tails = [[s.kind, s.mesh_dim, _size_text(s.bytes), s.why] for s in steps]
            for tail in tails or [["stays", "", "", ""]]:
                rows.append(head + tail)
                head = [""] * len(head)
        rule = parsed(self.rule)
        elements = range(self._plan.problem_count) if rule.zip else [NOT_IN_LIST]
        for index in range(len(rule.results)):
            places = (self._plan.result(index, e, None, self._origin) for e in elements)
            texts = dict.fromkeys(describe(place.layout, self._mesh_shape) for place in places)
            rows.append([f"result {index}", "", "", " | ".join(texts), "", "", "", ""])
        return rows

    def __str__(self) -> str:
        mesh = zip(self.choices.items(), self._mesh_shape, strict=True)
        count = len(self.collectives)
        total = f"{count} collective{'' if count == 1 else 's'}, {_size_text(self.bytes)} per rank"
        lines = [
            f"{self.name}: {self.rule}",
            *(f"mesh dim {name} ({size} ranks) {choice}" for (name, choice), size in mesh),
            "",
            *_table(self._rows()),
            "",
            f"Redistribution: {total if count else 'no collective'}.",
        ]
        if self.runs_collective:
            lines.append("The rule's collective function runs in place of the op.")
        return "\n".join(lines)

    __repr__ = __str__
