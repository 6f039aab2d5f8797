"""The caller's side: starts children until one finishes the check, and finds what ends the rest."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Protocol

from tqdm import tqdm

from dtensor_rules._errors import LoadError, RuleError, RuleViolation, ShardingError
from dtensor_rules.checking.child._experiments import (
    Crashed,
    History,
    Hung,
    Message,
    flush_output,
    on_experiment,
)
from dtensor_rules.doctor._isolation import TIME_LIMIT, reap

# A call counts as hung after this many seconds, or this many times as long as the slowest so far.
GUESS_TIME_LIMIT = 10.0
_SLOWDOWN = 20
_POLL_SECONDS = 0.5
_BATCH_SECONDS = 0.005  # to wake for each message would slow the child down
_QUIET_SECONDS = 2.0
_MAX_LAST_WORDS = 200
_OUR_ERRORS = (LoadError, RuleError, RuleViolation, ShardingError)
# Torch loads seconds' worth of modules on first use, which each fork would load again.
imported_by_children: list[str] = []


class NeverStarted(Exception):
    """A child has ended before its first experiment. The text is a predicate for "it ..."."""


class Start(Protocol):
    def __call__(self, connection: Connection, known: History, stderr: IO[bytes]) -> int:
        """Starts a child that serves the check on `connection`, and returns its id."""


@contextlib.contextmanager
def hearing_of_experiments(listener: Callable[[], object]) -> Iterator[None]:
    """Calls it as each one starts, after any earlier listener. What it raises ends the check."""
    earlier = on_experiment.get()
    token = on_experiment.set(lambda: (earlier(), listener()))
    try:
        yield
    finally:
        on_experiment.reset(token)


@contextlib.contextmanager
def progress(title: str) -> Iterator[None]:
    """Counts experiments on a terminal, once a check has taken a while."""
    with contextlib.ExitStack() as stack:
        # Even a disabled bar starts a thread.
        if sys.stderr is not None and sys.stderr.isatty():
            bar = tqdm(desc=title, unit=" trials", delay=_QUIET_SECONDS, leave=False)
            stack.enter_context(hearing_of_experiments(stack.enter_context(bar).update))
        yield


@dataclass
class _Running:
    key: Hashable
    guess: bool
    since: float


def _has_ended(pid: int) -> bool:
    """Processes that the child has started may keep its connection open."""
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # SIGCHLD may be ignored
        return True


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class _Silence:
    """How long a child has computed, or been blocked, without a word.

    Waiting for a core does not count, so a busy machine finds the same rule.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self.seconds = pid, 0.0
        self._used: float | None = None

    def extend(self) -> float:
        before = self._used
        with contextlib.suppress(OSError):  # it has just ended
            self._used = _cpu_seconds(self._pid)
        computed = 0 if before is None or self._used is None else self._used - before
        self.seconds += computed or _POLL_SECONDS
        return self.seconds


class _Watch:
    """Follows one child."""

    def __init__(
        self, known: History, answer: Callable[[Any], object] | None, first_limit: float
    ) -> None:
        self._known, self._answer, self._first_limit = known, answer, first_limit
        self._running: list[_Running] = []
        self._last: Hashable = None  # to finish without a result to keep
        self._slowest: float | None = None
        self.advanced = False  # the next child would skip an experiment that this one ran
        self.ending: tuple[Message, Any] | None = None
        self.fault: Crashed | None = None  # one that is certain to be the running experiment's

    def follow(self, pid: int, connection: Connection) -> None:
        silence, poller = _Silence(pid), select.poll()
        poller.register(connection, select.POLLIN)
        while self.ending is None and self.fault is None:
            if poller.poll(0):
                try:
                    message, value = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    return
                self._take(message, value, connection)
                silence = _Silence(pid)
            elif poller.poll(_POLL_SECONDS * 1000):
                time.sleep(_BATCH_SECONDS)
            elif _has_ended(pid) and not poller.poll(0):
                return
            elif silence.extend() > (limit := self._time_limit()):
                self.fault = Hung(f"did not return in {limit:.0f} s")

    def _time_limit(self) -> float:
        if self._slowest is None:
            return self._first_limit
        guess = any(it.guess for it in self._running)
        return max(GUESS_TIME_LIMIT if guess else TIME_LIMIT, _SLOWDOWN * self._slowest)

    def _take(self, message: Message, value: Any, connection: Connection) -> None:
        if message is Message.START:
            self._running.append(_Running(value[0], value[1], time.monotonic()))
            on_experiment.get()()
        elif message in (Message.END, Message.KEEP):
            done = self._running.pop()
            self._slowest = max(self._slowest or 0.0, time.monotonic() - done.since)
            if any(it.guess for it in self._running):
                return
            if message is Message.KEEP:
                self._known.results[done.key], self.advanced = value, True
            else:
                self._last = done.key
        elif message is Message.ASK:
            assert self._answer is not None
            connection.send(self._answer(value))
        elif message is Message.IMPORTED:
            imported_by_children.extend(value)
        elif message is Message.BROKEN:
            self.fault = Crashed(f"left the device unusable ({value})")
        else:
            self.ending = message, value

    def blame(self, death: Crashed) -> None:
        """An earlier experiment may have corrupted memory. So the running one is to blame only if
        none ran before it that the next child would skip.
        """
        suspects = [it for it in self._running if it.guess] or self._running[-1:]
        suspect = suspects[0].key if suspects else self._last
        if self.advanced and not (self.fault and self._running):
            return
        if suspect is None:
            raise NeverStarted(str(death))
        self._known.crashes[suspect] = death


def supervise(
    start: Start, first_limit: float, answer: Callable[[Any], object] | None = None
) -> Any:
    """What the check returns or raises. Raises `NeverStarted` if a child ends before it begins.

    `first_limit` is the time that a child gets for its first experiment.
    """
    known = History()
    while True:
        watch, began = _Watch(known, answer, first_limit), time.monotonic()
        ours, theirs = multiprocessing.Pipe()
        with ours, tempfile.TemporaryFile() as stderr:
            with theirs:
                flush_output()  # or the child would print it again
                pid = start(theirs, known, stderr)
            try:
                watch.follow(pid, ours)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                death = reap(pid)
            stderr.seek(0)
            printed = stderr.read().decode(errors="replace")
        if watch.ending is not None:
            message, value = watch.ending
            expected = message is Message.RETURN or isinstance(value.error, _OUR_ERRORS)
            # Corrupted memory may raise anything. An error that is real will come again.
            if not expected and watch.advanced:
                continue
            print(printed, end="", file=sys.stderr)
            if message is Message.RETURN:
                return value
            raise value.rebuilt(with_traceback=not expected)
        last_words = printed.strip().rpartition("\n")[2][:_MAX_LAST_WORDS]
        death += f", after printing {last_words!r}" if last_words else ""
        watch.blame(watch.fault or Crashed(death))
        known.lost_seconds += time.monotonic() - began
