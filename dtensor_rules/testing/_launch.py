"""One torchrun launch on loopback, which runs test after test until its ranks fall out of step."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pytest
import torch

from _dtensor_rules_pytest import LAUNCH_VARIABLE
from dtensor_rules.testing._outcome import Outcome, name_ranks
from dtensor_rules.testing._rank import DUMP_STACK, output_file, socket_address

_STARTUP_SECONDS = 300.0
_SHUTDOWN_SECONDS = 20.0
# How long the other ranks may go on after one has failed. Most often they wait for it in vain.
_GRACE_SECONDS = 2.0
_STACK_DUMP_SECONDS = 0.5
_OUTER_JOB = re.compile(
    r"(PET|TORCHELASTIC)_.*|MASTER_(ADDR|PORT)|PYTEST_(XDIST_.*|CURRENT_TEST)"
    r"|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
)


class LaunchError(Exception):
    """The ranks did not start."""


def _command(config: pytest.Config, world_size: int, folder: Path) -> list[str]:
    given = list(config.invocation_params.args)
    end = given.index("--") if "--" in given else len(given)
    plugins = [p for p in config.invocation_params.plugins or () if isinstance(p, str)]
    return [
        *(sys.executable, "-I", "-S", str(Path(__file__).with_name("_keeper.py"))),
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(f"--log-dir={folder / 'torchrun'}", "-m", "--", "pytest", *given[:end]),
        *(word for name in [*plugins, "dtensor_rules.testing"] for word in ("-p", name)),
        *("--capture=no", f"--rootdir={config.rootpath}"),
        *(["-o", f"cache_dir={folder / 'cache'}"] if hasattr(config, "cache") else []),
        *given[end:],
    ]


def gpus_of_worker(world_size: int) -> dict[str, str]:
    """Each xdist worker's ranks start at the GPU where those of the worker before it end."""
    worker = int(re.sub(r"\D", "", os.environ.get("PYTEST_XDIST_WORKER", "")) or 0)
    count = torch.cuda.device_count()
    if not (worker and count):
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
    first = worker * world_size % count
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])}


def _environment(folder: Path) -> dict[str, str]:
    inherited = {name: text for name, text in os.environ.items() if not _OUTER_JOB.fullmatch(name)}
    environment = {"OMP_NUM_THREADS": "1", **inherited, LAUNCH_VARIABLE: str(folder)}
    environment.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    return environment


class Launch:
    def __init__(
        self, config: pytest.Config, world_size: int, backend: str, paths: list[str]
    ) -> None:
        self._world_size = world_size
        self._folder = Path(tempfile.mkdtemp(prefix="dtensor-rules-"))
        self._ranks: dict[Any, int] = {}  # by connection
        self._pids: dict[int, int] = {}
        self._read = dict.fromkeys(range(world_size), 0)
        self._idle = False
        (self._folder / "launch.json").write_text(json.dumps({"paths": paths, "backend": backend}))
        with socket.socket(socket.AF_UNIX) as server, self._log.open("wb") as log:
            folder = os.open(self._folder, os.O_RDONLY)
            server.bind(socket_address(folder))
            os.close(folder)
            server.listen(world_size)
            self._keeper = subprocess.Popen(
                _command(config, world_size, self._folder),
                cwd=config.invocation_params.dir,
                env=_environment(self._folder) | gpus_of_worker(world_size),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                self._accept(server)
            except BaseException:
                self.close()
                raise
        self._idle = True

    @property
    def usable(self) -> bool:
        # An idle rank sends nothing, so a readable connection is a closed one.
        return self._idle and not wait(list(self._ranks), 0)

    def run(self, item: pytest.Item, following: pytest.Item | None, timeout: float) -> Outcome:
        self._idle = False
        outcome = Outcome(item, self._world_size)
        started = time.monotonic()
        self._send((item.nodeid, following and following.nodeid))
        running, lost = self._collect(outcome, started + timeout)
        outcome.fault_duration = time.monotonic() - started
        outcome.unfinished = running
        if lost:
            outcome.fault = self._describe_crash(lost[0])
        elif running:
            self._dump_stacks(running)
            if not outcome.raised:
                outcome.fault = f"{name_ranks(running)} did not finish within {timeout:g} s"
        outcome.output = self._new_output()
        self._idle = outcome.ranks_in_step and not outcome.lost_gpu
        return outcome

    def close(self) -> None:
        """Returns once every process of the launch is gone."""
        try:
            if self._idle:
                self._idle = False
                self._send(None)
                deadline = time.monotonic() + _SHUTDOWN_SECONDS
                for connection in self._ranks:
                    connection.poll(max(0, deadline - time.monotonic()))
        finally:
            assert self._keeper.stdin is not None
            self._keeper.stdin.close()
            try:
                self._keeper.wait(1)
            except subprocess.TimeoutExpired:  # a fork of this process holds the pipe open
                self._keeper.terminate()
                self._keeper.wait()
            for connection in self._ranks:
                connection.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _log(self) -> Path:
        return self._folder / "torchrun.log"

    def _accept(self, server: socket.socket) -> None:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while len(self._ranks) < self._world_size:
            if wait([server], 0.1):
                connection = Connection(server.accept()[0].detach())
                with contextlib.suppress(EOFError):
                    rank, pid = connection.recv()
                    self._ranks[connection], self._pids[rank] = rank, pid
            elif self._keeper.poll() is not None or time.monotonic() > deadline:
                output = [f"rank {r}:\n{text}" for r, text in self._new_output().items() if text]
                output.append(f"torchrun:\n{self._log.read_text(errors='replace')}")
                raise LaunchError("\n\n".join(["the ranks did not start", *output]))

    def _send(self, message: object) -> None:
        for connection in self._ranks:
            with contextlib.suppress(OSError):  # a dead rank shows when its answer is read
                connection.send(message)

    def _collect(self, outcome: Outcome, deadline: float) -> tuple[list[int], list[int]]:
        """Gathers reports, and returns the ranks that are still running and those that died."""
        running = dict(self._ranks)
        lost = []
        while running and (ready := wait(list(running), max(0, deadline - time.monotonic()))):
            connection: Any
            for connection in ready:
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    lost.append(running.pop(connection))
                    continue
                if isinstance(message, bool):
                    outcome.lost_gpu |= message
                    del running[connection]
                else:
                    outcome.add(running[connection], message)
            if lost or outcome.raised:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return list(running.values()), lost

    def _describe_crash(self, first_lost: int) -> str:
        """Only torchrun, as the ranks' parent, learns how a rank ended."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            log = self._log.read_text(errors="replace")
            if ending := re.search(r"exitcode: (-?\d+)\) local_rank: (\d+)", log):
                code = int(ending[1])
                how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"code {code}"
                return f"rank {ending[2]} crashed ({how})"
            time.sleep(0.05)
        return f"rank {first_lost} exited during the test"

    def _dump_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], DUMP_STACK)
        time.sleep(_STACK_DUMP_SECONDS)

    def _new_output(self) -> dict[int, str]:
        output = {}
        for rank in self._read:
            with output_file(self._folder, rank).open("a+b") as file:
                file.seek(self._read[rank])
                text = file.read().decode(errors="replace")
                self._read[rank] = file.tell()
            # Dumped stacks end in some forty frames of pytest's own.
            output[rank] = re.sub(r'(?m)^  File ".*(/_?pytest/|/pluggy/|runpy>).*\n', "", text)
        return output
