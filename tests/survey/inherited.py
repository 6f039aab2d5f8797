"""Alone, one step of the model. Under torchrun, the same on DTensors, given a file of rules."""

import runpy
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tests.survey import kernels


def step(model, batch):
    loss = model(*batch)
    loss.backward()
    ids = batch[0]
    found = [loss, model.counts, ids[ids > 4], *(it.grad for it in model.parameters())]
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in found]


def build():
    torch.manual_seed(0)
    return kernels.Model().double()


def compare(mesh):
    # Neither size is that of the survey, and the length does not split evenly.
    batch = kernels.batch(rows=6, length=7)
    expected = step(build(), batch)
    for dim in (0, 1):
        shards = [distribute_tensor(it, mesh, [Shard(dim)]) for it in batch]
        torch.testing.assert_close(step(distribute_module(build(), mesh), shards), expected)
    x = distribute_tensor(torch.randn(6, 7, 12), mesh, [Shard(0)])
    weight = distribute_tensor(torch.randn(12), mesh)
    order = distribute_tensor(torch.tensor([2, 0]), mesh)
    with CommDebugMode() as sent:
        y = kernels.glu(kernels.softplus(kernels.Scale.apply(kernels.norm(x, weight, 0.1), weight)))
        y = kernels.running_sum(kernels.center(y, False), -2)[:, order]
    assert sent.get_total_counts() == 0 and y.placements == (Shard(0),)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        step(build(), kernels.batch())
        torch.ones(4, 4)[:, torch.tensor([1])]
    else:
        runpy.run_path(sys.argv[1])
        compare(init_device_mesh("cpu", (2,)))
        dist.destroy_process_group()
