"""Takes over the tests marked distributed, and keeps one launch alive for each set of ranks."""

import contextlib
import sys
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import pytest
from _pytest.skipping import evaluate_skip_marks

from _dtensor_rules_pytest import is_distributed
from dtensor_rules.testing._launch import Launch, LaunchError
from dtensor_rules.testing._marker import Marker, MarkerError, read_marker
from dtensor_rules.testing._outcome import Outcome
from dtensor_rules.testing._outer import OuterJob, under_torchrun
from dtensor_rules.testing._world import DESCRIPTIONS, choose_backend


class _Ranks(NamedTuple):
    size: int
    backend: str  # a key of DESCRIPTIONS, unless the GPUs for it are missing


def _skipped(item: pytest.Item) -> bool:
    try:
        return evaluate_skip_marks(item) is not None
    except pytest.fail.Exception:  # pytest's own set-up reports the bad condition
        return True


class Runner:
    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        self._launches: dict[_Ranks, Launch] = {}
        self._launch_errors: dict[_Ranks, str] = {}
        self._outer = OuterJob(self._config) if under_torchrun() else None
        self._markers: dict[pytest.Item, Marker] = {}
        self._ranks: dict[pytest.Item, _Ranks] = {}
        self._items: dict[_Ranks, list[pytest.Item]] = defaultdict(list)
        self._used: set[_Ranks] = set()
        for item in filter(is_distributed, session.items):
            with contextlib.suppress(MarkerError):
                self._markers[item] = read_marker(item)
                self._ranks[item] = self._choose_ranks(item, self._markers[item])
                self._items[self._ranks[item]].append(item)
        self._following = {a: b for items in self._items.values() for a, b in pairwise(items)}

    def _wanted(self, marker: Marker) -> str:
        return marker.backend or str(self._config.getoption("distributed_backend"))

    def _choose_ranks(self, item: pytest.Item, marker: Marker) -> _Ranks:
        """Without the GPUs, a marker's backend skips the test and the command line's fails it."""
        size = local_ranks = marker.world_size
        if self._outer and self._outer.world.size == size:
            local_ranks = self._outer.world.local_ranks
        try:
            return _Ranks(size, choose_backend(self._wanted(marker), local_ranks))
        except pytest.UsageError as error:
            ranks = _Ranks(size, f"no {self._wanted(marker)}")
            if marker.backend:
                item.add_marker(pytest.mark.skip(reason=str(error)))
            self._launch_errors[ranks] = str(error)
            return ranks

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item not in self._markers and is_distributed(item):
            try:
                read_marker(item)
            except MarkerError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        marker = self._markers.get(item)
        if marker is None or _skipped(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        ranks = self._ranks[item]
        self._used.add(ranks)
        if self._outer is None:
            reports = self._run_in_launch(item, marker)
        elif ranks == (self._outer.world.size, self._outer.world.backend):
            reports = self._outer.run(item, nextitem, marker.timeout).merge()
        else:
            reports = self._outer.run_on_first_rank(lambda: self._run_in_launch(item, marker))
        # The previous test of this process kept the fixtures that it shares with this one.
        teardown = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(nextitem), "teardown"
        )
        if teardown.excinfo and not reports[-1].failed:
            reports[-1] = pytest.TestReport.from_item_and_call(item, teardown)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for size, backend in sorted(self._used - self._launch_errors.keys()):
            terminalreporter.line(f"distributed, world_size={size}: {DESCRIPTIONS[backend]}")

    def pytest_unconfigure(self) -> None:
        with contextlib.ExitStack() as stack:
            for job in [*self._launches.values(), self._outer]:
                if job:
                    stack.callback(job.close)

    def _launch(self, ranks: _Ranks, wanted: str) -> Launch:
        """Ranks that cannot start are tried once, not once for each test."""
        if ranks in self._launches and not self._launches[ranks].usable:
            self._launches.pop(ranks).close()
        if ranks in self._launch_errors:
            raise LaunchError(self._launch_errors[ranks])
        if ranks not in self._launches:
            paths = list(dict.fromkeys(str(item.path) for item in self._items[ranks]))
            try:
                self._launches[ranks] = Launch(self._config, ranks.size, wanted, paths)
            except LaunchError as error:
                self._launch_errors[ranks] = str(error)
                raise
        return self._launches[ranks]

    def _run_in_launch(self, item: pytest.Item, marker: Marker) -> list[pytest.TestReport]:
        try:
            launch = self._launch(self._ranks[item], self._wanted(marker))
        except LaunchError as error:
            return Outcome(item, marker.world_size, fault=str(error)).merge()
        following = self._following.get(item)
        outcome = launch.run(item, following, marker.timeout)
        if following is None or not launch.usable:
            self._launches.pop(self._ranks[item]).close()
        if self._config.getoption("capture") == "no":
            for rank, text in outcome.output.items():
                sys.stdout.writelines(f"\n[rank {rank}] {line}" for line in text.splitlines())
            outcome.output = {}
        return outcome.merge()
