"""Picks the kind of child that can run a check.

A fork is quick and has all that the caller has defined, but cannot use a GPU, or threads that the
caller has started. A new interpreter can, if the check can be sent to it.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any, TypeVar

import torch

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._experiments import History, serve
from dtensor_rules.checking.child._interpreter import CannotSend, Parcel
from dtensor_rules.checking.child._settings import ThreadSettings
from dtensor_rules.checking.child._supervisor import (
    GUESS_TIME_LIMIT,
    NeverStarted,
    imported_by_children,
    supervise,
)
from dtensor_rules.doctor._isolation import TIME_LIMIT, fork

_T = TypeVar("_T")
_START_LIMIT = 5 * TIME_LIMIT  # for imports, and for compiling the kernel


class SampleFails(Exception):
    """In a child, the call fails on the sample itself. That may be the child's own fault."""


class SampleHangs(SampleFails):
    """It may be compiling, or waiting for a thread that only the caller has."""


class SampleCrashes(SampleFails):
    """The caller must not try it."""


class NoChild(Exception):
    """No child can run the check. The text says why."""


def _with_settings(settings: ThreadSettings, check: Callable[[], _T]) -> _T:
    with settings.applied():
        return check()


def import_for_forks() -> None:
    """Loads what earlier children had to, so that the next ones start with it."""
    while imported_by_children:
        with contextlib.suppress(ImportError):  # some are made at run time
            importlib.import_module(imported_by_children.pop(0))


def in_fork(
    check: Callable[[], _T],
    device: torch.device,
    answer: Callable[[Any], object] | None = None,
    first_limit: float = TIME_LIMIT,
) -> _T:
    """`answer` runs in the caller, for each question that the child asks."""
    import_for_forks()
    check = functools.partial(_with_settings, ThreadSettings.current(device), check)

    def start(connection: Connection, known: History, stderr: IO[bytes]) -> int:
        def work() -> None:
            os.dup2(stderr.fileno(), 2)
            serve(connection, known, device, check)

        return fork(work)

    result: _T = supervise(start, first_limit, answer)
    return result


def in_interpreter(check: Callable[[], _T], device: torch.device) -> _T:
    check = functools.partial(_with_settings, ThreadSettings.current(device), check)
    result: _T = supervise(Parcel(check, device).start, _START_LIMIT)
    return result


def in_child(
    check: Callable[[], _T],
    device: torch.device,
    call_sample: Callable[[], object],
    answer: Callable[[Any], object] | None = None,
) -> _T:
    """`call_sample` makes the user's own call, to tell a bad sample from a child that is unfit."""
    crash = None
    # The caller's own call compiles what it needs, so a second fork starts warm.
    for _ in range(2 if device.type == "cpu" else 0):
        try:
            return in_fork(check, device, answer, GUESS_TIME_LIMIT)
        except SampleCrashes as crashes:
            crash = crashes
            break
        except (SampleFails, NeverStarted) as fails:
            again = isinstance(fails, SampleHangs)
        call_sample()
        if not again:
            break
    try:
        return in_interpreter(check, device)
    except SampleCrashes as crashes:
        crash = crashes
    except SampleFails:
        why = "the sample's call fails there"
    except NeverStarted as death:
        why = f"that process {death}"
    except CannotSend as reason:
        why = str(reason)
    if crash is not None:
        raise ShardingError(str(crash))
    call_sample()
    raise NoChild(why)
