from collections.abc import Callable

import torch

from dtensor_rules.sharding import register

_swiglu: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.swiglu.default
_swiglu_packed: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.swiglu_packed.default


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """``silu(gate) * up``, for tensors of the same shape."""
    return _swiglu(gate, up)


def swiglu_packed(x: torch.Tensor) -> torch.Tensor:
    """``swiglu(*x.chunk(2, dim=-1))``, whose gradient comes in one piece."""
    return _swiglu_packed(x)


register("dtensor_rules::swiglu", "gate[...], up[...] -> [...]")
register("dtensor_rules::swiglu_backward", "grad[...], gate[...], up[...] -> [...], [...]")
register("dtensor_rules::swiglu_packed", "x[... (2 f)] -> [... f]")
register("dtensor_rules::swiglu_packed_backward", "grad[... f], x[... (2 f)] -> [... (2 f)]")
