"""The time and memory of the ops that project, forward plus backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import Row, Settings, assert_close, peak_memory, race
from benchmarks.kernels import training_step
from tests.op_table import BY_NAME, Op

OP = BY_NAME["linear_cross_entropy"]


def operands(settings: Settings) -> tuple[str, list[torch.Tensor]]:
    tokens, width, classes = (64, 16, 500) if settings.quick else (4096, 512, 32000)
    with torch.device(settings.device):
        hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) / width**0.5
        return f"{tokens}x{width}x{classes}", [hidden, weight, torch.randint(classes, (tokens,))]


def _rows(
    settings: Settings, op: Op, peers: dict[str, Callable[..., object]], timed: str
) -> Iterator[Row]:
    """`timed` is the one peer in time."""
    sizes, tensors = operands(settings)
    if not settings.wants(case := f"{op} {sizes}"):
        return
    functions = {"ours": op.function, "eager": op.peer, **peers}
    steps = {name: training_step(op, f, tensors, {}) for name, f in functions.items()}
    expected = steps["eager"]()
    for name in steps.keys() - {"eager"}:
        assert_close(steps[name](), expected, name)
    yield Row(f"{case} memory", {n: peak_memory(settings, s) for n, s in steps.items()}, 1.0)
    racing = {name: step for name, step in steps.items() if name in ("ours", timed)}
    yield Row(f"{case} time", race(settings, racing, rounds=5), 1.0)


def run(settings: Settings) -> Iterator[Row]:
    peers: dict[str, Callable[..., object]] = {}
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        options = torch.nn.LinearCrossEntropyOptions()
        peers["chunked"] = partial(F.linear_cross_entropy, options=options)
    yield from _rows(settings, OP, peers, "chunked")
    yield from _rows(settings, BY_NAME["linear_token_log_probs"], {}, "eager")
