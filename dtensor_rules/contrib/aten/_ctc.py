"""CTC loss splits the batch. Every rank has all the lengths, and picks those of its samples."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._dims import Facts
from dtensor_rules.contrib.aten._offer import offer
from dtensor_rules.sharding import ShardContext

Lengths = Sequence[int] | torch.Tensor


def _operands(targets: Facts) -> str:
    """Targets in one dim are those of all samples, end to end."""
    return f"log_probs[_ b _], targets{'[b _]' if targets.ndim == 2 else '[_]'}"


def _clauses(input_lengths: object) -> str:
    listed = isinstance(input_lengths, Sequence)
    return "collective b" + ("" if listed else "; plain input_lengths, target_lengths")


def _numbers(lengths: Lengths) -> list[int]:
    return lengths.tolist() if isinstance(lengths, torch.Tensor) else list(lengths)


def _own(
    shard: ShardContext,
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
) -> tuple[torch.Tensor, torch.Tensor, Lengths, Lengths]:
    own = slice(shard.offset("b"), shard.offset("b") + log_probs.shape[1])
    if targets.ndim == 1:
        lengths = _numbers(target_lengths)
        targets = targets.narrow(0, sum(lengths[: own.start]), sum(lengths[own]))
    return log_probs, targets, input_lengths[own], target_lengths[own]


def _width(target_lengths: Lengths) -> int:
    """Of the table that the kernel keeps for backward: the longest target, and its blanks."""
    return 2 * max(_numbers(target_lengths)) + 1


def _forward(op: OpOverload, shard: ShardContext, *args: Any) -> Any:
    loss, table = op(*_own(shard, *args[:4]), *args[4:])
    return loss, F.pad(table, (0, _width(args[3]) - table.shape[2]), value=-torch.inf)


def _backward(op: OpOverload, shard: ShardContext, grad: torch.Tensor, *args: Any) -> Any:
    own, (loss, table, *rest) = _own(shard, *args[:4]), args[4:]
    return op(grad, *own, loss, table[..., : _width(own[3])].contiguous(), *rest)


offer(
    "_ctc_loss _ctc_loss.Tensor",
    lambda targets, input_lengths: (
        f"{_operands(targets)} -> [b], [b _ _]; {_clauses(input_lengths)}"
    ),
    _forward,
)
offer(
    "_ctc_loss_backward _ctc_loss_backward.Tensor",
    lambda targets, input_lengths: (
        f"grad[b], {_operands(targets)}, neg_log_likelihood[b], log_alpha[b _ _] -> [_ b _]; "
        + _clauses(input_lengths)
    ),
    _backward,
)
