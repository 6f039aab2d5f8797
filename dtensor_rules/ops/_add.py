from collections.abc import Callable

import torch

from dtensor_rules.sharding import register

_add: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.add.default


def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """``a + b``, with broadcasting. Outside autocast both must have the same floating dtype."""
    return _add(a, b)


register("dtensor_rules::add", "a[...], b[...] -> [...]; linear a+b")
