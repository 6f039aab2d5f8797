"""--check: rank 0 trains an unsharded model beside the real one."""

import torch
import torch.distributed as dist
from torch import nn

from common.job import UsageError, on_every_rank, whole
from common.trainer import Metrics, Trainer

# Relative. AdamW hides a gradient that is wrong by a factor, so the norm is compared too.
TOLERANCES = Metrics(loss=1e-4, grad_norm=1e-3)
# Training amplifies rounding errors without bound. Restarting the reference from the real
# model's state this often keeps them small, so one tight tolerance serves runs of any length.
_STEPS_PER_STRETCH = 20


class Check:
    def __init__(self, trainer: Trainer, reference: nn.Module) -> None:
        self._trainer = trainer
        self._reference = Trainer(reference, reference, trainer.lr)
        self.steps = 0
        self.worst = Metrics(0.0, 0.0)

    @torch.no_grad()
    def copy_state(self) -> None:
        real, reference = self._trainer, self._reference
        for source, target in zip(
            real.model.parameters(), reference.model.parameters(), strict=True
        ):
            target.copy_(whole(source))
            state = real.optimizer.state[source]
            reference.optimizer.state[target] = {k: whole(v).clone() for k, v in state.items()}

    def step(self, step: int, batch: torch.Tensor, got: Metrics) -> None:
        on_every_rank(lambda: self._compare(step, batch, got) if dist.get_rank() == 0 else None)
        self.steps += 1
        if self.steps % _STEPS_PER_STRETCH == 0:
            self.copy_state()

    def _compare(self, step: int, batch: torch.Tensor, got: Metrics) -> None:
        expected = self._reference.step(step, batch)
        # Below 1 the error is absolute: a loss near zero is the difference of larger numbers.
        errors = [abs(a - b) / max(abs(b), 1.0) for a, b in zip(got, expected, strict=True)]
        for index, name in enumerate(Metrics._fields):
            if not errors[index] <= TOLERANCES[index]:
                raise UsageError(
                    f"check failed at step {step}: {name} is {got[index]:.6f}, but "
                    f"{expected[index]:.6f} in one process"
                )
        self.worst = Metrics(*map(max, self.worst, errors))
