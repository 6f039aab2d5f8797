from collections.abc import Callable

import torch
from torch import Tensor

from dtensor_rules.sharding import ShardContext, register

_rms_norm: Callable[..., Tensor] = torch.ops.dtensor_rules.rms_norm.default
_add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = torch.ops.dtensor_rules.add_rms_norm.default
_local = torch.ops.dtensor_rules_local


def _epsilon(x: Tensor, eps: float | None) -> float:
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps


def rms_norm(x: Tensor, weight: Tensor | None, eps: float | None = 1e-6) -> Tensor:
    """``x * rsqrt(mean(x * x) + eps) * weight`` over the last dim, in the dtype of ``x``.

    ``weight`` has shape ``[x.shape[-1]]`` and the dtype of ``x``, or float32 for a 16-bit ``x``.
    ``None`` stands for ones, and for ``eps`` means what it does in ``torch.nn.RMSNorm``.
    Beside a DTensor it may be a plain tensor that is the same on all ranks.
    """
    return _rms_norm(x, weight, _epsilon(x, eps))


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float | None = 1e-6
) -> tuple[Tensor, Tensor]:
    """``rms_norm(x + residual, weight, eps)`` and ``x + residual``, for tensors of one shape."""
    return _add_rms_norm(x, residual, weight, _epsilon(x, eps))


def _split_add(
    shard: ShardContext,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    squares, total = _local.rms_norm_measure.default(x, residual)
    total = x if residual is None else total
    squares = shard.all_reduce(squares, "h")
    return _local.rms_norm_finish.default(squares, shard.size("h"), total, weight, eps), total


def _split(shard: ShardContext, x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    return _split_add(shard, x, None, weight, eps)[0]


def _split_backward(
    shard: ShardContext,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_grad: bool = True,
    grad_sum: Tensor | None = None,
) -> object:
    sums = shard.all_reduce(_local.rms_norm_backward_measure.default(grad, x, weight), "h")
    return _local.rms_norm_backward_finish.default(
        sums, shard.size("h"), grad, x, weight, eps, weight_grad, grad_sum
    )


_CLAUSES = "collective h; plain weight"
register(
    "dtensor_rules::rms_norm", f"x[... h], weight[h] -> [... h]; {_CLAUSES}", collective=_split
)
register(
    "dtensor_rules::add_rms_norm",
    f"x[... h], residual[... h], weight[h] -> [... h], [... h]; {_CLAUSES}",
    collective=_split_add,
)
register(
    "dtensor_rules::rms_norm_backward",
    f"grad[... h], x[... h], weight[h], grad_sum[... h] -> [... h], sum[h]; {_CLAUSES}",
    collective=_split_backward,
)
