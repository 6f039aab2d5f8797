"""A rank's process group and meshes, which outlive single tests."""

import math
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

T = TypeVar("T")


def choose_backend(wanted: str, local_ranks: int) -> str:
    if wanted == "gloo":
        return wanted
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if wanted == "nccl" and gpus < local_ranks:
        raise pytest.UsageError(
            f"--distributed-backend=nccl needs a GPU for each of {local_ranks} ranks, found {gpus}"
        )
    return "nccl" if gpus >= local_ranks else "gloo"


class World:
    def __init__(self, config: pytest.Config) -> None:
        self._backend = choose_backend(
            config.getoption("distributed_backend"), int(os.environ["LOCAL_WORLD_SIZE"])
        )
        self.device = torch.device("cpu")
        if self._backend == "nccl":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        store, self.rank, self.size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"dtensor_rules/{attempt}", store)
        self._groups_made = 0
        self._meshes: dict[tuple[object, ...], DeviceMesh] = {}

    def prepare_test(self) -> None:
        """Gives each test a process group, even if the last destroyed it, and equal seeds."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            self._meshes.clear()
            self._groups_made += 1
            store = dist.PrefixStore(f"group{self._groups_made}", self.store)
            dist.init_process_group(
                self._backend, store=store, rank=self.rank, world_size=self.size
            )
        torch.manual_seed(0)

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
