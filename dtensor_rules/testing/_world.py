"""A rank's process group and meshes, which outlive single tests."""

import math
import os
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from dtensor_rules import _C
from dtensor_rules.testing._shared_gpu import gather_through_host

T = TypeVar("T")
DESCRIPTIONS = {
    "gloo": "gloo, on the CPU",
    "nccl": "NCCL, with a GPU for each rank",
    "gloo-cuda": "gloo, with ranks sharing GPUs",
}


def choose_backend(wanted: str, local_ranks: int) -> str:
    """A key of DESCRIPTIONS, for one of the marker's backends."""
    if wanted == "gloo" or (wanted == "auto" and not _C.with_cuda):
        return "gloo"
    gpus = torch.cuda.device_count()
    if gpus >= local_ranks and dist.is_nccl_available():
        return "nccl"
    if wanted == "auto":
        return "gloo"
    if wanted == "cuda" and gpus:
        return "gloo-cuda"
    needs = f" for each of {local_ranks} ranks, and a torch with NCCL" if wanted == "nccl" else ""
    raise pytest.UsageError(f"the backend {wanted} needs a GPU{needs}: found {gpus} GPUs")


class World:
    def __init__(self, config: pytest.Config) -> None:
        self.local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self.backend = choose_backend(config.getoption("distributed_backend"), self.local_ranks)
        self.device = torch.device("cpu")
        if self.backend != "gloo":
            index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            self.device = torch.device("cuda", index)
        self._gathers = gather_through_host("CUDA") if self.backend == "gloo-cuda" else None
        store, self.rank, self.size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"dtensor_rules/{attempt}", store)
        self._groups_made = 0
        self._meshes: dict[tuple[object, ...], DeviceMesh] = {}
        config.pluginmanager.register(self, "dtensor_rules.world")

    def prepare_test(self) -> None:
        """Gives each test a process group, even if the last destroyed it, and equal seeds."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            self._meshes.clear()
            self._groups_made += 1
            store = dist.PrefixStore(f"group{self._groups_made}", self.store)
            backend = "nccl" if self.backend == "nccl" else "gloo"
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        torch.manual_seed(0)

    def _synchronize(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize(self.device if self.device.type == "cuda" else None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """A kernel's error shows only when the GPU is waited for, and belongs to this test."""
        yield
        self._synchronize()

    def lost_gpu(self) -> bool:
        """After a device assertion or a bad access, every CUDA call of the process raises."""
        try:
            self._synchronize()
        except RuntimeError:
            return True
        return False

    def mesh(self, shape: int | Sequence[int], names: Sequence[str] | None = None) -> DeviceMesh:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        names = None if names is None else tuple(names)
        if math.prod(shape) != self.size:
            raise ValueError(
                f"make_mesh: shape {shape} holds {math.prod(shape)} ranks, but world_size is "
                f"{self.size}. For fewer ranks, slice a named mesh."
            )
        if (shape, names) not in self._meshes:
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
            self._meshes[shape, names] = mesh
        return self._meshes[shape, names]

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def close(self) -> None:
        self._meshes.clear()
        if dist.is_initialized():
            dist.destroy_process_group()
        if self._gathers:
            self._gathers.remove()
