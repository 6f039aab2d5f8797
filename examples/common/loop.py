"""The training loop."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from common.data import Batches
from common.job import gather
from common.progress import Progress, say
from common.trainer import Metrics, Trainer


class Step(NamedTuple):
    number: int
    batch: Tensor
    metrics: Metrics
    last: bool


def banner(trainer: Trainer, batches: Batches, layout: str) -> str:
    parameters = list(trainer.model.parameters())
    return (
        f"{sum(p.numel() for p in parameters):,} parameters, {len(batches.tokens):,} tokens of "
        f"text, on {parameters[0].device.type}, FSDP {trainer.groups} x {layout}"
    )


def tp_layout(options: Namespace, trainer: Trainer) -> str:
    return (
        f"TP {dist.get_world_size() // trainer.groups}, {'aten' if options.stock else 'fused'} ops"
    )


def steps(options: Namespace, trainer: Trainer, batches: Batches, done: int = 0) -> Iterator[Step]:
    """Trains from the step after `done` until --steps or --seconds, and yields after each."""
    device = next(trainer.model.parameters()).device
    tokens = batches.rows * batches.seq_len
    with closing(Progress(done, options.steps, options.seconds, tokens)) as progress:
        for step in itertools.count(done + 1):
            started = time.perf_counter()
            batch = batches.at(step).to(device)
            metrics = trainer.step(step, batch)
            progress.update(step, metrics.loss, time.perf_counter() - started)
            # Clocks differ, and all ranks must stop at the same step.
            out_of_time = options.seconds is not None and any(gather(progress.out_of_time))
            last = step == options.steps or out_of_time
            if last or step == done + 1 or step % options.print_every == 0:
                speed = f"{progress.tokens_per_second:,.0f} tokens/s"
                say(f"step {step:>5}  loss {metrics.loss:.4f}  {speed}")
            yield Step(step, batch, metrics, last)
            if last:
                return
