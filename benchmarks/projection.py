"""The time and memory of `linear_cross_entropy`, forward plus backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import Row, Settings, assert_close, peak_memory, race
from benchmarks.kernels import training_step
from tests.op_table import BY_NAME

OP = BY_NAME["linear_cross_entropy"]


def operands(settings: Settings) -> tuple[str, list[torch.Tensor]]:
    tokens, width, classes = (64, 16, 500) if settings.quick else (4096, 512, 32000)
    with torch.device(settings.device):
        hidden, weight = torch.randn(tokens, width), torch.randn(classes, width) / width**0.5
        return f"{tokens}x{width}x{classes}", [hidden, weight, torch.randint(classes, (tokens,))]


def run(settings: Settings) -> Iterator[Row]:
    functions: dict[str, Callable[..., torch.Tensor]] = {"ours": OP.function, "eager": OP.reference}
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        options = torch.nn.LinearCrossEntropyOptions()
        functions["chunked"] = partial(F.linear_cross_entropy, options=options)
    sizes, tensors = operands(settings)
    steps = {name: training_step(OP, f, tensors, {}) for name, f in functions.items()}
    expected = steps["eager"]()
    for name in steps.keys() - {"eager"}:
        assert_close(steps[name](), expected, name)
    yield Row(f"{sizes} memory", {n: peak_memory(settings, s) for n, s in steps.items()}, 1.0)
    # Eager is no peer in time, since it pays for that with all the logits.
    del steps["eager"]
    yield Row(f"{sizes} time", race(settings, steps, rounds=3), 1.0)
