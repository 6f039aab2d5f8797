"""Ranks in one process: a thread for each, of which one runs at a time.

A rank runs until it finishes or reaches a collective, so runs repeat exactly and cannot hang.
"""

import contextlib
import contextvars
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from dtensor_rules._compat import dispatcher, simulation
from dtensor_rules._compat.simulation import Gather, SimulatedMesh, ThreadMode
from dtensor_rules.checking.child._settings import ThreadSettings

_T = TypeVar("_T")
# The names of the simulated groups are the process's.
_one_at_a_time: dict[int, threading.RLock] = {}  # by process, as a fork may inherit one held


class RankFailed(Exception):
    def __init__(self, rank: int, error: Exception) -> None:
        super().__init__(f"rank {rank} raised {type(error).__name__}: {error}")
        self.rank, self.error = rank, error


class WouldHang(Exception):
    """The ranks disagree on which collective comes next."""


class _Abandoned(BaseException):
    """Unwinds a rank whose collective will never be answered."""


@dataclass
class _Request:
    mesh_dim: int
    tensor: torch.Tensor
    call: str


class _Rank:
    def __init__(self, number: int) -> None:
        self.request: _Request | None = None
        self.answer: Sequence[torch.Tensor] | None = None
        self.error: BaseException | None = None
        self.result: Any = None
        self._job: Callable[[], Any] | None = None
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name=f"rank {number}", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._closing and self._go.acquire() and self._job is not None:
            try:
                self.result = self._job()
            except BaseException as error:
                self.error = error
            self._job = None
            self._back.release()

    def start(self, job: Callable[[], Any]) -> None:
        self._job, self.error, self.result = job, None, None
        self.resume(None)

    def resume(self, answer: Sequence[torch.Tensor] | None) -> None:
        self.request, self.answer = None, answer
        self._go.release()
        self._back.acquire()

    def gather(self, mesh_dim: int, tensor: torch.Tensor, call: str) -> Sequence[torch.Tensor]:
        if not self._closing:
            self.request = _Request(mesh_dim, tensor.clone(), call)
            # The generators are the process's, and a rank may be in the middle of its own stream.
            gpus = [tensor.device] if tensor.is_cuda else []
            with torch.random.fork_rng(gpus):
                self._back.release()
                self._go.acquire()
        if self.answer is None or self._closing:
            raise _Abandoned
        return self.answer

    def close(self) -> None:
        self._closing = True
        self._go.release()
        self._thread.join()


def _surroundings(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Carries over to another thread what the caller's has set."""
    settings = ThreadSettings.current(device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # On a device's own autograd thread, one rank's collective would block all the others.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(settings.applied())
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
            yield

    return enter


class Simulator:
    """Its threads last until it is closed, since DTensor keeps its caches by thread."""

    def __init__(self, device: torch.device, mode: Callable[[], ThreadMode] | None = None) -> None:
        dispatcher.allow_fake_modes_on_threads()
        self._device, self.mode = device, mode
        self._surroundings = _surroundings(device)
        self._ranks: list[_Rank] = []

    def close(self) -> None:
        while self._ranks:
            self._ranks.pop().close()

    def run(self, shape: tuple[int, ...], work: Callable[[SimulatedMesh, Gather], _T]) -> list[_T]:
        """What `work` returns on each rank of a mesh. Raises RankFailed or WouldHang."""
        count = math.prod(shape)
        self._ranks += map(_Rank, range(len(self._ranks), count))
        ranks = self._ranks[:count]
        meshes = [simulation.simulated_mesh(self._device.type, shape, i) for i in range(count)]

        def job(number: int) -> _T:
            with (
                self._surroundings(),
                self.mode().active() if self.mode else contextlib.nullcontext(),
            ):
                return work(meshes[number], ranks[number].gather)

        lock = _one_at_a_time.setdefault(os.getpid(), threading.RLock())
        with lock, simulation.named_groups(meshes[0]):
            try:
                for number, rank in enumerate(ranks):
                    rank.start(functools.partial(contextvars.copy_context().run, job, number))
                    _raise_error(number, rank)
                while any(rank.request for rank in ranks):
                    _answer_one_group(ranks, meshes)
            except (RankFailed, WouldHang):
                for rank in ranks:
                    while rank.request:
                        rank.resume(None)
                raise
        return [rank.result for rank in ranks]


def _raise_error(number: int, rank: _Rank) -> None:
    if isinstance(rank.error, Exception):
        raise RankFailed(number, rank.error)
    if rank.error is not None:
        raise rank.error


def _answer_one_group(ranks: Sequence[_Rank], meshes: Sequence[SimulatedMesh]) -> None:
    disagreement = ""
    for first, rank in enumerate(ranks):
        if (request := rank.request) is None:
            continue
        shape, dim = meshes[first].shape, request.mesh_dim
        step = math.prod(shape[dim + 1 :])
        start = first - step * meshes[first].coordinate[dim]
        group = {n: ranks[n].request for n in range(start, start + step * shape[dim], step)}
        tensors = []
        for number, other in group.items():
            if other is not None and (other.mesh_dim, other.call) == (dim, request.call):
                tensors.append(other.tensor)
            elif not disagreement:
                instead = "has finished" if other is None else f"calls {other.call}"
                disagreement = f"rank {first} calls {request.call}, but rank {number} {instead}"
        if len(tensors) == len(group):
            for number in group:
                ranks[number].resume(tensors)
                _raise_error(number, ranks[number])
            return
    raise WouldHang(f"real ranks would hang or crash: {disagreement}")
