"""A plan in words: what moves, by which collective, how many bytes, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from dtensor_rules import _C
from dtensor_rules._compat.symbols import example
from dtensor_rules.sharding._operands import Operand
from dtensor_rules.sharding._rule import Rule, parsed


@dataclass(frozen=True)
class Step:
    """One step of a redistribution. ``bytes`` is what the busiest rank sends."""

    tensor: str
    kind: str
    mesh_dim: str
    bytes: int
    why: str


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
    """The plan of a call, as ``explain`` returns it. ``str()`` of it is a table.

    What a rule's own ``collective`` function sends is not in it: that shows only when it runs.

    Attributes:
        steps: All that moves. Each step has a ``tensor``, a ``kind`` such as ``"all_gather"``, a
            ``mesh_dim``, the ``bytes`` that the busiest rank sends, and a ``why``.
        collectives: The steps that communicate.
        bytes: The sum of their bytes.
    """

    def __init__(
        self,
        name: str,
        rule: Rule,
        plan: _C.Plan,
        program: _C.Program,
        operands: Sequence[Operand],
        mesh_shape: Sequence[int],
        mesh_names: Sequence[str],
        other_meshes: Sequence[tuple[Sequence[int], Sequence[str]]] = (),
        before: Sequence[Step] = (),  # collectives that find out what the plan depends on
    ) -> None:
        self.name = name
        self.rule = rule
        self.runs_collective = program.runs_collective
        self._plan = plan
        self._program = program
        self._operands = operands
        self._shapes, self._names = zip((mesh_shape, mesh_names), *other_meshes, strict=True)
        moves = program.report_moves()
        self.steps = [
            Step(it.tensor, it.kind, self._names[it.mesh][it.mesh_dim], math.ceil(it.bytes), it.why)
            for it in moves
        ]
        self.collectives = [
            s for s, move in zip(self.steps, moves, strict=True) if move.communicates
        ]
        self.steps[:0] = self.collectives[:0] = before
        self.bytes = sum(step.bytes for step in self.collectives)

    @property
    def choices(self) -> dict[str, str]:
        """What each mesh dim does, in words."""
        texts: dict[str, dict[str, None]] = {}
        for problem in range(self._plan.problem_count):
            names = self._names[self._plan.mesh_index(problem)]
            for name, choice in zip(names, self._plan.choices(problem), strict=True):
                texts.setdefault(name, {})[_choice_text(choice)] = None
        return {name: "; ".join(made) for name, made in texts.items()}

    def summary(self) -> str:
        """The collectives, on one line."""
        steps = (
            f"{step.kind} of {step.tensor} on mesh dim {step.mesh_dim}, "
            f"{_size_text(step.bytes)} ({step.why})"
            for step in self.collectives
        )
        return f"{self.name}: {'; '.join(steps) or 'no redistribution'}"

    def _rows(self) -> list[list[str]]:
        plan = self._plan
        tails: dict[str, list[list[str]]] = {}
        for step in self.steps:
            tail = [step.kind, step.mesh_dim, _size_text(step.bytes), step.why]
            tails.setdefault(step.tensor, []).append(tail)
        rows = [["tensor", "shape", "from", "to", "step", "mesh dim", "sent", "why"]]

        def add(head: list[str], otherwise: str) -> None:
            for tail in tails.pop(head[0], [[otherwise, "", "", ""]]):
                rows.append(head + tail)
                head = [""] * len(head)

        for i, operand in enumerate(self._operands):
            shape = "x".join(str(example(size)) for size in operand.shape) or "()"
            mesh = self._shapes[operand.mesh]
            ends = operand.layout.describe(mesh), plan.operand(i).describe(mesh)
            add([operand.label, shape, *ends], "stays" if operand.first in (None, i) else "shared")
        for index in range(len(parsed(self.rule).results)):
            lefts, finals = [], []
            for element in self._program.result_elements():
                mesh = self._shapes[plan.mesh_index(element)]
                place = plan.result(index, element, None, [0] * len(mesh))
                lefts.append(place.layout.describe(mesh))
                finals.append(place.destination.describe(mesh))
            left, end = (" | ".join(dict.fromkeys(texts)) for texts in (lefts, finals))
            add([f"result {index}", "", "" if left == end else left, end], "")
        for label in list(tails):
            add([label, "", "", ""], "")
        return rows

    def __str__(self) -> str:
        sizes = dict(zip(chain(*self._names), chain(*self._shapes), strict=True))
        count = len(self.collectives)
        total = f"{count} collective{'' if count == 1 else 's'}, {_size_text(self.bytes)} per rank"
        lines = [
            f"{self.name}: {self.rule}",
            *(f"mesh dim {name} ({sizes[name]} ranks) {it}" for name, it in self.choices.items()),
            "",
            *_table(self._rows()),
            "",
            f"Redistribution: {total if count else 'no collective'}.",
            *self._program.report_steps(),
        ]
        return "\n".join(lines)

    __repr__ = __str__
