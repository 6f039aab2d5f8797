from collections.abc import Callable

import torch

from dtensor_rules.sharding import register

_rms_norm: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.rms_norm.default


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float = 1e-6) -> torch.Tensor:
    """``x * rsqrt(mean(x * x) + eps) * weight`` over the last dim, in the dtype of ``x``.

    ``weight`` has shape ``[x.shape[-1]]`` and the dtype of ``x``, or float32 for a 16-bit ``x``.
    ``None`` stands for ones.
    """
    return _rms_norm(x, weight, eps)


register("dtensor_rules::rms_norm", "x[... _], weight[_] -> [... _]")
register("dtensor_rules::rms_norm_backward", "grad[... _], x[... _], weight[_] -> [... _], sum[_]")
