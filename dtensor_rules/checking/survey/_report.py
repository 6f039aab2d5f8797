"""What a survey has found out about one kernel, as data and as text."""

import dataclasses
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

from dtensor_rules.doctor._finding import Finding

Status = Literal["split", "whole", "unchecked", "shipped", "known", "open", "wrong", "none"]
_HEADLINES: dict[Status, str] = {
    "split": "has a new rule",
    "whole": "has a new rule that keeps everything whole, as no split was found",
    "unchecked": "has a new rule that keeps everything whole, and could not be checked",
    "shipped": "has a rule in a module of dtensor_rules",
    "known": "has a rule already",
    "open": "needs no rule",
    "wrong": "has a rule that is wrong",
    "none": "cannot be given a rule",
}
_WRITTEN: tuple[Status, ...] = ("split", "whole", "unchecked", "shipped")
_TROUBLED: tuple[Status, ...] = ("unchecked", "wrong", "none")
LINE_WIDTH = 100
_CALLS_SHOWN = 4
_LABEL_WIDTH = 10
_TEXT_WIDTH = 88
# The doctor's findings that a line of the survey's file takes care of.
_MENDED = ("catch-all", "suspected-catch-all", "undeclared-mutation", "undeclared-random")


@dataclass(frozen=True)
class RuleChoice:
    """The rule of the first branch whose condition holds, or else the default."""

    default: str
    parameters: tuple[str, ...] = ()
    branches: tuple[tuple[str, str], ...] = ()

    @property
    def keeps_others_whole(self) -> bool:
        return bool(self.branches) and self.default.removesuffix("; random").endswith("; whole")

    def function(self, name: str) -> list[str]:
        """The lines of a rule function."""
        lines = [f"def {name}({', '.join(self.parameters)}):"]
        for condition, rule in self.branches:
            lines += [f"    if {condition}:", *_returning(rule, " " * 8)]
        return [*lines, *_returning(self.default, " " * 4)]

    def __str__(self) -> str:
        return "\n".join(self.function("rule")) if self.branches else self.default


def quoted(text: str) -> str:
    """As a Python literal, in double quotes where that needs no escapes."""
    literal = repr(text)
    return f'"{literal[1:-1]}"' if literal[0] == "'" and '"' not in text else literal


def literals(rule: str, width: int) -> list[str]:
    """A long rule as adjacent literals, cut behind an operand, a result or a clause."""
    lines = [""]
    for piece in re.split(r"(?<=\], )|(?<=; )|(?=-> )", rule):
        lines += [""] * (len(lines[-1] + piece) > width - 2 and bool(lines[-1]))
        lines[-1] += piece
    return list(map(quoted, lines))


def _returning(rule: str, indent: str) -> list[str]:
    if len(line := f"{indent}return {quoted(rule)}") <= LINE_WIDTH:
        return [line]
    parts = (f"{indent}    {it}" for it in literals(rule, LINE_WIDTH - len(indent) - 4))
    return [f"{indent}return (", *parts, f"{indent})"]


@dataclass
class SurveyedKernel:
    """One op or ``autograd.Function`` class that a survey has met.

    ``kind`` is ``"op"``, ``"backward op"``, ``"aten op"`` or ``"Function"``. ``calls`` maps the
    arguments of each distinct call to how often it was made. ``findings`` are the doctor's,
    ``rule`` prints as a rule or a rule function, and ``basis`` says what it rests on.

    | ``status`` | The kernel |
    | --- | --- |
    | ``"split"`` | Has a new rule that splits something |
    | ``"whole"`` | Has a new rule that keeps everything whole |
    | ``"unchecked"`` | The same, but it crashed or failed when it was called again |
    | ``"shipped"`` | Has a rule in ``module``, a part of ``dtensor_rules.contrib`` |
    | ``"known"`` | Had a rule already |
    | ``"open"`` | Needs none, as it passes DTensors on to other ops |
    | ``"wrong"`` | Had a rule, which fails on one of the calls |
    | ``"none"`` | Cannot be given one as it is |
    """

    name: str
    kind: str
    calls: dict[str, int]
    status: Status = "none"
    findings: list[Finding] = field(default_factory=list)
    rule: RuleChoice | None = None
    basis: list[str] = field(default_factory=list)
    mutates: list[str] = field(default_factory=list)
    repairs: bool = False
    on_shards: bool = False
    module: str = ""
    unless: str | None = None  # the source of a function, for `register`

    @property
    def is_new(self) -> bool:
        """Whether the survey's file gives it a rule."""
        return self.status in _WRITTEN

    @property
    def needs_attention(self) -> bool:
        """Whether the survey's file is not enough for it."""
        return self.status in _TROUBLED

    @property
    def headline(self) -> str:
        return f"{self.name} ({self.kind}) {_HEADLINES[self.status]}"

    def call_lines(self) -> list[str]:
        lines = [f"{count} x ({text})" for text, count in self.calls.items()]
        more = len(lines) - _CALLS_SHOWN
        return [*lines[:_CALLS_SHOWN], f"and {more} more"] if more > 1 else lines

    def _lines_of(self, finding: Finding) -> list[str]:
        """Only a fault that stays gets its fix in full."""
        mended = self.is_new and (
            finding.code in _MENDED or (self.on_shards and finding.code == "autograd-no-redispatch")
        )
        text = f"{finding.severity} [{finding.code}] {finding.message}"
        lines = wrapped(text + " The survey's file mends this." * mended, _TEXT_WIDTH)
        fix = finding.fix.splitlines() if finding.severity == "error" and not mended else []
        return [*lines, *(f"  {line}" for line in fix)]

    def as_dict(self) -> dict[str, Any]:
        calls = [{"arguments": text, "count": count} for text, count in self.calls.items()]
        rule = None if self.rule is None else str(self.rule)
        return dataclasses.asdict(self) | {"calls": calls, "rule": rule, "new": self.is_new}

    def __str__(self) -> str:
        rows = {
            "calls": self.call_lines(),
            "doctor": [line for finding in self.findings for line in self._lines_of(finding)],
            "rule": [] if self.rule is None else str(self.rule).splitlines(),
            "unless": [self.unless] if self.unless else [],
            "import": [self.module] * bool(self.module),
            "rests on" if self.rule else "because": [
                line for text in self.basis for line in wrapped(text, _TEXT_WIDTH)
            ],
        }
        lines = [self.headline]
        for label, texts in rows.items():
            labels = [label, *[""] * len(texts)]
            lines += (f"  {a:{_LABEL_WIDTH}}{b}" for a, b in zip(labels, texts, strict=False))
        return "\n".join(lines)


def wrapped(text: str, width: int) -> list[str]:
    """Lines that hold no control character, whatever a kernel has put in its errors."""
    lines = (re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", line) for line in text.splitlines())
    return [
        part
        for line in lines
        for part in textwrap.wrap(
            line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    ]
