"""The layout of an optimizer's state for a DTensor parameter.

Each rank cuts its own shard into blocks of 256, so a step sends nothing. A block's scale is stored
once for each *granule* of it: a run of elements that no block and no shard can cut, on any number
of ranks. So `qmap[code] * scale` is an element's value whoever saved it, and the scales are a
DTensor that is sharded as the parameter is.

| Parameter, at Shard(0) | Granule | Scales |
| --- | --- | --- |
| [10, 512] | 256 | [10, 2] |
| [10, 96] | 32 | [10, 3] |
| [5000] | 1 | [5000] |
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from dtensor_rules._compat.dtensor import local_of, shard_of
from dtensor_rules._errors import ShardingError
from dtensor_rules.contrib.bitsandbytes._library import quantize_op

BLOCK = 256
# Stands in `absmax1` and `absmax2`. bitsandbytes alone then raises, and does not misread the state.
MARK = "in scales1 and scales2, for dtensor_rules.contrib.bitsandbytes"

State = dict[str, Any]


def moments(state: State) -> list[str]:
    """The suffixes of the keys of the 8-bit moments."""
    return [i for i in "12" if f"qmap{i}" in state]


def _granules(p: DTensor) -> tuple[int, int]:
    """The dim from which `p` is flattened into granules, and their size."""
    last, pieces = 0, 1
    for mesh_dim, placement in enumerate(p.placements):
        dim = getattr(placement, "dim", 0)
        last = max(last, dim)
        if dim == p.ndim - 1:
            pieces *= p.device_mesh.size(mesh_dim) * getattr(placement, "split_factor", 1)
    if last + 1 < p.ndim:
        return last + 1, math.gcd(math.prod(p.shape[last + 1 :]), BLOCK)
    if p.ndim < 2 or p.shape[-1] % pieces:
        return last, 1
    # Only here do the ranks matter. A scale for each element would cost more than 32-bit state.
    return last, math.gcd(p.shape[-1] // pieces, BLOCK)


def _like(p: DTensor, local: torch.Tensor, shape: Sequence[int]) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    mesh, placements = p.device_mesh, p.placements
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def zero_scales(p: DTensor) -> DTensor:
    dim, granule = _granules(p)
    local, whole = (
        [*it[:dim], math.prod(it[dim:]) // granule] for it in (local_of(p).shape, p.shape)
    )
    return _like(p, torch.zeros(local, dtype=torch.float32, device=p.device), whole)


def absmax_of(scales: DTensor, p: DTensor) -> torch.Tensor:
    """The scales of this rank's blocks, as the kernels take them."""
    return local_of(scales).view(-1)[:: BLOCK * scales.numel() // p.numel()].contiguous()


def store_absmax(scales: DTensor, p: DTensor, absmax: torch.Tensor) -> None:
    local = local_of(scales).view(-1)
    if (repeats := BLOCK * scales.numel() // p.numel()) > 1:
        absmax = absmax.repeat_interleave(repeats)[: local.numel()]
    local.copy_(absmax)


def _position(tensor: torch.Tensor) -> Any:
    if not isinstance(tensor, DTensor):
        return None
    mesh = tensor.device_mesh
    return tuple(mesh.shape), tuple(mesh.get_coordinate() or ()), tensor.placements


def _shard(name: str, saved: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that is whole, or is sharded as `p` is."""
    if isinstance(p, DTensor) and not isinstance(saved, DTensor):
        saved = distribute_tensor(saved, p.device_mesh, p.placements, src_data_rank=None)
    if _position(saved) != _position(p):
        raise ShardingError(
            f"load_state_dict: {name} is the shard of another rank, mesh or placement than its "
            "parameter's. Load what this rank saved, or reshard with torch.distributed.checkpoint."
        )
    return shard_of(saved).contiguous()


def _scale_per_element(state: State, i: str, p: torch.Tensor) -> torch.Tensor:
    """Flat, for this rank's shard."""
    saved: Any
    # A plain `absmax` wins: set_optimizer_state_dict leaves the keys that a checkpoint lacks.
    if isinstance(absmax := state.get(f"absmax{i}"), torch.Tensor):
        saved, run = absmax, BLOCK
    elif (saved := state.get(f"scales{i}")) is not None:
        run = p.numel() // saved.numel()
    else:
        raise ShardingError(
            f"load_state_dict: scales{i} is missing from 8-bit state that was saved for a DTensor. "
            "Load it into DTensor parameters, or pass the full state dict."
        )
    if isinstance(saved, DTensor):
        return _shard(f"scales{i}", saved, p).repeat_interleave(run)
    whole = saved.repeat_interleave(run)[: p.numel()].view(p.shape)
    return _shard(f"scales{i}", whole, p).view(-1)


def _reblock(codes: torch.Tensor, scales: torch.Tensor, qmap: torch.Tensor) -> Any:
    """Codes and `absmax` for this shard's blocks. They are rounded anew only if those changed."""
    absmax = scales[::BLOCK].contiguous()
    if torch.equal(absmax.repeat_interleave(BLOCK)[: scales.numel()], scales):
        return codes, absmax
    return quantize_op(qmap[codes.int()] * scales.view(codes.shape), qmap, BLOCK)


def adopt(state: State, p: torch.Tensor) -> None:
    """Puts state that was loaded, from one process or from any ranks, into the layout for `p`."""
    for i in "12":
        if (saved := state.get(name := f"state{i}")) is None:
            continue
        if saved.shape != p.shape:
            raise ShardingError(
                f"load_state_dict: {name} has shape {list(saved.shape)}, but its parameter has "
                f"{list(p.shape)}. Load the state of the same model and optimizer."
            )
        local = _shard(name, saved, p)
        if i in moments(state):
            local, absmax = _reblock(local, _scale_per_element(state, i, p), state[f"qmap{i}"])
            if isinstance(p, DTensor):
                state[f"absmax{i}"], state[f"scales{i}"] = MARK, zero_scales(p)
                store_absmax(state[f"scales{i}"], p, absmax)
            else:
                state[f"absmax{i}"] = absmax
                state.pop(f"scales{i}", None)
        state[name] = _like(p, local, p.shape) if isinstance(p, DTensor) else local
