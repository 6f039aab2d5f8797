"""The processes of a run: their devices, their process group, and errors that they share."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import dtensor_rules as dr

T = TypeVar("T")


class UsageError(Exception):
    """Something that the user can put right. It is raised on every rank."""


def usable_gpus() -> int:
    """The number of GPUs, or 0 if dtensor_rules was built without its CUDA kernels."""
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return 0
    probe = torch.zeros(1, device="cuda")
    try:
        dr.ops.add(probe, probe)
    except NotImplementedError:
        return 0
    return torch.cuda.device_count()


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.device_count() >= ranks_on_node():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        if usable_gpus():
            return device
    if wanted == "cuda":
        raise UsageError(
            f"--device cuda needs a GPU for each of this node's {ranks_on_node()} ranks (found "
            f"{torch.cuda.device_count()}) and a build of dtensor_rules with its CUDA kernels"
        )
    return torch.device("cpu")


def run(work: Callable[[torch.device], object], wanted_device: str) -> None:
    """Joins torchrun's job, or makes a job of one when started without torchrun."""
    # On a 2-D mesh DTensor warns whenever it gathers a tensor in two steps.
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    status = 0
    try:
        device = _choose_device(wanted_device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        work(device)
    except UsageError as error:
        status = 1
        if os.environ.get("LOCAL_RANK", "0") == "0" or not dist.is_initialized():
            print(f"{os.path.basename(sys.argv[0])}: error: {error}", file=sys.stderr, flush=True)
    # Not after another exception: the other ranks may be in a collective, which would block this.
    if dist.is_initialized():
        dist.barrier()  # torchrun stops all ranks as soon as one exits
        dist.destroy_process_group()
    sys.exit(status)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor that may be sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gather(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_every_rank(action: Callable[[], T]) -> T:
    """Runs `action`. A UsageError on any rank, say a file missing on one node, stops them all."""
    problem = None
    try:
        result = action()
    except UsageError as error:
        problem = str(error)
    problems = gather(problem)
    for rank, text in enumerate(problems):
        if text is not None:
            raise UsageError(text if len(set(problems)) == 1 else f"{text} (on rank {rank})")
    return result
