"""Says what runs on the fused ops, and why the rest does not."""

import re
from collections import Counter
from dataclasses import dataclass

from torch import nn

from dtensor_rules.contrib.transformers import _hub, _loss, _mlp, _parts
from dtensor_rules.contrib.transformers._proofs import Proof


@dataclass(frozen=True)
class Part:
    """One module of a model, and what it runs on.

    Attributes:
        name: The module's name in the model.
        kind: "norm", "mlp", "experts", "rope" or "loss".
        op: The fused op, or None if the module is left alone.
        reason: Why it is left alone, or has less than the best op.
    """

    name: str
    kind: str
    op: str | None
    reason: str | None


class Report(tuple[Part, ...]):
    """The parts of a model. It prints as a table, with one line for like parts of all layers."""

    __slots__ = ()

    def __repr__(self) -> str:
        counts = Counter(
            (re.sub(r"(?<![^.])\d+(?![^.])", "*", p.name) or "(model)", p.kind, p.op, p.reason)
            for p in self
        )
        width = max((len(name) for name, *_ in counts), default=0)
        return "\n".join(
            f"{count:4} {name:{width}}  {kind:7}  {op or 'left alone'}{f': {why}' if why else ''}"
            for (name, kind, op, why), count in counts.items()
        )


def _layer(module: nn.Module, fresh: Proof) -> tuple[str | None, str | None]:
    proof, other = vars(module).get(_hub.PROOF), _parts.replacement(module, fresh.method)
    if proof is None or proof.op is None:
        wrapped = f"its {fresh.method} was wrapped or replaced before fuse" if other else None
        return None, fresh.reason or wrapped or "fuse has not been called on it"
    if change := proof.change(module):
        return None, fresh.reason or f"{change} has changed; call fuse again"
    if proof.kind == _mlp.EXPERTS and (why := _mlp.why_gate_is_unused(module)):
        return None, why
    return proof.op, f"if the {fresh.method} that was set since calls it" if other else None


def _model(module: nn.Module, fresh: Proof) -> tuple[str | None, str | None]:
    if why := _loss.why_loss_is_its_own(module):
        return None, why
    if not _loss.has_hook(module):
        return None, "fuse has not been called on it"
    op, why = _layer(module, fresh)
    if op is None:
        return "cross_entropy", why
    needed = _loss.why_logits_are_needed(module)
    return ("cross_entropy", needed) if needed else (op, why)


def report(model: nn.Module) -> Report:
    """What each norm, MLP, RoPE and loss of the model runs on now, in a training step."""
    return Report(
        Part(name, p.kind.name, *(_model if p.kind is _loss.LOSS else _layer)(module, p))
        for name, module, p in _parts.candidates(model)
    )
