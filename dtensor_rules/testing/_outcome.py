"""Turns what happened on each rank into the reports of one test."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

Phase = Literal["setup", "call", "teardown"]
_PHASES: tuple[Phase, ...] = ("setup", "call", "teardown")


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _xfailed(report: pytest.TestReport) -> bool:
    return report.skipped and hasattr(report, "wasxfail")


def _xpassed(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def _raised(report: pytest.TestReport) -> bool:
    return _xfailed(report) or (report.failed and not _xpassed(report))


def _severity(report: pytest.TestReport) -> tuple[bool, ...]:
    """An expected failure on any rank meets an xfail, and a skip counts only on all ranks."""
    return (report.failed and _raised(report), _xfailed(report), report.failed, report.passed)


@dataclass
class Outcome:
    item: pytest.Item
    world_size: int
    # In order of arrival, so that the cause precedes the errors it provokes on other ranks.
    reports: list[tuple[int, pytest.TestReport]] = field(default_factory=list)
    output: dict[int, str] = field(default_factory=dict)
    # A crash or hang, which leaves no report.
    fault: str | None = None
    fault_duration: float = 0.0
    unfinished: list[int] = field(default_factory=list)
    lost_gpu: bool = False

    def add(self, rank: int, serialized: dict[str, Any]) -> None:
        config = self.item.config
        report = config.hook.pytest_report_from_serializable(config=config, data=serialized)
        self.reports.append((rank, report))

    @property
    def raised(self) -> bool:
        return any(_raised(report) for _, report in self.reports)

    @property
    def ranks_in_step(self) -> bool:
        """Whether all ranks stopped at the same line, so that no collective is half done."""
        if self.fault or self.unfinished:
            return False
        exits: list[list[object]] = [[] for _ in range(self.world_size)]
        for rank, report in self.reports:
            if _raised(report):
                crash: Any = getattr(report.longrepr, "reprcrash", None)
                exits[rank].append((crash.path, crash.lineno) if crash else report.when)
            elif report.skipped:
                exits[rank].append(report.longrepr)
        return all(place == exits[0] for place in exits)

    def merge(self) -> list[pytest.TestReport]:
        if self.fault:
            merged = [self._report("setup"), self._fault_report(), self._report("teardown")]
        else:
            merged = []
            for when in _PHASES:
                if when != "call" or merged[0].passed:
                    merged.append(self._merge_phase(when))
        sections = [
            (f"{title} on rank {rank}", text)
            for rank, report in dict(self.reports).items()
            for title, text in report.sections
        ]
        sections += [
            (f"Captured stdout and stderr on rank {rank}", text)
            for rank, text in sorted(self.output.items())
            if text
        ]
        for report in merged:
            report.sections = list(sections)
            report.nodeid = self.item.nodeid
        return merged

    def _report(self, when: Phase, failure: str | None = None) -> pytest.TestReport:
        item = self.item
        keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
        outcome: Literal["failed", "passed"] = "failed" if failure else "passed"
        return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when)

    def _failures(self, when: Phase | None = None) -> dict[str, list[int]]:
        ranks_by_text: dict[str, list[int]] = {}
        for rank, report in self.reports:
            if report.failed and when in (None, report.when):
                ranks_by_text.setdefault(report.longreprtext, []).append(rank)
        return ranks_by_text

    def _fault_report(self) -> pytest.TestReport:
        failures = [f"{name_ranks(r)} failed:\n{text}" for text, r in self._failures().items()]
        report = self._report("call", "\n\n".join([str(self.fault), *failures]))
        report.duration = self.fault_duration
        return report

    def _merge_phase(self, when: Phase) -> pytest.TestReport:
        candidates = [entry for entry in self.reports if entry[1].when == when]
        if not candidates:
            return self._report(when)
        rank, report = max(candidates, key=lambda entry: _severity(entry[1]))
        report.duration = max(other.duration for _, other in candidates)
        if not report.failed:
            return report

        others = self._failures(when)
        ranks = name_ranks(r for group in others.values() for r in group)
        del others[report.longreprtext]
        summary = f"Failed on {ranks} of {self.world_size}; rank {rank} is shown above."
        if self.unfinished:
            summary += f" Stopped {name_ranks(self.unfinished)}, still running or waiting."
        notes = [("ranks", summary), *((name_ranks(r), text) for text, r in others.items())]
        longrepr: Any = report.longrepr
        if getattr(longrepr, "reprcrash", None):
            longrepr.reprcrash.message = f"[{ranks}] {longrepr.reprcrash.message}"
            for title, text in notes:
                longrepr.addsection(title, text)
        else:
            report.longrepr = "\n\n".join([report.longreprtext, *map(": ".join, notes)])
        return report
