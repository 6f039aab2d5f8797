"""Fused forms of the forward methods in a Llama decoder layer."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from dtensor_rules import ops
from dtensor_rules._compat.modules import call_hooks
from dtensor_rules.contrib.transformers import _hub

_SILU = (nn.SiLU, type(ACT2FN["silu"]))


def _promoted(*tensors: Tensor) -> list[Tensor]:
    """transformers mixes dtypes freely and relies on aten's promotion."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def norm(module: LlamaRMSNorm, hidden_states: Tensor) -> Tensor:
    x, weight = _promoted(hidden_states, module.weight)
    return ops.rms_norm(x, weight, module.variance_epsilon)


def _only_silu(activation: nn.Module) -> bool:
    """Whether nothing is lost by not calling the activation."""
    replaced = "forward" in vars(activation) and not _hub.is_kernel(activation.forward)
    return type(activation) in _SILU and not replaced and not call_hooks(activation)


def mlp(module: LlamaMLP, x: Tensor) -> Any:
    if not _only_silu(module.act_fn):
        return LlamaMLP.forward(module, x)
    return module.down_proj(ops.swiglu(*_promoted(module.gate_proj(x), module.up_proj(x))))


def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    q, k, cos, sin = _promoted(q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))
    return ops.rope(q, cos, sin), ops.rope(k, cos, sin)


def _rebound(function: Any, **replaced: object) -> Callable[..., Any]:
    """A copy of a function that sees other values for some of its globals.

    Its decorators are copied around it, since they rename deprecated arguments such as the cache.
    """
    closure = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        found = any(cell.cell_contents is inner for cell in closure or ())
        rebound = CellType(_rebound(inner, **replaced))
        closure = tuple(rebound if cell.cell_contents is inner else cell for cell in closure or ())
        scope = function.__globals__
    else:
        found = replaced.keys() <= set(function.__code__.co_names)
        # Given a module name, torch.compile would look the globals up in that module.
        scope = {k: v for k, v in function.__globals__.items() if k != "__name__"} | replaced
    if not found:
        raise ImportError(
            f"{function.__qualname__} does not call {', '.join(replaced)} in this version of "
            "transformers, so dtensor_rules cannot fuse it. Install transformers 5.27."
        )
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# RoPE is a module-level function there. Patching it would change every model, and a copy of the
# method's source would tie the cache and attention interfaces to one version.
_attention = _rebound(LlamaAttention.forward, apply_rotary_pos_emb=_rotate)


def attention(module: LlamaAttention, *args: Any, **kwargs: Any) -> Any:
    return _attention(module, *args, **kwargs)
