"""Tensor parallelism for a Linear whose output packs several pieces, such as gate and up."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from dtensor_rules._compat.dtensor import StridedShard
from dtensor_rules.sharding import wrap


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


_sharded_project = wrap(
    _project,
    "x[... _], weight[(2 f) _], bias[(2 f)] -> [... (2 f)]; keep weight",
    mutates=(),
)


class PackedColwiseParallel(ParallelStyle):
    """``ColwiseParallel`` for a Linear that gives gate and up at once, as ``swiglu_packed`` takes.

    Each rank gets the same columns of both halves. ``input_layouts`` and ``use_local_output`` mean
    what they do for ``ColwiseParallel``.
    """

    def __init__(
        self, *, input_layouts: Placement | None = None, use_local_output: bool = True
    ) -> None:
        super().__init__()
        self.input_layouts = (input_layouts or Replicate(),)
        self.use_local_output = use_local_output

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if type(module).forward is not torch.nn.Linear.forward:
            raise TypeError(
                f"PackedColwiseParallel: the module is a {type(module).__name__}. "
                "Apply the style to the packed torch.nn.Linear."
            )
        assert isinstance(module, torch.nn.Linear)
        if module.out_features % (2 * device_mesh.size()):
            raise ValueError(
                f"PackedColwiseParallel: out_features is {module.out_features}, so "
                f"{device_mesh.size()} ranks cannot have equal parts of both halves. Make it a "
                f"multiple of {2 * device_mesh.size()}."
            )
        halves = [StridedShard(0, split_factor=2)]
        for name, whole in list(module.named_parameters(recurse=False)):
            shard = distribute_tensor(whole, device_mesh, halves, src_data_rank=self.src_data_rank)
            module.register_parameter(name, torch.nn.Parameter(shard, whole.requires_grad))
        layouts, local_output = self.input_layouts, self.use_local_output

        def forward(linear: torch.nn.Linear, x: Tensor) -> Tensor:
            if not isinstance(x, DTensor):
                x = DTensor.from_local(x, device_mesh, layouts, run_check=False)
            x = x.redistribute(placements=[Replicate()])
            out: DTensor = _sharded_project(x, linear.weight, linear.bias)
            return out.to_local() if local_output else out

        module.forward = types.MethodType(forward, module)  # type: ignore[method-assign]
        module.register_state_dict_post_hook(_save_as_ranges)
        module.register_load_state_dict_pre_hook(_load_as_halves)
        return module


def _sharded_parameters(module: torch.nn.Module, prefix: str) -> dict[str, DTensor]:
    found: dict[str, DTensor] = {}
    for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
        assert isinstance(parameter, DTensor)
        if sum(getattr(placement, "dim", None) == 0 for placement in parameter.placements) > 1:
            raise RuntimeError(
                f"PackedColwiseParallel: FSDP shards the packed dim of {name} again, and the "
                "placements that it states for that are wrong. Give fully_shard a "
                "shard_placement_fn that returns Shard(1) for this weight, and use no bias."
            )
        found[name] = parameter
    return found


@torch.no_grad()
def _whole(tensor: DTensor) -> Tensor:
    return tensor.full_tensor().detach()


# torch.distributed.checkpoint takes every shard for one range of rows, so it would mix the halves.
def _save_as_ranges(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in _sharded_parameters(module, prefix).items():
        ranges = [Shard(0) if isinstance(p, StridedShard) else p for p in parameter.placements]
        whole = _whole(parameter)
        state[name] = distribute_tensor(whole, parameter.device_mesh, ranges, src_data_rank=None)


def _load_as_halves(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in _sharded_parameters(module, prefix).items():
        given = state.get(name)
        if isinstance(given, DTensor) and given.placements != parameter.placements:
            state[name] = distribute_tensor(
                _whole(given),
                parameter.device_mesh,
                parameter.placements,
                src_data_rank=None,
            )
