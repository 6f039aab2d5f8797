from collections.abc import Callable

import torch

from dtensor_rules.sharding import register

_swiglu: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.swiglu.default


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """``silu(gate) * up``, for tensors of the same shape."""
    return _swiglu(gate, up)


register("dtensor_rules::swiglu", "gate[...], up[...] -> [...]")
register("dtensor_rules::swiglu_backward", "grad[...], gate[...], up[...] -> [...], [...]")
