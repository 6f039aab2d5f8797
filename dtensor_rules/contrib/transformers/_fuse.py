"""Redirects the calls of the modules that have a fused form."""

import inspect
from functools import partial
from typing import TypeVar

from torch import nn

from dtensor_rules._compat.modules import rebind_in_copies
from dtensor_rules.contrib.transformers import _hub, _loss, _parts
from dtensor_rules.contrib.transformers._proofs import Proof, fused_method
from dtensor_rules.contrib.transformers._report import report

Model = TypeVar("Model", bound=nn.Module)


def _is_free(name: str, module: nn.Module, method: str) -> bool:
    other = _parts.replacement(module, method)
    if other is not None and not _parts.is_parallel_style(other):
        by = getattr(other, "__qualname__", f"a {type(other).__name__}")
        raise ValueError(
            f"fuse: the {method} of {name or 'the model'} has been replaced by {by}, which "
            "fusing would discard. Call fuse first."
        )
    return other is None


def _install(module: nn.Module, proof: Proof) -> None:
    # Unlike a closure or a method, a partial follows its module through deepcopy and pickle.
    bound = partial(fused_method, module)
    # generate() and Trainer choose their arguments by the signature.
    own = partial(getattr(type(module), proof.method), module)
    vars(bound)["__signature__"] = inspect.signature(own)
    setattr(module, _hub.PROOF, proof)
    setattr(module, _parts.slot(module, proof.method), bound)
    rebind_in_copies(module)
    _hub.keep_out(module)


def fuse(model: Model, *, keep_logits: bool = False) -> Model:
    """Runs this instance's RMSNorm, SwiGLU, RoPE and loss on the fused ops, and returns it.

    A part is fused only if a trace shows that it computes what the op does, and ``report`` says
    which are. Classes, parameters, hooks and the state dict stay as they are, so the model may be
    sharded or wrapped before or after. The fused ops take the place of any hub kernels that
    transformers chose for the same work.

    In training mode, a call with ``labels`` never holds all the logits, and returns
    ``logits=None``. With ``keep_logits`` it computes and returns them, as in eval mode.
    """
    layers, losses = [], []
    # Every module is checked before any is changed.
    for name, module, proof in _parts.candidates(model) if isinstance(model, nn.Module) else ():
        if proof.kind is _loss.LOSS:
            if _loss.why_loss_is_its_own(module):
                continue
            losses.append(module)
        if proof.op is not None and _is_free(name, module, proof.method):
            layers.append((module, proof))
    if not layers and not losses:
        parts = report(model) if isinstance(model, nn.Module) else ()
        raise TypeError(
            f"fuse: model is a {type(model).__name__}, which holds no module with a fused form. "
            "Pass a transformers model that has RMSNorm, SwiGLU, RoPE or a next-token loss."
            + (f"\n{parts}" if parts else "")
        )
    for module in losses:
        _loss.install(module, keep_logits)
    for module, proof in layers:
        _install(module, proof)
    return model
