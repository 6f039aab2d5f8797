"""Training a byte-level model from scratch: its flags, checks, checkpoints and sample."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common.check import Check
from common.checkpoint import Checkpoints
from common.data import Batches, shared_text
from common.job import whole
from common.loop import steps
from common.options import add_counts
from common.progress import printable, say
from common.trainer import Metrics, Trainer

_TEMPERATURE = 0.7


class Sampler(Protocol):
    def load_state_dict(self, state_dict: dict[str, Any]) -> object: ...

    def next_logits(self, tokens: Tensor) -> Tensor: ...


def add_flags(parser: ArgumentParser, layers: int, heads: int) -> None:
    add = parser.add_argument
    add("--check", action="store_true", help="compare each step with one process")
    add("--compile", action="store_true", help="torch.compile each block")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from what is here")
    add_counts(
        parser,
        ("--save-every", 100, "steps between checkpoints"),
        ("--dim", 128, "model width"),
        ("--layers", layers, "blocks"),
        ("--heads", heads, "attention heads"),
    )


def byte_batches(options: Namespace) -> Batches:
    text = shared_text(options.data, options.encoding)
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return Batches(tokens, options.batch_size, options.seq_len, options.seed)


def run_steps(
    options: Namespace, trainer: Trainer, batches: Batches, reference: nn.Module | None
) -> list[Metrics]:
    """Trains, and compares each step with the unsharded `reference` if there is one."""
    config = asdict(options.config)
    checkpoints = options.checkpoint and Checkpoints(options.checkpoint, trainer, config)
    check = None if reference is None else Check(trainer, reference)
    done = checkpoints.resume() if checkpoints else 0
    if done:
        say(f"resumed from step {done}")
        if options.steps is not None and done >= options.steps:
            say(f"nothing to train or check: to go on, pass --steps above {done}")
            return []
        if check:
            check.copy_state()

    history = []
    for step in steps(options, trainer, batches, done):
        history.append(step.metrics)
        if check:
            check.step(step.number, step.batch, step.metrics)
        if checkpoints and (step.last or step.number % options.save_every == 0):
            checkpoints.save(step.number)
    if checkpoints:
        say(f"saved step {done + len(history)} in {checkpoints.folder}")
    if check:
        say(
            f"check passed: over {check.steps} steps, loss within {check.worst.loss:.1e} and "
            f"gradient norm within {check.worst.grad_norm:.1e} of one process"
        )
    return history


@torch.no_grad()
def show_sample(
    options: Namespace, trainer: Trainer, batches: Batches, new_model: Callable[[], Sampler]
) -> None:
    """Rank 0 continues the prompt with an unsharded copy. Every rank must call this."""
    weights = {name: whole(tensor) for name, tensor in trainer.model.state_dict().items()}
    if dist.get_rank() != 0:
        return
    model, device = new_model(), next(trainer.model.parameters()).device
    model.load_state_dict(weights)
    text = list(os.fsencode(options.prompt or "")) or batches.tokens[:16].tolist()
    for _ in range(options.sample_tokens):
        logits = model.next_logits(torch.tensor(text[-options.seq_len :], device=device))
        text.append(int(torch.multinomial(torch.softmax(logits / _TEMPERATURE, -1), 1)))
    say(f"sample:\n{printable(bytes(text))}")
