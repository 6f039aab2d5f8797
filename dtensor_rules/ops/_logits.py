"""What the cross entropies and the log-probs share, over a vocabulary `v` that ranks may split."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_rules.sharding import ShardContext

_local = torch.ops.dtensor_rules_local


class Operands(NamedTuple):
    """The parts of a rule that depend on where the logits come from."""

    patterns: str
    gradients: str
    clauses: str

    def backward_rule(self, *grads: str) -> str:
        given = ", ".join([*(f"{grad}[...]" for grad in grads), self.patterns])
        return (
            f"{given}, normalizers[... _] -> {self.gradients}; start += offset(v); {self.clauses}"
        )


LOGITS = Operands("logits[... v], target[...]", "[... v]", "plain target")
PROJECTION = Operands(
    "hidden[... _], weight[v _], target[...], bias[v]",
    "sum[... _], sum[v _], sum[v]",
    "plain target, bias; keep weight",
)


def as_number(op: str, name: str, value: Any) -> Any:
    """torch would take a tensor's value, and drop its gradient."""
    if isinstance(value, Tensor):
        raise TypeError(
            f"dtensor_rules::{op}: {name} is a Tensor, and would get no gradient. Pass a number. "
            "To learn a scale, multiply the logits or the hidden states by it."
        )
    # Under torch.compile, a numpy number is an array.
    return float(value) if isinstance(value, np.ndarray) else value


def spread_bad_value(target: Tensor, scores: Tensor, class_dim: int, ignore_index: int) -> Tensor:
    """A target that every rank holds whole, filled with a value out of range if it has one.

    Only a mean talks across tokens. Otherwise the rank whose slice has that value would raise
    alone. On CUDA the error is a device assertion, which no rank can catch and go on from.
    """
    if isinstance(target, DTensor) and not all(p.is_replicate() for p in target.placements):
        return target
    if not (target.is_cpu and target.dtype == torch.int64 and scores.ndim):
        return target
    values = (target.to_local() if isinstance(target, DTensor) else target).flatten()
    none = torch.iinfo(torch.int64).min
    fine = ((values >= 0) & (values < scores.shape[class_dim])) | (values == ignore_index)
    bad = F.pad(values.clamp_min(none + 1).masked_fill(fine, none), (0, 1), value=none).amax()
    return torch.where(bad == none, target, bad)


def gather_statistics(
    op: str, shard: ShardContext, operands: tuple[Tensor | None, ...], **options: object
) -> Tensor:
    """The statistics of every rank's classes. `operands` are those of LOGITS or of PROJECTION."""
    measure = _local.measure_logits if len(operands) == 2 else _local.measure_projection
    own = measure.default(*operands, shard.offset("v"), shard.size("v"), op=op, **options)
    return shard.all_gather(own, "v")
