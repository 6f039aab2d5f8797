"""What it takes to make DTensor believe that a thread is a rank."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _MaskPartial
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from dtensor_rules._compat.operators import OpOverload

__all__ = ["tree_map"]

# Tensors whose own handlers may communicate.
WRAPPERS = (DTensor, AsyncCollectiveTensor)
_GROUP_PREFIX = "dtensor_rules.simulated."
REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}

# Takes a mesh dim, a tensor and what all the ranks must agree on. Returns the tensors of them all.
Gather = Callable[[int, torch.Tensor, str], Sequence[torch.Tensor]]


class CannotSimulate(NotImplementedError):
    """A collective on a real process group, or of a kind that no rule's program uses."""


class SimulatedMesh(DeviceMesh):
    """A mesh as one of its ranks sees it. It needs no process group, and equals no other mesh."""

    def __init__(self, device_type: str, shape: Sequence[int], rank: int) -> None:
        ranks = torch.arange(math.prod(shape), device="cpu").view(*shape)
        super().__init__(device_type, ranks, _init_backend=False, _rank=rank)
        # It is part of the hash, and so keeps apart what DTensor caches for each rank.
        self._thread_id = -1 - rank
        self.group_names = [f"{_GROUP_PREFIX}{size}.{dim}" for dim, size in enumerate(shape)]
        self._dim_group_names: Any = self.group_names
        self.coordinate = tuple(self.get_coordinate() or ())

    def get_rank(self) -> int:
        return self._rank

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return self.coordinate[int(mesh_dim or 0)]


@functools.lru_cache(1024)
def simulated_mesh(device_type: str, shape: tuple[int, ...], rank: int) -> SimulatedMesh:
    return SimulatedMesh(device_type, shape, rank)


@contextlib.contextmanager
def named_groups(mesh: SimulatedMesh) -> Iterator[None]:
    """Functional collectives look up a group's size before they reach the dispatcher."""
    group: Any = dist.ProcessGroup
    names: list[Any] = mesh.group_names
    groups = [group(0, size) for size in mesh.shape]  # the registry does not keep them alive
    with contextlib.ExitStack() as stack:
        for name, named in zip(names, groups, strict=True):
            _register_process_group(name, named)
            stack.callback(_unregister_process_group, name)
        yield


def is_communication(op: OpOverload) -> bool:
    local = op._opname in ("wait_tensor", "_wrap_tensor_autograd")
    return not local and (op.namespace in ("c10d", "_c10d_functional") or _is_all_to_all(op))


def _is_all_to_all(op: OpOverload) -> bool:
    return (op.namespace, op._opname) == ("_dtensor", "shard_dim_alltoall")


def _reduce(tensors: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    total = functools.reduce(REDUCTIONS[op.lower()], tensors)
    return total / len(tensors) if op.lower() == "avg" else total.clone()


def _exchange(
    tensor: torch.Tensor,
    received: Sequence[int],
    sent: Sequence[int],
    mesh_dim: int,
    mesh: SimulatedMesh,
    gather: Gather,
) -> torch.Tensor:
    """The ranks must agree on how many rows each one sends to each other."""
    call, own = (
        f"all_to_all_single({tuple(tensor.shape[1:])}, {tensor.dtype})",
        mesh.coordinate[mesh_dim],
    )
    counts = [row.tolist() for row in gather(mesh_dim, torch.tensor(sent, device="cpu"), call)]
    tensors = gather(mesh_dim, tensor, call)
    if (offered := [row[own] for row in counts]) != list(received):
        raise RuntimeError(f"all_to_all expects {list(received)} rows, but is sent {offered}")
    return torch.cat([rows.split(row)[own] for rows, row in zip(tensors, counts, strict=True)])


def communicate(
    op: OpOverload, args: Sequence[Any], mesh: SimulatedMesh, gather: Gather
) -> torch.Tensor:
    """The result of a functional collective on this rank."""
    name, tensor, *options, group = op._opname, *args
    known = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
    if group not in mesh.group_names or not (name in known or _is_all_to_all(op)):
        raise CannotSimulate(f"simulated ranks cannot run {op.name()}")
    mesh_dim = mesh.group_names.index(group)
    if name == "all_to_all_single":
        return _exchange(tensor, options[0], options[1], mesh_dim, mesh, gather)
    call = f"{name}({', '.join(map(str, (tuple(tensor.shape), tensor.dtype, *options)))})"
    tensors = gather(mesh_dim, tensor, call)

    def mine(whole: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return whole.chunk(len(tensors), dim)[mesh.coordinate[mesh_dim]]

    if name == "all_reduce":
        return _reduce(tensors, options[0])
    if name == "all_gather_into_tensor":
        return torch.cat([torch.atleast_1d(part) for part in tensors])
    if name == "reduce_scatter_tensor":
        return _reduce(list(map(mine, tensors)), options[0])
    return mine(torch.cat(list(tensors), options[0]), options[1]).contiguous()


class ThreadMode(TorchDispatchMode):
    """A mode for one thread. `with mode` would also set globals, which threads would garble."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saying yes imports it

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        torch._C._pop_torch_dispatch_stack(None)
        try:
            yield
        finally:
            torch._C._push_on_torch_dispatch_stack(self)


class CollectiveMode(ThreadMode):
    """Answers the collectives of one simulated rank."""

    def __init__(self, mesh: SimulatedMesh, gather: Gather) -> None:
        super().__init__()
        self._mesh, self._gather = mesh, gather

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, WRAPPERS) for kind in types):
            return NotImplemented
        if is_communication(op):
            return communicate(op, args, self._mesh, self._gather)
        return op(*args, **(kwargs or {}))


def without_modes() -> contextlib.AbstractContextManager[Any]:
    hidden: contextlib.AbstractContextManager[Any] = _disable_current_modes()
    return hidden


def outside_modes() -> contextlib.AbstractContextManager[Any]:
    """For plain tensors. Unlike `without_modes`, it sets nothing that threads share."""
    outside: contextlib.AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return outside


def unseen_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Without history, and without the cost of passing through a mode."""
    with outside_modes():
        return tensor.detach().clone()


@contextlib.contextmanager
def keeping_masks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """The masked Partial of a vocabulary-parallel embedding forgets its mask once it is reduced."""
    placements: Any = [it for t in tensors if isinstance(t, DTensor) for it in t.placements]
    masks = [it.mask_buffer for it in placements if isinstance(it, _MaskPartial)]
    saved = [(mask, mask.data, mask.refcount) for mask in masks]
    try:
        yield
    finally:
        for mask, data, count in saved:
            mask.data, mask.refcount = data, count


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_backend(
    op: OpOverload, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls the op's kernel, so that an active mode sees the ops which that calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
