"""Whether cost stays linear at ten times the rows, the row width and the length of a list."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dtensor_rules as dr
from benchmarks.harness import Figure, Row, Settings, race
from benchmarks.kernels import training_step
from tests.op_table import OPS, Op, Sample, Target


def _sample(op: Op, rows: int, width: int) -> Sample:
    matrix, target = (rows, width), Target((rows,), width)
    shapes = {
        "rms_norm": (matrix, (width,)),
        "add_rms_norm": (matrix, matrix, (width,)),
        "rope": (matrix, (width,), (width,)),
    }
    if op.widens:
        return Sample(*([(rows, 32), (width, 32)] if op.multiplies else [matrix]), target)
    return Sample(*shapes.get(op.name, [matrix] * len(op.typical.shapes)))


def _row(settings: Settings, case: str, calls: dict[str, Callable[[], object]]) -> Row:
    figures: dict[str, Figure] = race(settings, calls, rounds=5)
    usual = figures.pop("usual")
    growth = [f"10x {name}: {figure.value / usual.value:.1f}x" for name, figure in figures.items()]
    return Row(case, {"ours": usual}, note=", ".join(growth))


def _list_rows(settings: Settings, length: int) -> list[Row]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    library = torch.library.Library("scaling", "DEF")
    library.define("double(Tensor[] xs) -> Tensor[]")
    library.impl("double", lambda xs: [x + x for x in xs], "CPU")
    dr.register("scaling::double", "xs[...] -> [...]; zip")
    xs = [distribute_tensor(torch.randn(4 + i), mesh, [Shard(0)]) for i in range(10 * length)]
    double = torch.ops.scaling.double.default
    torch.testing.assert_close(double(xs)[-1].to_local(), 2 * xs[-1].to_local())
    calls = {"usual": lambda: double(xs[:length]), "length": lambda: double(xs)}
    rows = [_row(settings, f"an op on a list of {length} DTensors", calls)]
    step = dr.wrap(torch._foreach_add_, "_0[...], _1[...] ->; zip")
    ps, gs = ([x.clone() for _ in range(10) for x in xs] for _ in range(2))
    calls = {"usual": lambda: step(ps[: len(xs)], gs[: len(xs)]), "length": lambda: step(ps, gs)}
    rows.append(_row(settings, f"a function on a list of {len(xs)} pairs of DTensors", calls))
    dist.destroy_process_group()
    return rows


def run(settings: Settings) -> Iterator[Row]:
    # Large enough to lie outside the caches before it grows.
    rows, width = (8, 16) if settings.quick else (1024, 4096)
    sizes = {"usual": (rows, width), "rows": (10 * rows, width), "width": (rows, 10 * width)}
    for op in OPS:
        if settings.wants(case := f"{op} {rows}x{width}"):
            samples = {name: _sample(op, *size) for name, size in sizes.items()}
            steps = {
                name: training_step(op, op.function, sample.tensors(device=settings.device), {})
                for name, sample in samples.items()
            }
            yield _row(settings, case, steps)
    if settings.wants("an op or a function on a list"):
        yield from _list_rows(settings, 4 if settings.quick else 100)
