"""A pytest plugin that fails a run in which a test is skipped for a reason that nobody expected."""

import re

import pytest


class ExpectedSkips:
    """`pattern` is a regular expression for the reasons. An empty one expects no skip."""

    def __init__(self, pattern):
        self.pattern = re.compile(pattern or "(?!)")
        self.unexpected = []

    def note(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not self.pattern.search(reason):
                self.unexpected.append(f"{report.nodeid}: {reason}")

    def pytest_collectreport(self, report):
        self.note(report)

    def pytest_runtest_logreport(self, report):
        self.note(report)

    def pytest_sessionfinish(self, session):
        if self.unexpected and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.unexpected:
            terminalreporter.section("FAILED: skips that EXPECTED_SKIPS does not match", red=True)
            terminalreporter.line("\n".join(self.unexpected))
