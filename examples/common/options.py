"""The flags that the examples share, and the mesh that follows from them."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from common.job import UsageError, gather, ranks_on_node


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return kind(text)

    convert.__name__ = kind.__name__  # argparse shows it
    return convert


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 2**63 - 1, not {text}")
    return int(text)


def new_parser(description: str | None, steps: int, **defaults: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count, number = parser.add_argument, positive(int), positive(float)
    add("--steps", type=count, help=f"train until this step (default: {steps})")
    add("--seconds", type=number, help="stop after this long")
    add("--data", type=Path, nargs="+", action="extend", default=[], metavar="FILE",
        help="text to train on (default: Python's language reference)")  # fmt: skip
    add("--encoding", default="utf-8", help="of the --data files (default: %(default)s)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--prompt", help="start of the sample (default: the start of the text)")
    add("--seed", type=_seed, default=0, help="seed of all that is random (default: 0)")
    rows = defaults.get("batch_size", "one for each data-parallel group")
    add("--batch-size", type=count, help=f"sequences per step, over all ranks (default: {rows})")
    for flag, kind, text in [
        ("--seq-len", count, "tokens per sequence"),
        ("--lr", number, "peak learning rate"),
        ("--print-every", count, "steps between lines of output"),
        ("--sample-tokens", count, "length of the sample"),
    ]:
        add(flag, type=kind, help=f"{text} (default: %(default)s)")
    parser.set_defaults(default_steps=steps, **defaults)
    return parser


def add_counts(parser: argparse.ArgumentParser, *flags: tuple[str, int, str]) -> None:
    """Adds flags that take a positive integer, each given as its name, default and help."""
    for flag, default, text in flags:
        parser.add_argument(
            flag, type=positive(int), default=default, help=f"{text} (default: {default})"
        )


def add_tp_flags(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, positive(int)
    add("--tp", type=count, help="ranks per tensor-parallel group (default: most that fit a node)")
    add("--stock", action="store_true", help="use aten ops in place of the fused ones")


def settle_steps(options: argparse.Namespace) -> argparse.Namespace:
    if options.steps is None and options.seconds is None:
        options.steps = options.default_steps
    return options


def require_rows(batch_size: int, groups: int) -> None:
    if batch_size < groups:
        raise UsageError(
            f"--batch-size {batch_size} leaves some of the {groups} data-parallel "
            f"groups without a sequence. Use --batch-size {groups} or more."
        )


def new_mesh(options: argparse.Namespace, heads: int, device: torch.device) -> DeviceMesh:
    """Dims "dp" and "tp". Tensor parallelism talks most, so by default it stays inside a node."""
    ranks = dist.get_world_size()
    tp: int = options.tp or math.gcd(ranks, heads, *gather(ranks_on_node()))
    if ranks % tp or heads % tp:
        fitting = [str(t) for t in range(1, ranks + 1) if ranks % t == heads % t == 0]
        raise UsageError(
            f"--tp {tp} must divide both the number of ranks ({ranks}) and the model's key heads "
            f"({heads}). Use --tp {' or '.join(fitting)}."
        )
    if options.seq_len < tp:
        raise UsageError(f"--seq-len {options.seq_len} must be at least --tp ({tp})")
    require_rows(options.batch_size, ranks // tp)
    return init_device_mesh(device.type, (ranks // tp, tp), mesh_dim_names=("dp", "tp"))
