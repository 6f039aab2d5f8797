"""An MLP with a packed gate and up projection, and its training."""

import torch
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from dtensor_rules import ops
from dtensor_rules.nn import PackedColwiseParallel
from tests.distributed.support import randn


class Mlp(torch.nn.Module):
    def __init__(self, seed=0, bias=True):
        super().__init__()
        torch.manual_seed(seed)
        self.gate_up = torch.nn.Linear(6, 24, bias, dtype=torch.float64)
        self.down = torch.nn.Linear(12, 6, bias, dtype=torch.float64)

    def forward(self, x):
        return self.down(ops.swiglu_packed(self.gate_up(x)))


def parallel(model, mesh, **options):
    plan = {"gate_up": PackedColwiseParallel(**options), "down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.1, **options)


def step(model, optimizer, tokens=(3, 5)):
    model(randn(*tokens, 6, device=model.down.weight.device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(model, steps=2):
    optimizer = adamw(model)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer
