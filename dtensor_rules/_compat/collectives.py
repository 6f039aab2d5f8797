"""Torch's functional collectives along one mesh dim, waited for. They are traceable."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

_ops = torch.ops._c10d_functional


def _group(mesh: DeviceMesh, mesh_dim: int) -> Any:
    return mesh._dim_group_names[mesh_dim]


def _wait(tensor: torch.Tensor) -> torch.Tensor:
    done: torch.Tensor = _ops.wait_tensor.default(tensor)
    return done


def all_reduce(tensor: torch.Tensor, op: str, mesh: DeviceMesh, mesh_dim: int) -> torch.Tensor:
    return _wait(_ops.all_reduce.default(tensor, op, _group(mesh, mesh_dim)))


def all_gather(flat: torch.Tensor, mesh: DeviceMesh, mesh_dim: int) -> torch.Tensor:
    ranks = mesh.size(mesh_dim)
    return _wait(_ops.all_gather_into_tensor.default(flat, ranks, _group(mesh, mesh_dim)))


def reduce_scatter(flat: torch.Tensor, op: str, mesh: DeviceMesh, mesh_dim: int) -> torch.Tensor:
    ranks = mesh.size(mesh_dim)
    return _wait(_ops.reduce_scatter_tensor.default(flat, op, ranks, _group(mesh, mesh_dim)))


def all_to_all(stacked: torch.Tensor, mesh: DeviceMesh, mesh_dim: int) -> torch.Tensor:
    ones = [1] * mesh.size(mesh_dim)
    return _wait(_ops.all_to_all_single.default(stacked, ones, ones, _group(mesh, mesh_dim)))
