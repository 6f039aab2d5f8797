"""The next-token loss of LlamaForCausalLM, from logits or straight from the hidden states."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaForCausalLM

from dtensor_rules import ops
from dtensor_rules._compat.modules import after_pre_hooks, call_hooks

_POSITIONAL = list(inspect.signature(LlamaForCausalLM.forward).parameters)[1:-1]
# Tensor parallelism of these libraries only moves a Linear's input and output between ranks.
_LAYOUT_ONLY = (
    "torch.distributed.tensor.",
    "transformers.distributed.tensor_parallel",
    "transformers.integrations.tensor_parallel",
)


def _beside(tensor: Tensor, other: Tensor) -> Tensor:
    """A plain tensor that meets a DTensor is the same on all ranks, as in torch's own styles."""
    if not isinstance(other, DTensor) or isinstance(tensor, DTensor):
        return tensor
    mesh = other.device_mesh
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _next_token_loss(
    loss: Callable[..., Tensor],
    source: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = _beside(shift_labels.to(source.device).reshape(source.shape[:-1]), source)
    reduction = "mean" if num_items_in_batch is None else "sum"
    total = loss(targets, ignore_index=ignore_index, reduction=reduction)
    if isinstance(total, DTensor):
        total = total.full_tensor()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(total.device)
    return total if num_items_in_batch is None else total / num_items_in_batch


def loss_of_logits(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    """Takes the place of the model's ``loss_function``."""
    if logits.shape[-1] != vocab_size:
        raise ValueError(
            f"fuse: lm_head gave {logits.shape[-1]} logits for a vocabulary of {vocab_size}. "
            "If it is tensor-parallel, shard it with use_local_output=False."
        )
    return _next_token_loss(partial(ops.cross_entropy, logits), logits, labels, **options)


def _only_multiplies(head: nn.Module) -> bool:
    """Whether nothing is lost by using the head's weight without calling the head."""
    # FSDP, adapters, quantisation and parametrisations all change the class.
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    extras = [*call_hooks(head), *filter(None, [vars(head).get("forward")])]
    return all(
        (getattr(extra, "__module__", "") or "").startswith(_LAYOUT_ONLY) for extra in extras
    )


def _head_input(head: nn.Linear, hidden: Tensor, labels: Tensor, vocab_size: int) -> Tensor | None:
    """`hidden` as it meets the head's weight, or None where only calling the head can tell."""
    weight = head.weight
    # The hooks may split or gather tokens or classes, so that logits and labels match afterwards.
    if math.prod(hidden.shape[:-1]) != labels.numel() or weight.shape[0] != vocab_size:
        return None
    x: Tensor = after_pre_hooks(head, hidden)
    # transformers' tensor parallelism replaces forward, and takes the input for a replica.
    if "forward" in vars(head) and isinstance(weight, DTensor) and weight.device_mesh.ndim == 1:
        x = _beside(x, weight)
    # A weight on another mesh is one that FSDP has not gathered: its ranks hold different tokens.
    meshes = [t.device_mesh if isinstance(t, DTensor) else None for t in (x, weight)]
    return x if x.shape == hidden.shape and meshes[0] == meshes[1] else None


def causal_lm(model: LlamaForCausalLM, *args: Any, **kwargs: Any) -> Any:
    arguments = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
    labels = arguments.pop("labels", None)
    keep = arguments.pop("logits_to_keep", 0)
    return_dict = arguments.pop("return_dict", None)
    if not (
        model.training
        and labels is not None
        and (isinstance(keep, int) and keep == 0)
        # A tuple leaves out what is None, so without logits its items would move.
        and (model.config.return_dict if return_dict is None else return_dict)
        and model.loss_function is loss_of_logits
        and _only_multiplies(model.lm_head)
    ):
        return LlamaForCausalLM.forward(model, *args, **kwargs)

    outputs = dict(model.model(**arguments, return_dict=True))
    hidden, head = outputs.pop("last_hidden_state"), model.lm_head
    x = _head_input(head, hidden, labels, model.config.vocab_size)
    if x is None:
        loss = loss_of_logits(head(hidden), labels, model.config.vocab_size, **arguments)
    else:
        fused = partial(ops.linear_cross_entropy, x, head.weight)
        loss = _next_token_loss(fused, x, labels, **arguments)
    return CausalLMOutputWithPast(loss=loss, **outputs)
