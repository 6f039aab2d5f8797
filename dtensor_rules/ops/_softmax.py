from collections.abc import Callable
from functools import partial

import torch

from dtensor_rules.sharding import ShardContext, register

_softmax: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.softmax.default
_log_softmax: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.log_softmax.default
_local = torch.ops.dtensor_rules_local


def softmax(x: torch.Tensor, dim: int = -1, half_to_float: bool = False) -> torch.Tensor:
    """``torch.softmax(x, dim)``. With ``half_to_float`` a 16-bit ``x`` gives float32."""
    return _softmax(x, dim, half_to_float)


def log_softmax(x: torch.Tensor, dim: int = -1, half_to_float: bool = False) -> torch.Tensor:
    """``torch.log_softmax(x, dim)``. With ``half_to_float`` a 16-bit ``x`` gives float32."""
    return _log_softmax(x, dim, half_to_float)


def _split(
    log: bool, shard: ShardContext, x: torch.Tensor, dim: int = -1, half_to_float: bool = False
) -> object:
    pieces = shard.all_gather(_local.softmax_measure.default(x, dim), "v")
    return _local.softmax_finish.default(pieces, x, dim, half_to_float, log)


def _split_backward(
    log: bool,
    shard: ShardContext,
    grad: torch.Tensor,
    out: torch.Tensor,
    dim: int,
    x_dtype: torch.dtype,
) -> object:
    sums = shard.all_reduce(_local.softmax_backward_measure.default(grad, out, dim, log), "v")
    return _local.softmax_backward_finish.default(sums, grad, out, dim, x_dtype, log)


for _name, _log in (("softmax", False), ("log_softmax", True)):
    register(
        f"dtensor_rules::{_name}",
        "x[... v@dim ...] -> [... v ...]; collective v",
        collective=partial(_split, _log),
    )
    register(
        f"dtensor_rules::{_name}_backward",
        "grad[... v@dim ...], out[... v ...] -> [... v ...]; collective v",
        collective=partial(_split_backward, _log),
    )
