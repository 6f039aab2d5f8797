"""`survey`, and what it gives."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.survey import _source
from dtensor_rules.checking.survey._calls import Subject
from dtensor_rules.checking.survey._examination import Examination
from dtensor_rules.checking.survey._origins import Origin, origin_of
from dtensor_rules.checking.survey._recorder import Recorder
from dtensor_rules.checking.survey._report import Status, SurveyedKernel
from dtensor_rules.checking.survey._workers import examine_all

_COUNTED: dict[Status, str] = {
    "split": "with a new rule that splits",
    "whole": "kept whole",
    "unchecked": "kept whole and unchecked",
    "shipped": "with a rule in dtensor_rules.contrib",
    "known": "with a rule already",
    "open": "in need of none",
    "wrong": "with a wrong rule",
    "none": "left without a rule",
}
_NO_BACKWARD = "No backward pass ran, so the ops that it would call were not met."


def _examined(due: list[Examination]) -> Iterator[tuple[Examination, SurveyedKernel | None]]:
    if sys.stderr is None or not sys.stderr.isatty():  # even a disabled bar starts a thread
        yield from examine_all(due, lambda name: None)
        return
    # Without a height, a terminal that states none would hide the bar.
    with tqdm(desc="survey", total=len(due), unit=" kernels", leave=False, nrows=2) as bar:
        for found in examine_all(due, bar.set_postfix_str):
            bar.update()
            yield found


def _reports(recorder: Recorder) -> dict[Subject, SurveyedKernel]:
    """A kernel that passes DTensors on opens the calls inside it to the next round."""
    reports: dict[Subject, SurveyedKernel | None] = {}
    examined: dict[Subject, int] = {}  # on how many calls
    while True:
        opened = {it for it, found in reports.items() if found and found.status in ("open", "none")}
        due = []
        for subject, kernel in recorder.kernels.items():
            calls = list(kernel.calls(opened))
            if len(calls) > examined.get(subject, 0):
                examined[subject] = len(calls)
                inside = any(it.runs_inside(subject) for it in recorder.kernels.values())
                dropped = kernel.dropped(opened)
                due.append(Examination(kernel, calls, dropped, recorder.saw_backward, inside))
        if not due:
            return {it: found for it in recorder.kernels if (found := reports.get(it))}
        reports |= {it.kernel.subject: it.at_a_glance() for it in due}
        due = [it for it in due if reports[it.kernel.subject] is None]
        reports |= {it.kernel.subject: report for it, report in (_examined(due) if due else ())}


class Survey:
    """What ``survey`` has found. It is filled when the block ends, and ``print`` shows it."""

    def __init__(self) -> None:
        self._found: list[tuple[SurveyedKernel, Origin]] | None = None
        self._saw_backward = False

    def _examine(self, recorder: Recorder) -> None:
        met = recorder.kernels
        self._saw_backward = recorder.saw_backward
        self._found = [
            (report, origin_of(met[subject], met.values()) if report.is_new else Origin())
            for subject, report in _reports(recorder).items()
        ]

    def _entries(self) -> list[tuple[SurveyedKernel, Origin]]:
        if self._found is None:
            raise ShardingError(
                "survey: there are no results until its block has ended without an error. "
                "Use them below the with statement."
            )
        return self._found

    @property
    def kernels(self) -> list[SurveyedKernel]:
        """Every kernel that has or needs a rule, in the order in which the run met them."""
        return [kernel for kernel, _ in self._entries()]

    @property
    def new(self) -> list[SurveyedKernel]:
        """Those that had no rule, and get one from ``write``."""
        return [kernel for kernel in self.kernels if kernel.is_new]

    @property
    def ok(self) -> bool:
        """Whether the run needs nothing: no kernel lacks a rule, and no rule is wrong."""
        return not any(kernel.is_new or kernel.needs_attention for kernel in self.kernels)

    def source(self) -> str:
        """The text of a Python file that registers the new rules."""
        return _source.source([entry for entry in self._entries() if entry[0].is_new])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes the new rules as a Python file. Importing that registers them.

        If this run has imported the file, its text stays and the new rules are added. Otherwise
        the file of an earlier survey is replaced, and any other file is refused.
        """
        _source.write(Path(path), self._entries())

    def as_dict(self) -> dict[str, Any]:
        """All of the findings, as JSON can state them."""
        kernels = [kernel.as_dict() for kernel in self.kernels]
        return {"ok": self.ok, "backward": self._saw_backward, "kernels": kernels}

    def __str__(self) -> str:
        kernels = self.kernels
        counts = Counter(kernel.status for kernel in kernels)
        parts = ", ".join(f"{counts[it]} {text}" for it, text in _COUNTED.items() if counts[it])
        summary = [f"{len(kernels)} kernel{'s' * (len(kernels) != 1)}: {parts}."] * bool(kernels)
        summary += ["Nothing new: every kernel that was met has a rule or a strategy."] * self.ok
        summary += [_NO_BACKWARD] * (not self._saw_backward)
        return "\n\n".join([*map(str, kernels), "\n".join(summary)])

    def __repr__(self) -> str:
        return "<Survey, still open>" if self._found is None else str(self)


@contextlib.contextmanager
def survey() -> Iterator[Survey]:
    """Records the kernels that the block calls, and finds a rule for each that lacks one.

    Run the model in it on plain tensors, forward and backward. It meets custom ops, their backward
    ops, ``autograd.Function`` classes, and the aten ops that DTensor cannot run. When the block
    ends, child processes diagnose each, infer its rule and verify that. Nothing is registered.

    Example:
        ```python
        with dr.survey() as found:
            model(batch).sum().backward()
        print(found)
        found.write("my_rules.py")
        ```
    """
    found, recorder = Survey(), Recorder()
    with recorder.recording():
        yield found
    found._examine(recorder)
