"""Results on a rank outside the mesh. As with DTensor's own ops, they have a shape and no data."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._compat.dtensor import Spec
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._layouts import spec_for
from dtensor_rules.sharding._route import Route


def empty_shard(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((0,) if shape else (), dtype=dtype, device=device)


def spec_like(route: Route, whole: torch.Tensor, index: int, element: int) -> Spec:
    layout = route.plan.result(index, element, None, route.ranks.coordinate).layout
    return spec_for(route.bare_spec(layout), whole.shape, whole)


def absent(spec: Spec, device: torch.device) -> DTensor:
    assert spec.tensor_meta is not None
    return dtensor.make_dtensor(empty_shard(spec.shape, spec.tensor_meta.dtype, device), spec)


def guess(route: Route, index: int, element: int) -> torch.Tensor:
    """A meta tensor for a result of a kernel that cannot be asked.

    A rule tells neither dtypes nor the sizes of `_`. They come from the first operand that would
    fit the result.
    """
    plan, ranks = route.plan, route.ranks
    for i, operand in enumerate(route.operands):
        if route.rule.parsed.zip and operand.index != element:
            continue
        local = _C.local_shape(operand.shape, plan.operand(i).layout, ranks.shape, ranks.coordinate)
        try:
            shape = plan.result(index, element, local, ranks.coordinate).shape
        except ShardingError:
            continue
        return torch.empty(shape, dtype=operand.dtype, device="meta")
    shape = plan.result(index, element, None, ranks.coordinate).shape
    return torch.empty(shape, dtype=route.operands[0].dtype, device="meta")
