"""Ops that the notation cannot describe, and that DTensor's own operations can run."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from dtensor_rules._compat import dtensor, operators
from dtensor_rules._compat.dispatcher import pytree
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._errors import ShardingError
from dtensor_rules.contrib.aten._offer import lacking

_aten = torch.ops.aten


def _on_replicas(
    cls: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For results whose number of dims depends on the device or the data, and for lists of tensors
    that differ in it.
    """
    tensors = [it for it in pytree.tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    meshes = {it.device_mesh for it in tensors if isinstance(it, DTensor)}
    plain = any(it.ndim and not isinstance(it, DTensor) for it in tensors)
    if len(meshes) > 1 or (plain and not dtensor.allows_plain_tensors()):
        raise ShardingError(
            f"{op.name()}: it got plain tensors beside DTensors, or several meshes. "
            "Make all its tensors DTensors of one mesh."
        )
    (mesh,) = meshes
    if mesh.get_coordinate() is None:
        raise ShardingError(
            f"{op.name()}: this rank is outside the mesh, where the results' shapes are unknown. "
            "Call it on the ranks of the mesh alone."
        )
    with torch.no_grad():
        args, kwargs = pytree.tree_map_only(
            DTensor, lambda it: it.detach().full_tensor(), (args, kwargs)
        )
        replicated = [Replicate()] * mesh.ndim
        return pytree.tree_map_only(
            torch.Tensor, lambda it: DTensor.from_local(it, mesh, replicated), op(*args, **kwargs)
        )


for _op in lacking(
    "linalg_lstsq block_diag _chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate"
):
    operators.set_dtensor_entry(_op, _on_replicas)


def _view_in_place(
    view: OpOverload,
    cls: type,
    op: OpOverload,
    types: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    dtensor.become(args[0], view(*args, **kwargs))
    return args[0]


for _name, _view in (
    ("t_", _aten.t.default),
    ("transpose_", _aten.transpose.int),
    ("unsqueeze_", _aten.unsqueeze.default),
):
    for _op in lacking(_name):
        operators.set_dtensor_entry(_op, functools.partial(_view_in_place, _view))
