from collections.abc import Callable

import torch

from dtensor_rules.sharding import register

_softmax: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.softmax.default


def softmax(x: torch.Tensor, dim: int = -1, half_to_float: bool = False) -> torch.Tensor:
    """``torch.softmax(x, dim)``. With ``half_to_float`` a 16-bit ``x`` gives float32."""
    return _softmax(x, dim, half_to_float)


register("dtensor_rules::softmax", "x[... _@dim ...] -> [... _ ...]")
register("dtensor_rules::softmax_backward", "grad[... _@dim ...], out[... _ ...] -> [... _ ...]")
