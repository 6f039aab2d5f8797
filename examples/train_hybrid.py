"""Trains a hybrid of convolutions, gated delta layers, attention and experts on packed documents.

torchrun --nproc-per-node 4 examples/train_hybrid.py --cp 4 --check
torchrun --nproc-per-node 4 examples/train_hybrid.py --cp 2 --ep 2
torchrun --nproc-per-node 4 examples/train_hybrid.py --cp 2   # FSDP2 over two groups of two
"""

from argparse import Namespace
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from common import job, pretraining
from common.data import Batches
from common.job import UsageError
from common.loop import banner
from common.options import add_counts, new_parser, require_rows, settle_steps
from common.progress import say
from common.trainer import Metrics, Trainer
from tiny_hybrid.model import TOP_K, Config, Hybrid
from tiny_hybrid.parallelize import parallelize


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    parser = new_parser(__doc__, steps=100, seq_len=512, lr=3e-3, print_every=25, sample_tokens=200)
    pretraining.add_flags(parser, layers=3, heads=4)
    add_counts(
        parser,
        ("--cp", 1, "context parallelism: ranks that split the tokens"),
        ("--ep", 1, "expert parallelism: ranks that split the experts, and the tokens further"),
        ("--experts", 8, f"experts in a block, of which a token uses {TOP_K}"),
        ("--window", 32, "earlier tokens that sliding-window attention sees"),
    )
    options = settle_steps(parser.parse_args(arguments))
    if options.dim % options.heads:
        parser.error(f"--dim {options.dim} must be a multiple of --heads {options.heads}")
    if options.experts <= TOP_K:
        parser.error(f"--experts {options.experts} must be more than the {TOP_K} that a token uses")
    options.config = Config(
        options.dim, options.layers, options.heads, options.experts, options.window
    )
    return options


def new_mesh(options: Namespace, device: torch.device) -> DeviceMesh:
    """Dims "dp", "cp" and "ep". Experts send most, so their ranks are neighbours."""
    ranks, cp, ep = dist.get_world_size(), options.cp, options.ep
    if ranks % (cp * ep):
        raise UsageError(
            f"--cp {cp} times --ep {ep} must divide the number of ranks ({ranks}). Change them, "
            f"or start a multiple of {cp * ep} ranks with torchrun."
        )
    if options.experts % ep:
        raise UsageError(f"--experts {options.experts} must be a multiple of --ep {ep}")
    if options.seq_len < cp * ep:
        raise UsageError(
            f"--seq-len {options.seq_len} must be at least --cp times --ep ({cp * ep})"
        )
    shape = ranks // (cp * ep), cp, ep
    return init_device_mesh(device.type, shape, mesh_dim_names=("dp", "cp", "ep"))


def new_model(options: Namespace, device: torch.device) -> Hybrid:
    """The same weights on every rank."""
    torch.manual_seed(options.seed)
    return Hybrid(options.config).to(device)


def prepare(options: Namespace, device: torch.device) -> tuple[Trainer, Batches]:
    """The sharded model in its trainer, and the text."""
    mesh = new_mesh(options, device)
    options.batch_size = options.batch_size or mesh["dp"].size()
    require_rows(options.batch_size, mesh["dp"].size())
    batches = pretraining.byte_batches(options)
    model = new_model(options, device)
    parallelize(model, mesh, compiled=options.compile)
    return Trainer(model, model, options.lr, mesh["dp"]), batches


def train(options: Namespace, device: torch.device) -> list[Metrics]:
    """Runs the job on an existing process group, and returns each step's metrics."""
    trainer, batches = prepare(options, device)
    say(banner(trainer, batches, f"CP {options.cp} x EP {options.ep}"))
    reference = new_model(options, device) if options.check else None
    history = pretraining.run_steps(options, trainer, batches, reference)
    pretraining.show_sample(options, trainer, batches, lambda: new_model(options, device))
    return history


if __name__ == "__main__":
    options = parse()
    job.run(lambda device: train(options, device), options.device)
