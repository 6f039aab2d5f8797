"""What a call costs beyond its kernel. The tensors are tiny, and the other ranks are faked."""

import itertools
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import local_map, register_sharding
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor_rules as dr
from benchmarks.harness import Figure, Row, Settings, race

RULE = "a[s m k], b[s k n] -> sum[s m n]; linear a, b"
R, P = Replicate(), Partial()
# The result's placement and the operands', for each of the rule's seven options.
OPTIONS = [
    ([Shard(1)], [Shard(1), R]),
    ([Shard(2)], [R, Shard(2)]),
    ([Shard(0)], [Shard(0), Shard(0)]),
    ([P], [Shard(2), Shard(1)]),
    ([P], [P, R]),
    ([P], [R, P]),
    ([R], [R, R]),
]
# More shapes than the cache holds, so that going round them never finds one.
SHAPES = list(itertools.product(range(1, 13), repeat=3))

_library = torch.library.Library("benchmark", "DEF")


def _define(schema: str, kernel: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.benchmark, name).default


def _mesh(settings: Settings, dims: int) -> DeviceMesh:
    return DeviceMesh(settings.device, torch.arange(2**dims).view([2] * dims))


def _ones(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    return DTensor.from_local(torch.ones(*shape, device=mesh.device_type), mesh, placements)


def _operands(mesh: DeviceMesh, m: int, k: int, n: int) -> list[DTensor]:
    a, b = zip(*(placements for _, placements in OPTIONS[: mesh.ndim]), strict=True)
    return [_ones((1, m, k), mesh, a), _ones((1, k, n), mesh, b)]


def _assert_agree(found: DTensor, expected: DTensor) -> None:
    assert (found.shape, found.placements) == (expected.shape, expected.placements)
    torch.testing.assert_close(found.to_local(), expected.to_local())


def _each_new(op: Callable[..., Any], pool: Sequence[Sequence[Any]]) -> Callable[[], object]:
    operands = itertools.cycle(pool)
    return lambda: op(*next(operands))


def _ops(settings: Settings) -> Iterator[Row]:
    ours, stock = (
        _define(f"{name}(Tensor a, Tensor b) -> Tensor", torch.bmm) for name in ("ours", "stock")
    )
    dr.register(ours, RULE)
    register_sharding(stock)(lambda a, b: OPTIONS)
    for dims, target in {1: 20, 2: None, 3: 200, 4: None, 6: None}.items():
        case = f"new shape, {dims}-D mesh"
        if not settings.wants(case) or (settings.quick and dims in (3, 4)):
            continue
        mesh = _mesh(settings, dims)
        pool = [_operands(mesh, *shape) for shape in SHAPES[: 8 if settings.quick else None]]
        sides = {"ours": _each_new(ours, pool[1:])}
        if dims <= 4:
            _assert_agree(ours(*pool[0]), stock(*pool[0]))
            sides["register_sharding"] = _each_new(stock, pool[1:])
        torch.testing.assert_close(
            ours(*pool[0]).to_local(), torch.bmm(*(t.to_local() for t in pool[0]))
        )
        yield Row(case, race(settings, sides), target)
    if settings.wants(case := "warm call"):
        a, b = _operands(_mesh(settings, 1), 2, 2, 2)
        _assert_agree(ours(a, b), stock(a, b))
        shards = a.to_local(), b.to_local()
        sides = {"ours": lambda: ours(a, b), "register_sharding": lambda: stock(a, b)}
        figures = race(settings, {**sides, "kernel": lambda: ours(*shards)}, rounds=45)
        kernel = figures.pop("kernel")
        yield Row(case, figures, 1.0, f"{kernel} on plain tensors")
    if settings.wants(case := "memory growth over 100,000 new shapes"):
        yield Row(case, {"ours": _growth(settings)})


def _growth(settings: Settings) -> Figure:
    op = _define("scale(Tensor x, float rate) -> Tensor", lambda x, rate: x.view_as(x))
    dr.register(op, "x[m _] -> [m _]")
    mesh, one = _mesh(settings, 1), torch.ones((), device=settings.device)
    peaks = []
    for lengths in (range(1, 5000), range(5000, 105_000)):
        for length in lengths[: 8 if settings.quick else None]:
            op(DTensor.from_local(one.expand(1, length), mesh, [Shard(0)]), length / 7)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return Figure(peaks[1] - peaks[0], "B")


def _functions(settings: Settings) -> Iterator[Row]:
    mesh = _mesh(settings, 1)
    placements = ([Shard(1)], [R])
    functions = {
        "ours": dr.wrap(torch.bmm, "_0[s m k], _1[s k n] -> sum[s m n]; linear _0, _1"),
        "local_map": local_map(torch.bmm, [Shard(1)], placements, ([Shard(1)], [P]), mesh),
    }
    seed = _ones((1, 2, 2), mesh, [Shard(1)])
    for case, grad, backward in [
        ("warm wrap", False, False),
        ("warm wrap with grad", True, False),
        ("warm wrap, forward and backward", True, True),
    ]:
        if not settings.wants(case):
            continue
        a, b = (t.requires_grad_(grad) for t in _operands(mesh, 2, 2, 2))

        def step(
            function: Callable[..., Any], a: Any = a, b: Any = b, backward: bool = backward
        ) -> Any:
            result = function(a, b)
            return torch.autograd.grad(result, (a, b), seed)[1] if backward else result

        _assert_agree(*map(step, functions.values()))
        sides = {name: (lambda f=f, step=step: step(f)) for name, f in functions.items()}
        yield Row(case, race(settings, sides, rounds=30), None if backward else 2.0)


def _parts(settings: Settings) -> Iterator[Row]:
    mesh = _mesh(settings, 1)
    wrapped = dr.wrap(torch.bmm, "_0[s m k], _1[s k n] -> sum[s m n]; linear _0, _1")
    on_parts = dr.local(wrapped, mesh, {0: "m"}, sum_gradients=[], even=True)
    for case, grad in [("warm local", False), ("warm local with grad", True)]:
        if settings.wants(case):
            a, b = (t.requires_grad_(grad) for t in _operands(mesh, 2, 2, 2))
            x, y = (t.to_local().detach().requires_grad_(grad) for t in (a, b))
            torch.testing.assert_close(on_parts(x, y), wrapped(a, b).to_local())
            sides = {
                "ours": lambda x=x, y=y: on_parts(x, y),
                "wrap": lambda a=a, b=b: wrapped(a, b),
            }
            yield Row(case, race(settings, sides, rounds=30), 1.0)


def run(settings: Settings) -> Iterator[Row]:
    dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
    yield from _ops(settings)
    yield from _functions(settings)
    yield from _parts(settings)
    dist.destroy_process_group()
