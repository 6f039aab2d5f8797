"""One thing that the doctor has to say about an op."""

import textwrap
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """One thing that `diagnose` found.

    Attributes:
        op: The name of the op.
        code: The kind of finding, such as "catch-all".
        severity: "error" for a proven fault, "warning" for a suspicion or something that the op
            lacks, and otherwise "info".
        message: What was found.
        fix: What to do about it.
    """

    op: str
    code: str
    severity: Severity
    message: str
    fix: str

    def __str__(self) -> str:
        first, *rest = f"{self.severity} [{self.code}] {self.message}".splitlines()
        wrapped = textwrap.fill(
            first, 98, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n".join([wrapped, *(f"  {line}" for line in (*rest, *self.fix.splitlines()))])
