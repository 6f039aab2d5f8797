"""Times `verify` and `infer` on a small sample of each fused op, and `survey` on a model."""

import functools
import time
from collections.abc import Iterator

import dtensor_rules as dr
from benchmarks.harness import Figure, Row, Settings, race
from tests.op_table import OPS
from tests.survey import kernels

# Width, classes, rows and length.
_MODEL_SIZES = {"tiny": (12, 10, 4, 6), "width 256, 512 tokens": (256, 1000, 4, 128)}


def _surveys(settings: Settings) -> Iterator[Row]:
    for size, (width, classes, rows, length) in _MODEL_SIZES.items():
        if settings.wants(case := f"survey of 20 kernels, {size}") and not settings.quick:
            model = kernels.Model(width, classes)
            start = time.perf_counter()
            with dr.survey() as found:
                model(*kernels.batch(rows, length, classes)).backward()
            seconds = time.perf_counter() - start
            assert len(found.new) == 20 and not any(it.needs_attention for it in found.new)
            yield Row(case, {"ours": Figure(seconds)})


def run(settings: Settings) -> Iterator[Row]:
    chosen = [op for op in OPS[: 1 if settings.quick else None] if settings.wants(op.name)]
    for op in chosen:
        call = op.overload, op.typical.tensors(device=settings.device), op.typical.kwargs
        checks = {
            f"verify {op}": functools.partial(dr.verify, *call, gradients=True),
            f"infer {op}": functools.partial(dr.infer, *call, quiet=True),
        }
        if op is chosen[0]:
            start = time.perf_counter()
            checks[f"verify {op}"]()
            yield Row(
                "the first verify of a process", {"ours": Figure(time.perf_counter() - start)}
            )
        for case, figure in race(settings, checks, rounds=3).items():
            yield Row(case, {"ours": figure})
    yield from _surveys(settings)
