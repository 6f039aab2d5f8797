"""Tensor parallelism for a Linear whose output packs gate and up.

The parameters are Shard(0), because torch.distributed.checkpoint and FSDP2 take a shard for one
range of rows. Each call regroups the pieces, here for 3 ranks:

    rank     0       1       2
    holds    g0 g1   g2 u0   u1 u2
    returns  g0 u0   g1 u1   g2 u2
"""

import functools
import math
import types
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ParallelStyle
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from dtensor_rules._compat.dtensor import StridedShard
from dtensor_rules._compat.exchange import exchange_rows


def _regroup(local: Tensor, dim: int, mesh: DeviceMesh) -> Tensor:
    """From this rank's range of `dim` to its piece of each half. Piece p goes to rank p % ranks."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if ranks == 1:
        return local
    targets = [2 * rank % ranks, (2 * rank + 1) % ranks]
    sources = [rank // 2, (rank + ranks) // 2]
    pieces = local.unflatten(dim, (2, -1)).movedim(dim, 0)
    if targets[0] > targets[1]:  # an all-to-all sends in the order of the ranks
        pieces = pieces.flip(0)
    sent = [int(other in targets) for other in range(ranks)]
    received = [int(other in sources) for other in range(ranks)]
    return exchange_rows(pieces, sent, received, mesh).movedim(0, dim).flatten(dim, dim + 1)


def _local_rows(parameter: Tensor, mesh: DeviceMesh) -> Tensor:
    assert isinstance(parameter, DTensor)
    if parameter.placements != (Shard(0),):  # load_state_dict(assign=True) keeps what it is given
        parameter = parameter.redistribute(mesh, [Shard(0)])
    return parameter.to_local()


def _project(linear: torch.nn.Linear, x: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's gate and up columns, for a local `x` that is the same on all ranks."""
    weight = _local_rows(linear.weight, mesh)
    bias = None if linear.bias is None else _local_rows(linear.bias, mesh)
    # For each column, the output has a number per token and the weight one per input feature.
    if math.prod(x.shape[:-1]) <= linear.in_features:
        return _regroup(F.linear(x, weight, bias), x.ndim - 1, mesh)
    return F.linear(x, _regroup(weight, 0, mesh), None if bias is None else _regroup(bias, 0, mesh))


@functools.cache
def _accept_strided_optimizer_state() -> None:
    """Optimizer state dicts of release 0.1.0 hold this layer's moments as _StridedShard.

    Optimizer.load_state_dict keeps that placement, and a fused step would then update a copy.
    """
    halves = StridedShard(0, split_factor=2)
    seen: WeakKeyDictionary[Optimizer, object] = WeakKeyDictionary()

    def to_rows(optimizer: Optimizer, *_: object) -> None:
        # Each load makes a new `state`.
        if torch.compiler.is_compiling() or seen.get(optimizer) is optimizer.state:
            return
        seen[optimizer] = optimizer.state
        for parameter, moments in optimizer.state.items():
            if isinstance(parameter, DTensor) and parameter.placements[-1] == Shard(0):
                mesh, rows = parameter.device_mesh, parameter.placements
                for key, moment in moments.items():
                    if isinstance(moment, DTensor) and moment.placements[-1] == halves:
                        whole = moment.full_tensor()
                        moments[key] = distribute_tensor(whole, mesh, rows, src_data_rank=None)

    register_optimizer_step_pre_hook(to_rows)


class PackedColwiseParallel(ParallelStyle):
    """``ColwiseParallel`` for a Linear that gives gate and up at once, as ``swiglu_packed`` takes.

    Each rank gets the same columns of both halves. The parameters are sharded, saved and loaded as
    ``ColwiseParallel``'s are, and ``input_layouts`` and ``use_local_output`` mean the same.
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
        for name, whole in list(module.named_parameters(recurse=False)):
            rows = distribute_tensor(
                whole, device_mesh, [Shard(0)], src_data_rank=self.src_data_rank
            )
            module.register_parameter(name, torch.nn.Parameter(rows, whole.requires_grad))
        _accept_strided_optimizer_state()
        layouts, local_output = self.input_layouts, self.use_local_output

        def forward(linear: torch.nn.Linear, x: Tensor) -> Tensor:
            if not isinstance(x, DTensor):
                x = DTensor.from_local(x, device_mesh, layouts, run_check=False)
            x = x.redistribute(device_mesh, [Replicate()]).to_local(grad_placements=[Partial()])
            out = _project(linear, x, device_mesh)
            if local_output:
                return out
            halves = [StridedShard(out.ndim - 1, split_factor=2)]
            return DTensor.from_local(out, device_mesh, halves, run_check=False)

        module.forward = types.MethodType(forward, module)  # type: ignore[method-assign]
        return module
