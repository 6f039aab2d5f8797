"""An op that returns nothing vanishes from graphs, unless `register_effect` keeps it."""

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx

import dtensor_rules as dr
from tests.doctor.test_repair import Calling, compiled


def by_make_fx(function, x):
    graph = make_fx(function)(x)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def by_export(function, x):
    return torch.export.export(Calling(function), (x,)).run_decompositions().module()


TRACERS = {
    "make_fx": by_make_fx,
    "export": by_export,
    "aot_eager": lambda function, _: compiled(function),
    "inductor": lambda function, _: compiled(function, "inductor"),
}


def logging_with(log):
    # Views only, so that Inductor has no C++ to compile.
    def function(x):
        log(x[2], "first")
        log(x[0], "second")
        log(x[1], "third")
        return x[1:]

    return function


def log_of(tracer, log, take):
    x = torch.tensor([[1.0], [2.0], [3.0]])
    traced = TRACERS[tracer](logging_with(log), x)
    take()
    traced(10 * x)
    return take()


EXPECTED = ["first=30", "second=10", "third=20"]


def test_dropped_until_registered(ops):
    torch.library.register_fake("broken::log", lambda x, label: None)
    for tracer in TRACERS:
        assert log_of(tracer, ops.log, ops.take_calls) == [], tracer
    assert dr.register_effect("broken::log") is ops.log.default
    for tracer in TRACERS:
        assert log_of(tracer, ops.log, ops.take_calls) == EXPECTED, tracer


@pytest.mark.parametrize("tracer", TRACERS)
def test_catch_all(ops, tracer):
    dr.register_effect(ops.log_catch_all)
    assert log_of(tracer, ops.log_catch_all, ops.take_calls) == EXPECTED


def test_python_function():
    lines = []

    def take():
        taken, lines[:] = lines[:], []
        return taken

    def log(x: torch.Tensor, label: str) -> None:
        lines.append(f"{label}={x.tolist()[0]:.0f}")

    assert log_of("make_fx", log, take) == []
    op = dr.register_effect(log)
    for tracer in TRACERS:
        assert log_of(tracer, op, take) == EXPECTED, tracer


def test_unused_result_and_training():
    seen = []

    @dr.register_effect
    def count(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.sum().item())
        return x.clone()

    count.register_fake(torch.empty_like)
    x = torch.ones(3, requires_grad=True)
    compiled(lambda x: (count(x.detach()), 2 * x)[1])(x).sum().backward()
    assert (seen, x.grad.tolist()) == ([3], [2, 2, 2])


def test_bad_requests(ops):
    with pytest.raises(ValueError, match="writes to an argument"):
        dr.register_effect(ops.add_declared)
    with pytest.raises(TypeError, match="annotation"):
        dr.register_effect(lambda x: None)
    with pytest.raises(TypeError, match="an op or a plain Python function"):
        dr.register_effect(3)


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_dtensor_arguments(mesh, backend):
    seen = []

    def log(x: torch.Tensor, label: str) -> None:
        seen.append((label, x.tolist()))

    whole, each = dr.register_effect(log), dr.register_effect(log)
    dr.register(each, "x[...] ->")

    def function(x):
        each(x, "shard")
        whole(x, "whole")
        each(x, "again")

    x = distribute_tensor(torch.tensor([1.0, 2.0]), mesh, [Shard(0)])
    (compiled(function, backend) if backend else function)(x)
    mine = x.to_local().tolist()
    assert seen == [("shard", mine), ("whole", [1, 2]), ("again", mine)]
