"""Finds the modules of a model that have a fused form, and redirects their calls."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaForCausalLM,
    LlamaMLP,
    LlamaRMSNorm,
)

from dtensor_rules._compat.modules import rebind_in_replicas
from dtensor_rules.contrib.transformers import _hub, _layers, _loss

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[..., Any]

_FORWARDS: dict[Forward, Forward] = {
    LlamaRMSNorm.forward: _layers.norm,
    LlamaMLP.forward: _layers.mlp,
    LlamaAttention.forward: _layers.attention,
    LlamaForCausalLM.forward: _loss.causal_lm,
}


def _slot(name: str, module: nn.Module) -> str:
    """The attribute through which calls reach the module's own computation."""
    # accelerate's hooks, which device_map installs, wrap the forward that they keep here.
    slot = "_old_forward" if "_old_forward" in vars(module) else "forward"
    present = getattr(module, slot)
    function = getattr(present, "__func__", None) or getattr(present, "func", None)
    if function not in (type(module).forward, *_FORWARDS.values()) and not _hub.is_kernel(present):
        raise ValueError(
            f"fuse: the forward of {name or 'the model'} has been replaced by {present!r}, which "
            "fusing would discard. Call fuse first."
        )
    return slot


def _bound(forward: Forward, module: nn.Module) -> Forward:
    """Unlike a closure or a method, a partial follows its module through deepcopy and pickle."""
    bound = partial(forward, module)
    # generate() and Trainer choose their arguments by the signature.
    vars(bound)["__signature__"] = inspect.signature(partial(type(module).forward, module))
    return bound


def fuse(model: Model, *, keep_logits: bool = False) -> Model:
    """Runs this instance's RMSNorm, SwiGLU, RoPE and loss on the fused ops, and returns it.

    Classes, parameters, hooks and the state dict stay as they are, so the model may be sharded or
    wrapped before or after. Modules whose class overrides Llama's ``forward``, activations other
    than SiLU and a custom ``loss_function`` are left alone. The fused ops take the place of any hub
    kernels that transformers chose for the same work.

    In training mode, a call with ``labels`` never holds all the logits, and returns
    ``logits=None``. With ``keep_logits`` it computes and returns them, as in eval mode.
    """
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    # Every module is checked before any is changed.
    changes = [
        (module, _slot(name, module), _FORWARDS[type(module).forward])
        for name, module in modules.items()
        if type(module).forward in _FORWARDS
    ]
    if not changes:
        raise TypeError(
            f"fuse: model is a {type(model).__name__}, which holds no module of transformers' "
            "Llama. Pass a LlamaForCausalLM, a LlamaModel or a module that contains one."
        )
    for module, slot, forward in changes:
        if isinstance(module, LlamaForCausalLM):
            if module.loss_function is ForCausalLMLoss:
                module.loss_function = _loss.loss_of_logits
            if keep_logits:
                forward = type(module).forward
        setattr(module, slot, _bound(forward, module))
        rebind_in_replicas(module)
        _hub.keep_out(module)
    return model
