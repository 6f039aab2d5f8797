"""Runs tests in place when the user started pytest itself under torchrun."""

import contextlib
import faulthandler
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from _dtensor_rules_pytest import WORLD
from dtensor_rules.testing._outcome import Outcome, name_ranks
from dtensor_rules.testing._world import World

# Giving up on the other ranks ends the whole run here, so they get longer than in a launch.
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.005


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


class OuterJob:
    """Ranks meet in torchrun's store, which works whatever state a test leaves its group in."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.world = config.stash[WORLD] = World(config)
        self._stderr = os.dup(2)  # pytest captures descriptor 2 during a test
        self._exchanges = 0
        self._broken = False

    def run(self, item: pytest.Item, nextitem: pytest.Item | None, timeout: float) -> Outcome:
        # Unmarked tests take each rank a different time, which must not count as this test's.
        names = self._exchange(item.nodeid)
        if len(set(names.values())) > 1:
            self._broken = True
            pytest.exit(f"the ranks must run the same tests in the same order, but reached {names}")
        with self._time_limit(timeout):
            self.world.prepare_test()
            reports = runtestprotocol(item, log=False, nextitem=nextitem)

        own = Outcome(item, self.world.size, [(self.world.rank, report) for report in reports])
        answers = self._exchange(self._serialize(reports), _GRACE_SECONDS if own.raised else None)
        outcome = Outcome(item, self.world.size)
        for rank, answer in answers.items():
            for report in answer:
                outcome.add(rank, report)
        outcome.unfinished = [rank for rank in range(self.world.size) if rank not in answers]
        if outcome.unfinished:
            self._broken = True
            item.session.shouldfail = "the other ranks are stuck, and torchrun must stop them"
            return outcome
        with self._time_limit(timeout):
            lost = self.world.lost_gpu()
        if ranks := [rank for rank, answer in self._exchange(lost).items() if answer]:
            self._broken = True
            item.session.shouldfail = f"CUDA no longer works on {name_ranks(ranks)}"
        return outcome

    def run_on_first_rank(
        self, run: Callable[[], list[pytest.TestReport]]
    ) -> list[pytest.TestReport]:
        answers = self._exchange(self._serialize(run()) if self.world.rank == 0 else None)
        restore = self._config.hook.pytest_report_from_serializable
        return [restore(config=self._config, data=report) for report in answers[0]]

    def close(self) -> None:
        os.close(self._stderr)
        if not self._broken:
            self.world.close()

    @contextlib.contextmanager
    def _time_limit(self, seconds: float) -> Iterator[None]:
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stderr)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _serialize(self, reports: list[pytest.TestReport]) -> list[Any]:
        serialize = self._config.hook.pytest_report_to_serializable
        return [serialize(config=self._config, report=report) for report in reports]

    def _exchange(self, value: object, patience: float | None = None) -> dict[int, Any]:
        """The values of the ranks that answer in time. torchrun ends the wait if a rank dies."""
        self._exchanges += 1
        store = self.world.store
        keys = [f"exchange{self._exchanges}/{rank}" for rank in range(self.world.size)]
        store.set(keys[self.world.rank], pickle.dumps(value))  # type: ignore[arg-type]
        started = time.monotonic()
        while not store.check(keys):
            waited = time.monotonic() - started
            if patience is not None and waited > patience:
                break
            time.sleep(min(0.2, _POLL_SECONDS + waited / 10))
        return {r: pickle.loads(store.get(key)) for r, key in enumerate(keys) if store.check([key])}
