"""The pytest process of one rank: it collects, then runs the tests that the launch names.

The rank sends (rank, pid) once it is ready. For each (node id, next node id) that it receives, it
sends the test's reports, and then a bool: whether it has lost its GPU.
"""

import faulthandler
import json
import os
import signal
import socket
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from _dtensor_rules_pytest import WORLD
from dtensor_rules.testing._world import World

DUMP_STACK = signal.SIGUSR2

# Ranks get the user's command line. These options select tests, prompt or write reports, all of
# which the user's own pytest process does alone.
_OPTIONS: dict[str, object] = {
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "maxfail": 0,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "usepdb": False,
    "trace": False,
    "xmlpath": None,
    "log_file": os.devnull,
    "htmlpath": None,
    "report_log": None,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "reruns": 0,
}


def output_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


class Rank:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._rank = int(os.environ["RANK"])
        vars(config.option).update(_OPTIONS, basetemp=str(folder / f"tmp{self._rank}"))
        launch = json.loads((folder / "launch.json").read_text())
        config.args, config.option.distributed_backend = launch["paths"], launch["backend"]

        # Tests write to a file, which survives a crash. pytest's reporter binds sys.stdout before
        # the session starts, so its own lines stay in torchrun's output.
        self._stdout = sys.stdout
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
        with output_file(folder, self._rank).open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        faulthandler.register(DUMP_STACK, file=os.dup(2), all_threads=False)

    def pytest_sessionstart(self) -> None:
        sys.stdout = self._stdout

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        print(f"{warning_message.category.__name__}: {warning_message.message}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        hook = self._config.hook
        self._launch.send(hook.pytest_report_to_serializable(config=self._config, report=report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        world = self._config.stash[WORLD] = World(self._config)
        world.prepare_test()
        self._launch = self._connect()
        self._launch.send((self._rank, os.getpid()))
        while request := self._launch.recv():
            name, following = request
            if name not in items:
                print(f"{name} was not collected on this rank. Ids must be equal in all processes.")
                return True
            # Wider fixtures are still set up if the test announced as next was not run.
            session._setupstate.teardown_exact(items[name])
            world.prepare_test()
            session.ihook.pytest_runtest_protocol(item=items[name], nextitem=items.get(following))
            self._launch.send(world.lost_gpu())
        session._setupstate.teardown_exact(None)
        world.close()
        return True

    def pytest_unconfigure(self) -> None:
        if hasattr(self, "_launch"):
            self._launch.close()

    def _connect(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as client:
            folder = os.open(self._folder, os.O_RDONLY)
            client.connect(socket_address(folder))
            os.close(folder)
            return Connection(client.detach())


def socket_address(folder: int) -> str:
    """Goes through the folder's descriptor, because an address holds only 107 bytes."""
    return f"/proc/self/fd/{folder}/socket"
