"""Four sequence-parallel MLP blocks on two ranks, under one rule and written by hand."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import dtensor_rules as dr
from benchmarks.harness import Row, Settings, assert_close, race
from benchmarks.mlp import RULE, Gather, Scatter, mlp, placed, shards, weights

_CASE = "four MLP blocks, 128 tokens of width 64, forward and backward"


def _stepper(block: Callable[..., Any], tensors: list[Any]) -> Callable[[], list[Any]]:
    seed = tensors[0].detach()

    def step() -> list[Any]:
        x = tensors[0]
        for first in range(1, len(tensors), 3):
            x = x + block(x, *tensors[first : first + 3])
        return [x, *torch.autograd.grad(x, tensors, seed)]

    return step


def run(settings: Settings) -> Iterator[Row]:
    if not settings.wants(_CASE):
        return
    mesh = init_device_mesh(settings.device, (2,))
    tensors = [placed((128, 64), mesh, Shard(0))]
    tensors += [weight for _ in range(4) for weight in weights(64, 256, mesh)]
    ours = _stepper(dr.wrap(mlp, f"{RULE}; like x"), tensors)
    by_hand = _stepper(lambda x, *rest: Scatter.apply(mlp(Gather.apply(x), *rest)), shards(tensors))
    assert_close([tensor.to_local() for tensor in ours()], by_hand(), _CASE)
    figures = race(settings, {"ours": ours, "by hand": by_hand}, rounds=61, turn_seconds=0.1)
    times = figures["ours"].value / figures["by hand"].value
    yield Row(_CASE, figures, round(1 / 1.15, 3), f"{times:.2f}x the time by hand")
