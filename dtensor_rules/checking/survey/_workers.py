"""Examines several kernels at once, each in a fork that may crash without harm to the others."""

import contextlib
import enum
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules.checking.child._children import import_for_forks
from dtensor_rules.checking.child._experiments import (
    Raised,
    autograd_runs,
    flush_output,
    on_experiment,
)
from dtensor_rules.checking.child._supervisor import GUESS_TIME_LIMIT, imported_by_children
from dtensor_rules.checking.oracle._randomness import leaving_no_trace
from dtensor_rules.checking.simulator._request import prepare_meshes
from dtensor_rules.checking.survey._cases import first_line
from dtensor_rules.checking.survey._examination import Examination
from dtensor_rules.checking.survey._report import SurveyedKernel
from dtensor_rules.checking.survey._resizing import elements
from dtensor_rules.checking.survey._shipped import shipped_modules
from dtensor_rules.doctor._isolation import TIME_LIMIT, fork, reap

_MAX_WORKERS = 16
_FIRST_CALL_LIMIT = 3 * GUESS_TIME_LIMIT
_SILENCE_LIMIT = 10 * TIME_LIMIT  # its children have shorter limits of their own
_TICK_SECONDS = 0.5


class _Word(enum.Enum):
    """What a worker sends, each with one value."""

    TRYING = enum.auto()  # it is about to call the kernel itself
    ALIVE = enum.auto()
    DONE = enum.auto()  # the report or None, and the parts of torch that it has loaded
    UNFIT = enum.auto()  # a fork cannot examine this kernel
    RAISED = enum.auto()


def _runs_here(examination: Examination) -> bool:
    """A fork lacks the GPU, its parent's threads, and at times autograd."""
    if not examination.on_cpu or (examination.on_shards and not autograd_runs()):
        return False
    call = min(examination.recorded, key=lambda it: elements(it.sample))
    args, kwargs = call.sample.arguments([tensor.clone() for tensor in call.sample.tensors])
    subject: Any = examination.kernel.subject
    try:
        with call.settings.applied():
            (subject if examination.kernel.op else subject.apply)(*args, **kwargs)
    except Exception:
        return False
    return True


def _work(examination: Examination, shipped: str | None, connection: Connection) -> None:
    def send(word: _Word, value: object = None) -> None:
        try:
            connection.send((word, value))
        except OSError:  # the caller is gone
            os._exit(1)

    for stream in (1, 2):  # the run has shown what the kernel prints
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    on_experiment.set(lambda: send(_Word.ALIVE))
    modules = set(sys.modules)
    try:
        report = examination.with_shipped_rule(shipped) if shipped else None
        derived = not shipped and examination.on_cpu and examination.dtensor_runs_it()
        if report is None and not derived:
            send(_Word.TRYING)
            if not _runs_here(examination):
                send(_Word.UNFIT)
                return
            send(_Word.ALIVE)
            report = examination.run()
        loaded = [it for it in list(sys.modules) if it.startswith("torch.") and it not in modules]
        send(_Word.DONE, (report, [*loaded, *imported_by_children]))
    except Exception as error:
        send(_Word.RAISED, Raised.of(error))


@dataclass
class _Worker:
    examination: Examination
    pid: int
    deadline: float
    trying: bool = False


def _failed(examination: Examination, error: BaseException) -> SurveyedKernel:
    return examination.unchecked(f"Examining it raised {type(error).__name__}: {first_line(error)}")


def _in_caller(examination: Examination) -> SurveyedKernel | None:
    """Each experiment still has a child of its own."""
    with leaving_no_trace(examination.recorded[0].sample.device):
        try:
            return None if examination.dtensor_runs_it() else examination.run()
        except Exception as error:
            return _failed(examination, error)


def examine_all(
    examinations: Sequence[Examination], on_progress: Callable[[str], object]
) -> Iterator[tuple[Examination, SurveyedKernel | None]]:
    """The report is None for an aten op that DTensor can run after all."""
    waiting, unfit, shown = list(examinations), [], 0.0
    workers: dict[Any, _Worker] = {}
    dispatcher.import_what_probes_need()
    prepare_meshes(torch.device("cpu"))
    shipped = shipped_modules(examination.kernel for examination in examinations)

    def start(examination: Examination) -> None:
        import_for_forks()
        flush_output()
        ours, theirs = Pipe(duplex=False)
        with theirs:
            pid = fork(lambda: _work(examination, shipped.get(examination.kernel.name), theirs))
        workers[ours] = _Worker(examination, pid, time.monotonic() + _SILENCE_LIMIT)

    def end(connection: Any) -> str:
        connection.close()
        pid = workers.pop(connection).pid
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        return reap(pid)

    try:
        while waiting or workers:
            while waiting and len(workers) < min(len(os.sched_getaffinity(0)), _MAX_WORKERS):
                start(waiting.pop(0))
            if time.monotonic() - shown > _TICK_SECONDS:
                shown = time.monotonic()
                on_progress(next(iter(workers.values())).examination.kernel.name)
            ready = wait(list(workers), _TICK_SECONDS)
            for connection, worker in list(workers.items()):
                word, examination = None, worker.examination
                value: Any = None
                if connection in ready:
                    with contextlib.suppress(EOFError, OSError):
                        word, value = connection.recv()
                elif time.monotonic() < worker.deadline:
                    continue
                if word in (_Word.ALIVE, _Word.TRYING):
                    worker.trying = word is _Word.TRYING
                    limit = _FIRST_CALL_LIMIT if worker.trying else _SILENCE_LIMIT
                    worker.deadline = time.monotonic() + limit
                    continue
                death = end(connection)
                if word is _Word.DONE:
                    imported_by_children.extend(value[1])
                    yield examination, value[0]
                elif word is _Word.RAISED:
                    yield examination, _failed(examination, value.error)
                elif worker.trying:
                    unfit.append(examination)
                else:
                    yield examination, examination.unchecked(f"The process that tried it {death}.")
    finally:
        for connection in list(workers):
            end(connection)
    for examination in unfit:
        on_progress(examination.kernel.name)
        yield examination, _in_caller(examination)
