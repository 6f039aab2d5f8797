"""One optimizer step, the same for a sharded model and a plain one."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from common.job import UsageError, whole

_WARMUP_STEPS = 20
_DECAY_START = 200


class Metrics(NamedTuple):
    loss: float
    grad_norm: float


class Trainer:
    """`loss(inputs, targets)` is the model's summed loss. `context` surrounds both passes."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        lr: float,
        dp: DeviceMesh | None = None,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.model = model
        self.lr = lr
        self.groups = dp.size() if dp else 1  # of ranks that train on the same rows
        self.optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        self._loss, self._dp, self._context = loss, dp, context

    def step(self, step: int, batch: Tensor) -> Metrics:
        """Trains on this rank's rows of the global batch. Steps count from 1."""
        rows = batch.tensor_split(self.groups)[self._dp.get_local_rank() if self._dp else 0]
        with self._context():
            # Ranks may hold unequal numbers of rows, so each adds its share of the global mean.
            loss = whole(self._loss(rows[:, :-1], rows[:, 1:])) / batch[:, 1:].numel()
            (loss * self.groups).backward()  # FSDP averages gradients
        grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)

        # The schedule ignores the total number of steps, so that a finished run can be extended.
        scale = min(step / _WARMUP_STEPS, 1.0, (_DECAY_START / step) ** 0.5)
        self.optimizer.param_groups[0]["lr"] = self.lr * scale
        self.optimizer.step()
        self.optimizer.zero_grad()

        loss = loss.detach()
        if self._dp and self.groups > 1:
            dist.all_reduce(loss, group=self._dp.get_group())
        metrics = Metrics(loss.item(), whole(grad_norm).item())
        if not all(map(math.isfinite, metrics)):
            raise UsageError(f"training diverged at step {step} ({metrics}); lower --lr")
        return metrics
