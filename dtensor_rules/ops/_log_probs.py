from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_rules.ops._logits import (
    LOGITS,
    PROJECTION,
    Operands,
    as_number,
    gather_statistics,
    spread_bad_value,
)
from dtensor_rules.sharding import ShardContext, register

_Op = Callable[..., tuple[Tensor, ...]]
_token_log_probs: _Op = torch.ops.dtensor_rules.token_log_probs.default
_linear_token_log_probs: _Op = torch.ops.dtensor_rules.linear_token_log_probs.default
_finish: _Op = torch.ops.dtensor_rules_local.finish_log_probs.default


class TokenLogProbs(NamedTuple):
    """The results of ``token_log_probs``, for each token.

    Each has the shape of the target, is zero where that is ignored, and is differentiable.

    Attributes:
        log_probs: The log-probability of the target.
        entropy: The entropy of the token's distribution over the classes.
        logsumexp: The logsumexp of its logits, after the soft cap and the temperature.
    """

    log_probs: Tensor
    entropy: Tensor
    logsumexp: Tensor


def token_log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenLogProbs:
    """Each target's log-probability, and the entropy and logsumexp of its token's distribution.

    The classes are in the last dim. Each logit ``z`` is capped as ``softcap * tanh(z / softcap)``
    and then divided by ``temperature``. 16-bit logits give float32.
    """
    if isinstance(logits, DTensor):
        target = spread_bad_value(target, logits, -1, ignore_index)
    results = _token_log_probs(
        logits,
        target,
        temperature=as_number("token_log_probs", "temperature", temperature),
        softcap=as_number("token_log_probs", "softcap", softcap),
        ignore_index=ignore_index,
    )
    return TokenLogProbs(*results)


def linear_token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenLogProbs:
    """``token_log_probs(hidden @ weight.T + bias, target)``, which never holds all the logits."""
    if isinstance(hidden, DTensor):
        target = spread_bad_value(target, weight, 0, ignore_index)
    operands = hidden, weight, target, bias
    results = _linear_token_log_probs(
        *operands,
        temperature=as_number("linear_token_log_probs", "temperature", temperature),
        softcap=as_number("linear_token_log_probs", "softcap", softcap),
        ignore_index=ignore_index,
    )
    return TokenLogProbs(*results)


def _split_log_probs(
    op: str,
    shard: ShardContext,
    operands: tuple[Tensor | None, ...],
    target: Tensor,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, ...]:
    """The three results, and the normalizers."""
    options = {"temperature": temperature, "softcap": softcap, "ignore_index": ignore_index}
    pieces = gather_statistics(op, shard, operands, log_probs=True, **options)
    return _finish(pieces, target, shard.size("v"), op=op, **options)


_PLAIN, _LINEAR = "dtensor_rules::token_log_probs", "dtensor_rules::linear_token_log_probs"


def _split(shard: ShardContext, logits: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _split_log_probs(_PLAIN, shard, (logits, target), target, *args, **kwargs)


def _split_linear(
    shard: ShardContext,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    operands = hidden, weight, target, bias
    return _split_log_probs(_LINEAR, shard, operands, target, *args, **kwargs)


def _register(op: str, operands: Operands, split: _Op) -> None:
    def without_normalizers(shard: ShardContext, *args: Any, **kwargs: Any) -> object:
        return split(shard, *args, **kwargs)[:3]

    rule = f"{operands.patterns} -> [...], [...], [...]{{}}; collective v; {operands.clauses}"
    register(op, rule.format(""), collective=without_normalizers)
    register(f"{op}_forward", rule.format(", [... _]"), collective=split)
    grads = (f"grad_{result}" for result in TokenLogProbs._fields)
    register(f"{op}_backward", operands.backward_rule(*grads))


_register(_PLAIN, LOGITS, _split)
_register(_LINEAR, PROJECTION, _split_linear)
