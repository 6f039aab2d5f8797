"""Trains a byte-level Llama on dtensor_rules' fused ops, with tensor parallelism and FSDP2.

torchrun --nproc-per-node 2 examples/train_llama.py
torchrun --nproc-per-node 4 examples/train_llama.py --tp 2 --check
"""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from common import job
from common.data import Batches, shared_text
from common.loop import banner, steps
from common.options import new_mesh, new_parser, positive, settle_steps
from common.progress import printable, say
from common.trainer import Metrics, Trainer
from tiny_llama.check import Check
from tiny_llama.checkpoint import Checkpoints
from tiny_llama.model import Config, Llama
from tiny_llama.ops import FUSED, STOCK, Ops
from tiny_llama.parallelize import parallelize


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    parser = new_parser(
        __doc__, steps=200, batch_size=16, seq_len=64, lr=3e-3, print_every=25, sample_tokens=200
    )
    add = parser.add_argument
    add("--check", action="store_true", help="compare each step with one process on aten ops")
    add("--compile", action="store_true", help="torch.compile each block")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from what is here")
    for flag, default, text in [
        ("--save-every", 100, "steps between checkpoints"),
        ("--dim", 128, "model width"),
        ("--layers", 2, "blocks"),
        ("--heads", 8, "attention heads"),
    ]:
        add(flag, type=positive(int), default=default, help=f"{text} (default: {default})")
    options = settle_steps(parser.parse_args(arguments))
    if options.dim % (2 * options.heads):
        parser.error(f"--dim {options.dim} must be a multiple of twice --heads {options.heads}")
    options.config = Config(options.dim, options.layers, options.heads, options.seq_len)
    return options


def new_model(options: Namespace, ops: Ops, device: torch.device) -> Llama:
    """The same weights on every rank, and with either set of ops."""
    torch.manual_seed(options.seed)
    return Llama(options.config, ops).to(device)


def run_steps(
    options: Namespace, trainer: Trainer, batches: Batches, device: torch.device
) -> list[Metrics]:
    checkpoints = options.checkpoint and Checkpoints(options.checkpoint, trainer, options.config)
    check = Check(trainer, new_model(options, STOCK, device)) if options.check else None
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
            f"gradient norm within {check.worst.grad_norm:.1e} of one process on aten ops"
        )
    return history


def prepare(options: Namespace, device: torch.device) -> tuple[Trainer, Batches]:
    """The sharded model in its trainer, and the text."""
    mesh = new_mesh(options, options.heads, device)
    text = shared_text(options.data, options.encoding)
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    batches = Batches(tokens, options.batch_size, options.seq_len, options.seed)
    ops = STOCK if options.stock else FUSED
    model = new_model(options, ops, device)
    parallelize(model, mesh, compiled=options.compile, stock=options.stock)
    return Trainer(model, model, options.lr, mesh["dp"], ops.loss_context), batches


def train(options: Namespace, device: torch.device) -> list[Metrics]:
    """Runs the job on an existing process group, and returns each step's metrics."""
    trainer, batches = prepare(options, device)
    say(banner(options, trainer, batches))
    history = run_steps(options, trainer, batches, device)

    weights = {name: job.whole(tensor) for name, tensor in trainer.model.state_dict().items()}
    if dist.get_rank() == 0:
        sampler = new_model(options, STOCK if options.stock else FUSED, device)
        sampler.load_state_dict(weights)
        prompt = os.fsencode(options.prompt or "") or bytes(batches.tokens[:16].tolist())
        say(f"sample:\n{printable(sampler.generate(prompt, options.sample_tokens))}")
    return history


if __name__ == "__main__":
    options = parse()
    job.run(lambda device: train(options, device), options.device)
