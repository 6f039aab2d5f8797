"""The child's side: each call of a kernel is an experiment, announced before it runs.

When a child dies, the next one repeats the check from its start. It takes finished experiments
from the `History` without running them, so memory that they corrupted is sound again. One that is
known to crash raises `Crashed` in place of running.
"""

import contextlib
import contextvars
import ctypes
import enum
import io
import itertools
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch

_T = TypeVar("_T")


class Crashed(Exception):
    """The call ended its process, or did not return. The text is a predicate for "it ..."."""


class Hung(Crashed):
    """It did not return."""


class Message(enum.Enum):
    """What a child sends, each with one value."""

    START = enum.auto()  # an experiment's key, and whether it is a guess
    END = enum.auto()
    KEEP = enum.auto()  # ends an experiment, with its result
    BROKEN = enum.auto()  # why the device is of no more use
    ASK = enum.auto()  # a question that the caller answers
    IMPORTED = enum.auto()  # the parts of torch that the check has loaded
    RETURN = enum.auto()
    RAISE = enum.auto()


@dataclass
class History:
    """What earlier children of this check have found."""

    results: dict[Hashable, Any] = field(default_factory=dict)
    crashes: dict[Hashable, Crashed] = field(default_factory=dict)
    lost_seconds: float = 0.0  # that those children ran for


@dataclass
class _Child:
    connection: Connection
    history: History
    device: torch.device
    has_autograd: bool
    # The keys of the experiments that are running, each with a counter for what it starts.
    scopes: list[tuple[Hashable, Iterator[int]]] = field(
        default_factory=lambda: [((), itertools.count())]
    )

    def send(self, message: Message, value: object = None) -> None:
        try:
            self.connection.send_bytes(pickle.dumps((message, value)))
        except OSError:  # the caller is gone
            os._exit(1)

    def require_device(self) -> None:
        """A GPU reports a bad index at some later call, and then fails all the others."""
        try:
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
        except RuntimeError as error:
            self.send(Message.BROKEN, str(error).partition("\n")[0])
            os._exit(1)


_child: _Child | None = None
# Hears of each experiment that runs in the caller's own process.
on_experiment: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar(
    "on_experiment", default=lambda: None
)


def is_child() -> bool:
    """Whether calls may be made that neither the sample nor the rule vouches for."""
    return _child is not None


def has_autograd() -> bool:
    """A fork has none once its parent has run a backward pass on a machine with a GPU."""
    return _child is None or _child.has_autograd


def history() -> History:
    return _child.history if _child else History()


def next_key() -> Hashable:
    """The same in every child of a check, whichever experiments it skips."""
    if _child is None:
        return None
    outer, numbers = _child.scopes[-1]
    return outer, next(numbers)


def experiment(
    key: Hashable, run: Callable[[], _T], *, keep: bool = False, guess: bool = False
) -> _T:
    """With `keep`, the result must pickle.

    A `guess` is given less time to return, and takes the blame for the experiments inside it.
    """
    if _child is None:
        on_experiment.get()()
        return run()
    if key in _child.history.crashes:
        raise _child.history.crashes[key]
    if key in _child.history.results:
        known: _T = _child.history.results[key]
        return known
    _child.send(Message.START, (key, guess))
    _child.scopes.append((key, itertools.count()))
    ending: tuple[Message, object] = Message.END, None
    try:
        result = run()
        ending = (Message.KEEP, result) if keep else ending
        return result
    finally:
        _child.scopes.pop()
        _child.require_device()
        _child.send(*ending)


def guessed(run: Callable[[], _T], on_crash: _T) -> _T:
    """For calls that nothing vouches for, which only a child may make. The result must pickle."""
    assert _child is not None
    try:
        return experiment((run.__qualname__, next_key()), run, keep=True, guess=True)
    except Crashed:
        return on_crash


def end_as_corrupted() -> NoReturn:
    print("A kernel has written outside its own tensors.", file=sys.__stderr__, flush=True)
    os.abort()


def ask_caller(question: object) -> Any:
    assert _child is not None
    _child.send(Message.ASK, question)
    return _child.connection.recv()


def packed(tensors: list[torch.Tensor]) -> bytes:
    """Plain pickling loses the newer dtypes, such as float8."""
    data = io.BytesIO()
    torch.save(tensors, data)
    return data.getvalue()


def unpacked(data: bytes) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = torch.load(io.BytesIO(data), weights_only=True)
    return tensors


class ChildTraceback(Exception):
    """The cause of an error that comes from a child: where it was raised there."""


@dataclass(frozen=True)
class Raised:
    """An error in a form that pickles, with the chain of its causes."""

    error: BaseException
    cause: "Raised | None"
    where: str

    @staticmethod
    def of(error: BaseException) -> "Raised":
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:  # of a local class, or with a constructor of its own
            copy = RuntimeError(f"{type(error).__name__}: {error}")
        cause = None if error.__cause__ is None else Raised.of(error.__cause__)
        return Raised(copy, cause, "".join(traceback.format_tb(error.__traceback__)))

    def rebuilt(self, with_traceback: bool = True) -> BaseException:
        if self.cause is not None:
            self.error.__cause__ = self.cause.rebuilt()
        elif self.where and with_traceback:
            self.error.__cause__ = ChildTraceback(f"\n{self.where.rstrip()}")
        return self.error


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def autograd_runs() -> bool:
    try:
        torch.zeros((), requires_grad=True).backward()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return False
    return True


def serve(
    connection: Connection, known: History, device: torch.device, check: Callable[[], object]
) -> None:
    """All that a child does."""
    global _child
    modules = set(sys.modules)
    _child = _Child(connection, known, device, autograd_runs())
    try:
        ending = Message.RETURN, check()
    except SystemExit:  # a kernel's, which must not end the caller as a success
        flush_output()
        os._exit(1)
    except BaseException as error:
        ending = Message.RAISE, Raised.of(error)
    flush_output()
    new = [name for name in list(sys.modules) if name.startswith("torch.") and name not in modules]
    _child.send(Message.IMPORTED, new)
    _child.send(*ending)
