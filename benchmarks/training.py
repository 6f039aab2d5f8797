"""A whole training step of examples/train_llama.py on two ranks, beside its --stock."""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.harness import Figure, Row, Settings, assert_close, peak_memory, race

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import train_llama
from common.trainer import Metrics

_CASES = {
    "TP, the default model": "--tp 2",
    "FSDP2, the default model": "--tp 1",
    "TP, width 256, 256 tokens a row": "--tp 2 --dim 256 --seq-len 256 --batch-size 8",
}
_QUICK = "--dim 16 --heads 2 --layers 1 --seq-len 4 --batch-size 2"


def _stepper(flags: str, device: torch.device) -> tuple[Callable[[], Metrics], int]:
    """A function that trains one more step, and the tokens in a step."""
    trainer, batches = train_llama.prepare(train_llama.parse(flags.split()), device)
    numbers = itertools.count(1)

    def step() -> Metrics:
        number = next(numbers)
        return trainer.step(number, batches.at(number).to(device))

    return step, batches.rows * batches.seq_len


def run(settings: Settings) -> Iterator[Row]:
    device = torch.device(settings.device)
    for case, flags in _CASES.items():
        if not settings.wants(case):
            continue
        flags = f"{flags} {_QUICK}" if settings.quick else flags
        (ours, tokens), (stock, _) = (_stepper(f"{flags} {s}", device) for s in ("", "--stock"))
        steps = {"ours": ours, "--stock": stock}
        curves = [torch.tensor([step() for _ in range(3)]).unbind(1) for step in (ours, stock)]
        assert_close(list(curves[0]), list(curves[1]), case)

        times = race(settings, steps, rounds=25, turn_seconds=0.2)
        speeds = " and ".join(f"{tokens / figure.value:,.0f}" for figure in times.values())
        yield Row(
            f"{case}: time",
            times,
            1.5 if case == "TP, the default model" else None,
            f"{speeds} tokens/s",
        )
        peaks: dict[str, Figure] = {n: peak_memory(settings, step) for n, step in steps.items()}
        yield Row(f"{case}: memory of a rank", peaks, 1.0, "over weights and optimizer state")
