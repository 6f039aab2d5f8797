"""How long `verify`, with gradients, and `infer` take on a small sample of each fused op."""

import functools
import time
from collections.abc import Iterator

import dtensor_rules as dr
from benchmarks.harness import Figure, Row, Settings, race
from tests.op_table import OPS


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
