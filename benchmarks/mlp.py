"""A tensor-parallel SwiGLU MLP, under a rule and written by hand on plain tensors and c10d."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor

RULE = "x[... _], gate[f _], up[f _], down[_ f] -> sum[... _]; keep gate, up, down"
# Where torch has the newer names, the older ones warn on each call, which would be timed too.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def gather(shard: Tensor) -> Tensor:
    whole = shard.new_empty(shard.shape[0] * dist.get_world_size(), *shard.shape[1:])
    _all_gather(whole, shard.contiguous())
    return whole


def scatter(term: Tensor) -> Tensor:
    shard = term.new_empty(term.shape[0] // dist.get_world_size(), *term.shape[1:])
    _reduce_scatter(shard, term.contiguous())
    return shard


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        return gather(shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return scatter(gradient)


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor) -> Tensor:
        return scatter(term)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gather(gradient)


def placed(shape: tuple[int, int], mesh: DeviceMesh, placement: Placement) -> DTensor:
    whole = torch.randn(shape, device=mesh.device_type) / shape[1] ** 0.5
    return distribute_tensor(whole, mesh, [placement], src_data_rank=None).requires_grad_()


def weights(width: int, hidden: int, mesh: DeviceMesh) -> list[DTensor]:
    columns = [placed((hidden, width), mesh, Shard(0)) for _ in range(2)]
    return [*columns, placed((width, hidden), mesh, Shard(1))]


def shards(tensors: list[DTensor]) -> list[Tensor]:
    return [tensor.to_local().detach().requires_grad_() for tensor in tensors]
