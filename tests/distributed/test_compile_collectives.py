"""Collective functions that call torch.distributed themselves, under torch.compile."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import dtensor_rules as dr
from tests.distributed.support import Kernel, assert_same, randn, spread

pytestmark = pytest.mark.distributed(world_size=2, timeout=400)
R = Replicate()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class OwnAllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, term, reduce, expects):
        ctx.reduce = reduce if expects == "term" else lambda tensor: None
        reduce(total := term.clone())
        return total

    @staticmethod
    def backward(ctx, grad):
        ctx.reduce(grad := grad.clone())
        return grad, None, None


def own_sum(expects, reduce):
    def collective(shard, x):
        return OwnAllReduce.apply(x.sin().sum(1), reduce, expects)

    rule = f"x[m v] -> [m]; collective v; backward {expects}"
    return dr.wrap(lambda x: x.sin().sum(1), rule, collective=collective)


def assert_sums_rows(function, mesh, grad=True):
    """A late rank shows whether the others wait for it."""
    x = randn(3, 4).requires_grad_(grad)
    for _ in range(3):
        dx = spread(x, mesh, Shard(1), grad=grad)
        time.sleep(0.02 * dist.get_rank())
        assert_same(out := function(dx), x.sin().sum(1))
        if grad:
            time.sleep(0.02 * dist.get_rank())
            out.backward(spread(torch.ones(3).double(), mesh, R))
            assert_same(dx.grad, x.cos())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("expects", ["whole", "term"])
def test_a_graph_waits_for_a_functions_own_all_reduce(mesh, expects, backend):
    wrapped = own_sum(expects, dist.all_reduce)
    assert_sums_rows(torch.compile(lambda x: wrapped(x), backend=backend, fullgraph=True), mesh)


def test_a_graph_waits_for_an_ops_own_all_reduce(mesh):
    def collective(shard, x):
        dist.all_reduce(total := x.sin().sum(1), dist.ReduceOp.SUM, group=mesh.get_group())
        return total

    op = Kernel("f(Tensor x) -> Tensor", lambda x: x.sin().sum(1)).op
    dr.register(op, "x[m v] -> [m]; collective v", collective=collective)
    compiled = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)
    assert_sums_rows(compiled, mesh, grad=False)


def test_a_collective_that_no_graph_can_hold_runs_eagerly(mesh):
    wrapped = own_sum("term", lambda tensor: dist.all_reduce(tensor, async_op=True).wait())
    assert_sums_rows(torch.compile(lambda x: wrapped(x), backend="aot_eager"), mesh)
    whole = torch.compile(lambda x: wrapped(x) * 1, backend="aot_eager", fullgraph=True)
    with pytest.raises(dr.ShardingError, match="c10d::allreduce_, which a compiled graph cannot"):
        assert_sums_rows(whole, mesh)
