"""The ops in which the fused and the stock model differ."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor.parallel import loss_parallel

import dtensor_rules as dr


@dataclass(frozen=True)
class Ops:
    add: Callable[[Tensor, Tensor], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    linear_cross_entropy: Callable[..., Tensor]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor], Tensor]
    softmax: Callable[[Tensor, int], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    # What both passes need around them to keep the vocabulary sharded.
    loss_context: Callable[[], AbstractContextManager[None]] = nullcontext


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight, eps), total


def _linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction=reduction)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


FUSED = Ops(
    add=dr.ops.add,
    add_rms_norm=dr.ops.add_rms_norm,
    linear_cross_entropy=dr.ops.linear_cross_entropy,
    rms_norm=dr.ops.rms_norm,
    rope=dr.ops.rope,
    softmax=dr.ops.softmax,
    swiglu=dr.ops.swiglu,
)
STOCK = Ops(
    add=torch.add,
    add_rms_norm=_add_rms_norm,
    linear_cross_entropy=_linear_cross_entropy,
    rms_norm=_rms_norm,
    rope=_rope,
    softmax=torch.softmax,
    swiglu=lambda gate, up: F.silu(gate) * up,
    loss_context=loss_parallel,
)
