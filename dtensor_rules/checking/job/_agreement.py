"""Lets real ranks learn what only some of them have seen, so that all raise or none does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, simulation
from dtensor_rules.sharding.internals import PlannedCall

Meshes = Sequence[_C.LocalMesh]


class SomeRaised(Exception):
    """Raised on all ranks. Its cause is this rank's own error, if it had one."""


def peers_of(planned: PlannedCall) -> Meshes:
    """The ranks that make the call together. Under `local`, others may have unrelated data."""
    if planned.splits is None:
        return planned.meshes
    mesh, dims = planned.mesh, planned.spanned_dims
    facts = mesh.shape, mesh.coordinate, mesh.names, dtensor.group_names(mesh.device_mesh)
    shape, coordinate, names, groups = ([values[dim] for dim in dims] for values in facts)
    return [_C.LocalMesh(mesh.device_mesh, shape, coordinate, names, groups, True)]  # type: ignore[arg-type]


def agree(values: Sequence[int], meshes: Meshes) -> list[int]:
    """The largest of each over the meshes of a call."""
    device = meshes[0].device_mesh.device_type  # NCCL takes no CPU tensor
    largest = torch.tensor(values, dtype=torch.int64, device=device)
    for mesh in meshes:
        for mesh_dim in range(len(mesh.shape)):
            largest = _C.Peers(mesh).all_reduce(largest, _C.Pending.max, mesh_dim)
    agreed: list[int] = largest.tolist()
    return agreed


def spread(text: str, meshes: Meshes) -> str:
    """The text of the last rank that has one, if any has."""
    number = dist.get_rank()
    data = list(text.encode(errors="replace"))
    speaker, length = agree([number if data else -1, len(data)], meshes)
    if not length:
        return ""
    mine = data if number == speaker else []
    return bytes(agree(mine + [0] * (length - len(mine)), meshes)).rstrip(b"\0").decode()


def together(planned: PlannedCall, call: Callable[[], Any]) -> Any:
    """Makes the planned call. If it raises on some ranks, the others raise too.

    Where the others may wait in a collective of the call, a rank cannot tell them: it raises alone.
    """
    if planned.program.runs_collective or planned.program.communicates_after_kernel:
        return call()
    results, error, text = None, None, ""
    try:
        results = call()
    except Exception as caught:
        error, text = caught, f"rank {dist.get_rank()} raised {type(caught).__name__}: {caught}"
    with simulation.without_modes():
        failed, spared = agree([error is not None, error is None], peers_of(planned))
        text = spread(text, peers_of(planned)) if failed else ""
    if not failed:
        return results
    # Our errors name their own cure, and activation checkpointing ends a rerun with one of its own.
    if error is not None and not spared and type(error).__module__ != "builtins":
        raise error
    raise SomeRaised(text) from error
