"""Trains a byte-level Llama on dtensor_rules' fused ops, with tensor parallelism and FSDP2.

torchrun --nproc-per-node 2 examples/train_llama.py
torchrun --nproc-per-node 4 examples/train_llama.py --tp 2 --check
"""

from argparse import Namespace
from collections.abc import Sequence

import torch

from common import job, pretraining
from common.data import Batches
from common.loop import banner, tp_layout
from common.options import add_tp_flags, new_mesh, new_parser, settle_steps
from common.progress import say
from common.trainer import Metrics, Trainer
from tiny_llama.model import Config, Llama
from tiny_llama.ops import FUSED, STOCK, Ops
from tiny_llama.parallelize import parallelize


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    parser = new_parser(
        __doc__, steps=200, batch_size=16, seq_len=64, lr=3e-3, print_every=25, sample_tokens=200
    )
    add_tp_flags(parser)
    pretraining.add_flags(parser, layers=2, heads=8)
    options = settle_steps(parser.parse_args(arguments))
    if options.dim % (2 * options.heads):
        parser.error(f"--dim {options.dim} must be a multiple of twice --heads {options.heads}")
    options.config = Config(options.dim, options.layers, options.heads, options.seq_len)
    return options


def new_model(options: Namespace, ops: Ops, device: torch.device) -> Llama:
    """The same weights on every rank, and with either set of ops."""
    torch.manual_seed(options.seed)
    return Llama(options.config, ops).to(device)


def prepare(options: Namespace, device: torch.device) -> tuple[Trainer, Batches]:
    """The sharded model in its trainer, and the text."""
    mesh = new_mesh(options, options.heads, device)
    batches = pretraining.byte_batches(options)
    ops = STOCK if options.stock else FUSED
    model = new_model(options, ops, device)
    parallelize(model, mesh, compiled=options.compile, stock=options.stock)
    return Trainer(model, model, options.lr, mesh["dp"], ops.loss_context), batches


def train(options: Namespace, device: torch.device) -> list[Metrics]:
    """Runs the job on an existing process group, and returns each step's metrics."""
    trainer, batches = prepare(options, device)
    say(banner(trainer, batches, tp_layout(options, trainer)))
    reference = new_model(options, STOCK, device) if options.check else None
    history = pretraining.run_steps(options, trainer, batches, reference)
    ops = STOCK if options.stock else FUSED
    pretraining.show_sample(options, trainer, batches, lambda: new_model(options, ops, device))
    return history


if __name__ == "__main__":
    options = parse()
    job.run(lambda device: train(options, device), options.device)
