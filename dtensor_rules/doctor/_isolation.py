"""Runs code that may crash in a fork, which also has the ops that only this process defined."""

import contextlib
import faulthandler
import gc
import os
import pickle
import resource
import select
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Generic, NoReturn, TypeVar

import torch

T = TypeVar("T")

TIME_LIMIT = 120.0


@dataclass(frozen=True)
class Outcome(Generic[T]):
    value: T | None = None
    error: str = ""  # the exception that the function raised
    death: str = ""  # how the process ended, if the function did not: "was killed by SIGSEGV"
    output: str = ""

    @property
    def failure(self) -> str:
        """What went wrong, as a predicate for "it ...". Empty if nothing did."""
        return self.death or (self.error and f"raised {self.error.strip().splitlines()[0]}")


def _child(work: Callable[[], None]) -> NoReturn:
    def on_thread() -> None:
        # OpenMP's threads did not survive the fork.
        torch.set_num_threads(1)
        work()

    try:
        gc.freeze()  # the parent's garbage is the parent's to finalise
        crash_quietly()
        # A new thread has none of the caller's modes, and no OpenMP team to wait for.
        thread = threading.Thread(target=on_thread)
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def crash_quietly() -> None:
    """No core dump, no traceback and no warnings from this process."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")


def fork(work: Callable[[], None]) -> int:
    """Starts a child that ends after `work`, and returns its id."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        _child(work)
    return pid


def reap(pid: int) -> str:
    """Waits for a child, and says how it ended, as a predicate for "it ..."."""
    code = 0
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"ended the process with status {code}"


def _wait(pid: int, alive: int, time_limit: float) -> str:
    """Returns how the child ended. The pipe `alive` closes when it does."""
    ended = False
    try:
        poller = select.poll()
        poller.register(alive)
        ended = bool(poller.poll(time_limit * 1000))
    finally:
        if not ended:
            os.kill(pid, signal.SIGKILL)
        ending = reap(pid)
    return ending if ended else f"did not finish in {time_limit:g} s"


def _report(function: Callable[[], object], result: IO[bytes], output: IO[bytes]) -> None:
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    try:
        outcome = pickle.dumps((function(), ""))
    except BaseException as error:
        outcome = pickle.dumps((None, f"{type(error).__name__}: {error}"))
    result.write(outcome)
    result.flush()


def run_isolated(function: Callable[[], T]) -> Outcome[T]:
    """Nothing that `function` does to memory reaches the caller. Its result must pickle."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as output:
        alive, held = os.pipe()
        try:
            try:
                pid = fork(lambda: _report(function, result, output))
            finally:
                os.close(held)
            ending = _wait(pid, alive, TIME_LIMIT)
        finally:
            os.close(alive)
        result.seek(0)
        output.seek(0)
        text = output.read().decode(errors="replace")
        try:
            value, error = pickle.load(result)
        except (EOFError, pickle.UnpicklingError):
            return Outcome(death=ending, output=text)
        return Outcome(value, error, output=text)
