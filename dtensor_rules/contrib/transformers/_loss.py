"""The next-token loss of a causal model, from logits or straight from the hidden states."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss import loss_utils

from dtensor_rules import ops
from dtensor_rules._compat.modules import after_pre_hooks, call_hooks, rebind_in_copies
from dtensor_rules.contrib.transformers import _functions, _proofs
from dtensor_rules.contrib.transformers._logits import Logits, WithLazyHead, real, settled
from dtensor_rules.contrib.transformers._terms import NotFusable

HEAD = "_dtensor_rules_head"  # the attribute that names the head, or is None under keep_logits
_CHOSEN = "_dtensor_rules_loss"  # the loss_function that the model was given before fuse, if any
# Tensor parallelism of these libraries only moves a module's input and output between ranks.
LAYOUT_ONLY = (
    "torch.distributed.tensor.",
    "transformers.distributed.tensor_parallel",
    "transformers.integrations.tensor_parallel",
)


def _if_stock(function: Any) -> Any:
    return function if _functions.package_of(function) in ("torch", "transformers") else None


# What next_token_loss computes, unless they were patched before this module was imported.
_CAUSAL_LOSS = _if_stock(loss_utils.ForCausalLMLoss)
_CROSS_ENTROPY = _if_stock(loss_utils.fixed_cross_entropy)
_LINEAR = _if_stock(nn.Linear.forward)


def _beside(tensor: Tensor, other: Tensor) -> Tensor:
    """A plain tensor that meets a DTensor is the same on all ranks, as in torch's own styles."""
    if not isinstance(other, DTensor) or isinstance(tensor, DTensor):
        return tensor
    mesh = other.device_mesh
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _head_input(head: nn.Linear, hidden: Tensor, tokens: int, vocab_size: int) -> Tensor | None:
    """`hidden` as it meets the head's weight, or None where only calling the head can tell."""
    weight = head.weight
    # The hooks may split or gather tokens or classes, so that logits and labels match afterwards.
    if math.prod(hidden.shape[:-1]) != tokens or weight.shape != (vocab_size, hidden.shape[-1]):
        return None
    x: Tensor = after_pre_hooks(head, hidden)
    # transformers' tensor parallelism replaces forward, and takes the input for a replica.
    if "forward" in vars(head) and isinstance(weight, DTensor) and weight.device_mesh.ndim == 1:
        x = _beside(x, weight)
    # A weight on another mesh is one that FSDP has not gathered: its ranks hold different tokens.
    meshes = [t.device_mesh if isinstance(t, DTensor) else None for t in (x, weight)]
    return x if x.shape == hidden.shape and meshes[0] == meshes[1] else None


def _loss_op(
    logits: Tensor | Logits, tokens: int, vocab_size: int
) -> tuple[Callable[..., Tensor], Tensor]:
    """The op that lacks only its targets, and its operand that has a row for each token."""
    if isinstance(logits, Logits):
        head, computed = logits.head, logits.tensor is not None
        x = None if computed else _head_input(head, logits.hidden, tokens, vocab_size)
        if x is not None:
            logits.in_loss = True
            (scale, cap), bias = logits.scale_and_cap(), head.bias
            if scale != 1:
                x, bias = x * scale, None if bias is None else bias * scale
            return partial(ops.linear_cross_entropy, x, head.weight, bias=bias, softcap=cap), x
        logits = logits.compute()
    if logits.shape[-1] != vocab_size:
        raise ValueError(
            f"fuse: the head gave {logits.shape[-1]} logits for a vocabulary of {vocab_size}. "
            "If it is tensor-parallel, shard it with use_local_output=False."
        )
    return partial(ops.cross_entropy, logits), logits


def next_token_loss(
    logits: Tensor | Logits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """transformers' ForCausalLMLoss on the fused ops."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    op, source = _loss_op(logits, shift_labels.numel(), vocab_size)
    targets = _beside(shift_labels.to(source.device).reshape(source.shape[:-1]), source)
    reduction = "mean" if num_items_in_batch is None else "sum"
    total = op(targets, ignore_index=ignore_index, reduction=reduction)
    if isinstance(total, DTensor):
        total = total.full_tensor()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(total.device)
    # Models add their router loss in place, which autograd forbids on a view such as full_tensor's.
    return total.clone() if num_items_in_batch is None else total / num_items_in_batch


def _is_next_token_loss(loss: Any) -> bool:
    return loss is _CAUSAL_LOSS and loss_utils.fixed_cross_entropy is _CROSS_ENTROPY


def _unfused_loss(model: nn.Module) -> Any:
    """As the `loss_function` property, which logs a warning if it takes the default."""
    losses = loss_utils.LOSS_MAPPING
    return getattr(model, _CHOSEN, None) or losses.get(
        getattr(model, "loss_type", ""), losses["ForCausalLM"]
    )


def _loss_hook(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the model's ``loss_function``, and follows what that would be now."""
    loss = _unfused_loss(model)
    if _is_next_token_loss(loss):
        return next_token_loss(*args, **kwargs)
    return loss(*real(args), **{name: real(value) for name, value in kwargs.items()})


def has_hook(model: nn.Module) -> bool:
    return getattr(getattr(model, "_loss_function", None), "func", None) is _loss_hook


def _only_multiplies(head: Any) -> bool:
    """Whether nothing is lost by using the head's weight and bias without calling the head."""
    # FSDP, adapters, quantisation and parametrisations change the class of the head or its weight.
    if type(head) is not nn.Linear or type(head.weight) not in (nn.Parameter, Tensor, DTensor):
        return False
    if nn.Linear.forward is not _LINEAR:
        return False
    extras = [*call_hooks(head), *filter(None, [vars(head).get("forward")])]
    return all((getattr(extra, "__module__", "") or "").startswith(LAYOUT_ONLY) for extra in extras)


def why_logits_are_needed(model: nn.Module) -> str | None:
    head = getattr(model, HEAD)
    if head is None:
        return "keep_logits is set"
    if not _only_multiplies(getattr(model, head, None)):
        return "the head is more than a plain Linear of the model"
    return None


def why_loss_is_its_own(model: Any) -> str | None:
    forwards = [_functions.layers_of(vars(cls).get("forward"))[-1] for cls in type(model).__mro__]
    if not any("loss_function" in f.__code__.co_names for f in forwards if inspect.isfunction(f)):
        return "its forward does not use loss_function"
    chosen = None if has_hook(model) else getattr(model, "_loss_function", None)
    overridden = type(model).loss_function is not PreTrainedModel.loss_function
    if overridden or not _is_next_token_loss(chosen or _unfused_loss(model)):
        return "it has a loss_function of its own, or that of transformers is patched"
    return None


def install(model: Any, keep_logits: bool) -> None:
    head = model.get_output_embeddings()
    name = next((name for name, child in model.named_children() if child is head), "lm_head")
    if not has_hook(model):
        setattr(model, _CHOSEN, getattr(model, "_loss_function", None))
    model.loss_function = partial(_loss_hook, model)
    rebind_in_copies(model)
    setattr(model, HEAD, None if keep_logits else name)


def _causal_lm(
    forward: _proofs.Run, positional: tuple[str, ...], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = {**dict(zip(positional, args, strict=False)), **kwargs}
    keep, return_dict = arguments.get("logits_to_keep", 0), arguments.get("return_dict")
    if not (
        model.training
        and arguments.get("labels") is not None
        and (isinstance(keep, int) and keep == 0)
        # A tuple leaves out what is None, so without logits its items would move.
        and (model.config.return_dict if return_dict is None else return_dict)
        and has_hook(model)
        and why_logits_are_needed(model) is None
    ):
        return NotImplemented
    return forward(model, *args, **kwargs)


def _prove(evidence: _proofs.Evidence) -> tuple[str, _proofs.Run]:
    # Other code may read the logits from super().forward, or hand them to an autograd.Function.
    body = _functions.stock_body(evidence.function)
    if "__class__" in body.__code__.co_freevars:
        raise NotFusable("its forward calls that of a base class")

    def lazily(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return settled(body(WithLazyHead(model, getattr(model, HEAD)), *args, **kwargs))

    forward = _functions.with_body(evidence.function, lazily)
    positional = tuple(inspect.signature(evidence.function).parameters)[1:]
    return "linear_cross_entropy", partial(_causal_lm, forward, positional)


def _generates(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin)


LOSS = _proofs.Kind("loss", "forward", _generates, _prove)
