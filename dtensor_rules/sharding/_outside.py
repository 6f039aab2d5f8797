"""Results on a rank outside the mesh. As with DTensor's own ops, they have a shape and no data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules._compat import dtensor
from dtensor_rules._compat.dtensor import Spec
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._checked_rule import UNLISTED
from dtensor_rules.sharding._layouts import spec_for
from dtensor_rules.sharding._operands import NOT_IN_LIST
from dtensor_rules.sharding._planned import PlannedCall


def _without_data(spec: Spec, device: torch.device) -> DTensor:
    assert spec.tensor_meta is not None
    local = torch.zeros((0,) if spec.shape else (), dtype=spec.tensor_meta.dtype, device=device)
    return dtensor.make_dtensor(local, spec)


class _Outside(torch.autograd.Function):
    """Lets backward run here as it does inside the mesh."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.specs = [dtensor.spec_of(t) if isinstance(t, DTensor) else None for t in tensors]
        return _without_data(spec, tensors[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, *(spec and _without_data(spec, gradient.device) for spec in ctx.specs)


def result(
    planned: PlannedCall,
    tensors: Sequence[torch.Tensor],
    whole: Any,
    index: int,
    element: int,
) -> Any:
    """A DTensor like the meta tensor `whole`, placed as that result is inside the mesh."""
    if not isinstance(whole, torch.Tensor) or index == UNLISTED:
        return None if isinstance(whole, torch.Tensor) else whole
    mesh, floating = planned.mesh_of(element), whole.is_floating_point()
    layout = planned.plan.result(index, element, None, mesh.coordinate, floating).destination
    spec = spec_for(mesh.device_mesh, layout, whole.shape, whole)
    if not any(operand.derives_gradient for operand in planned.operands):
        return _without_data(spec, tensors[0].device)
    made: torch.Tensor = _Outside.apply(spec, *tensors)
    return made


def guess(planned: PlannedCall, index: int, is_list: bool) -> Any:
    """Meta tensors for a result of a kernel that cannot be asked.

    A rule tells neither dtypes nor the sizes of `_`. They come from the first operand that would
    fit the result.
    """
    plan = planned.plan
    if planned.rule.combines[index] == "last" and not plan.wants_states:
        return None

    def one(element: int) -> torch.Tensor:
        mesh = planned.mesh_of(element)
        for i, operand in enumerate(planned.operands):
            if planned.rule.zipped and operand.index != element:
                continue
            local = plan.kernel_shape(i, mesh.coordinate)
            try:
                shape = plan.result(index, element, local, mesh.coordinate).shape
            except ShardingError:
                continue
            return torch.empty(shape, dtype=operand.dtype, device="meta")
        shape = plan.result(index, element, None, mesh.coordinate).shape
        return torch.empty(shape, dtype=planned.operands[0].dtype, device="meta")

    return list(map(one, range(plan.problem_count))) if is_list else one(NOT_IN_LIST)
