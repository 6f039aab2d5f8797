"""Tells a kernel that only calls other ops from one that reads its tensors' memory."""

import enum
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import CATCH_ALL, OpOverload, pytree
from dtensor_rules.doctor._calls import Call, map_tensors, tensors_in

_MESSAGE = "the kernel took a tensor's data pointer"
_SIGNS_OF_RAW_ACCESS = (_MESSAGE, "not supported for tensor subclasses", "not allocated yet")
_MOST_ZEROS = 1 << 24


class Guarded(torch.Tensor):
    """A wrapper subclass like DTensor, except that its data pointer raises and cannot crash."""

    held: torch.Tensor

    def __new__(cls, inner: torch.Tensor) -> "Guarded":
        self: Guarded = dispatcher.without_data(cls, inner, _MESSAGE)
        self.held = inner
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Guarded({self.held!r})"

    __torch_function__ = dispatcher.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = {id(t.held): t for t in tensors_in((args, kwargs)) if isinstance(t, Guarded)}
        args, kwargs = pytree.tree_map_only(Guarded, lambda t: t.held, (args, kwargs or {}))

        def wrap(result: torch.Tensor) -> torch.Tensor:
            wrapper = given.get(id(result))
            if wrapper is None:
                return Guarded(result)
            if (wrapper.shape, wrapper.stride()) != (result.shape, result.stride()):
                wrapper.data = Guarded(result)
            return wrapper

        return map_tensors(wrap, func(*args, **kwargs))


class Arrived(Exception):
    """The op that a GuardMode waits for has reached __torch_dispatch__."""


class GuardMode(dispatcher.TorchDispatchMode):
    """Guards the tensors that a kernel allocates too, and lists the ops that get this far."""

    def __init__(self, stop_at: OpOverload | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[OpOverload] = []
        self._stop_at = stop_at

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        if func is self._stop_at:
            raise Arrived
        return Guarded.__torch_dispatch__(func, types, args, kwargs)


def is_raw_access(message: str) -> bool:
    return any(sign in message for sign in _SIGNS_OF_RAW_ACCESS)


class Verdict(enum.Enum):
    COMPOSITE = enum.auto()  # safe on tensors without data
    RAW = enum.auto()
    UNKNOWN = enum.auto()


class _Like:
    """A tensor's metadata."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tuple(map(dispatcher.example_value, tensor.shape))
        self.strides = tuple(map(dispatcher.example_value, tensor.stride()))
        self.key = (self.shape, self.strides, tensor.dtype, tensor.device)

    def zeros(self) -> torch.Tensor:
        shape, strides, dtype, device = self.key
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor.zero_()


class _Question:
    """A call without its data. Calls that differ only in a float are the same question."""

    def __init__(self, call: Call) -> None:
        values = pytree.tree_map(dispatcher.example_value, call.map(_Like).values)
        self.schema, self.values = call.schema, values
        self.likes = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, _Like)]
        self._key = repr(pytree.tree_map(self._stable, values))

    @staticmethod
    def _stable(leaf: object) -> object:
        if isinstance(leaf, _Like):
            return leaf.key
        return leaf if isinstance(leaf, int | str | torch.dtype | torch.device) else type(leaf)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Question) and self._key == other._key


class Examiner:
    """Judges the catch-all of `op`, in this process, for each new kind of call.

    The kernel runs on guarded fake tensors, so the verdict depends only on what all ranks know.
    One that needs values (`item`, `nonzero`) gets real zeros. One that hands the call on to `op`
    itself is no decomposition of it.
    """

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self._kernel = functools.partial(dispatcher.call_kernel, op, CATCH_ALL)
        dispatcher.allow_fake_modes_on_threads()
        self._thread = threading.local()
        self._cached = functools.lru_cache(maxsize=256)(self._on_own_thread)

    def verdict(self, call: Call) -> Verdict:
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in call.tensors):
            return Verdict.UNKNOWN
        if getattr(self._thread, "is_examining", False):
            return Verdict.UNKNOWN
        return self._cached(_Question(call))

    def _on_own_thread(self, question: _Question) -> Verdict:
        # Modes and dispatch keys are per thread, so whoever traces the caller sees nothing.
        # So is the current GPU, and a kernel may allocate on that one.
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(gpu,)) as thread:
            return thread.submit(self._examine, question).result()

    def _examine(self, question: _Question) -> Verdict:
        self._thread.is_examining = True
        verdict = self._run(question, dispatcher.fake_mode())
        size = sum(torch.Size(like.shape).numel() for like in question.likes)
        if verdict is Verdict.UNKNOWN and size <= _MOST_ZEROS:
            devices = {like.key[3] for like in question.likes}
            gpus = [device for device in devices if device.type == "cuda"]
            verdict = self._run(question, torch.random.fork_rng(devices=gpus))
        return verdict

    def _run(self, question: _Question, context: Any) -> Verdict:
        try:
            with context:
                values = pytree.tree_map_only(_Like, _Like.zeros, question.values)
                guarded = Call(question.schema, values).map(Guarded)
                with GuardMode(stop_at=self._op):
                    guarded.run(self._kernel)
        except Exception as error:
            return Verdict.RAW if is_raw_access(str(error)) else Verdict.UNKNOWN
        return Verdict.COMPOSITE
