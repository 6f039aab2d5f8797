"""One thing that the doctor has to say about an op."""

import textwrap
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """An "error" is a proven fault. A "warning" is a suspicion, or something that the op lacks."""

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
