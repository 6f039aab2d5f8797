"""A function that enters a compiled graph as one op, by `fake=` or by a trial."""

import functools
import sys

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.pointers import Scale
from tests.distributed.support import assert_same, randn, spread

pytestmark = pytest.mark.distributed(world_size=2, timeout=400)
R = Replicate()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class PointerScale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x, w):
        self.seen.append(x.detach().clone())
        return Scale.apply(x, w)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("fake", [None, lambda x, w: torch.empty_like(x)], ids=["trial", "fake"])
def test_a_module_that_takes_pointers(mesh, fake, backend):
    module = PointerScale()
    scale = dr.wrap(module, "x[m _], w[_] -> [m _]", fake=fake)
    compiled = torch.compile(
        lambda x, w: scale(x, w), backend=backend, fullgraph=True, dynamic=True
    )
    for rows in (8, 12):
        x, w = randn(rows, 3).requires_grad_(), randn(3).requires_grad_()
        dx, dw = spread(x, mesh, Shard(0), grad=True), spread(w, mesh, R, grad=True)
        module.seen.clear()
        result = compiled(dx, dw)
        assert fake is None or len(module.seen) == 1
        assert torch.equal(module.seen[-1], dx.to_local())
        found = torch.autograd.grad(result, (dx, dw), dx.detach())
        assert_same((result, found), (x * w, torch.autograd.grad(x * w, (x, w), x)))


def test_a_fake_runs_under_the_callers_autocast(mesh):
    product = dr.wrap(lambda x, w: x @ w, "x[m _], w[_ _] -> [m _]", fake=lambda x, w: x @ w)
    compiled = torch.compile(lambda x, w: product(x, w), backend="aot_eager", fullgraph=True)
    x, w = randn(8, 3).float(), randn(3, 2, seed=1).float()
    with torch.autocast(mesh.device_type, torch.bfloat16):
        assert_same(compiled(spread(x, mesh, Shard(0)), spread(w, mesh, R)), x @ w)


def test_one_op_follows_a_shape_argument_that_changes(mesh):
    rule = "x[m _] -> [m _]; shape[0] = size(m)"
    scale = dr.wrap(lambda x, shape: x * shape[0] / len(x), rule, fake=lambda x, shape: x * 1)
    compiled = torch.compile(
        lambda x: scale(x, x.shape), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for rows in (6, 8, 7):
        x = randn(rows, 4)
        assert_same(compiled(spread(x, mesh, Shard(0))), x)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_one_op_takes_a_size_of_its_own_operand(mesh, dim, dynamic):
    scale = dr.wrap(lambda x, n: x / n, "x[m _] -> [m _]", fake=lambda x, n: x * 1)
    compiled = torch.compile(lambda x: scale(x, x.shape[dim]), backend="aot_eager", dynamic=dynamic)
    for rows in (6, 8, 7, 5):
        x = randn(rows, 5 if dim == 0 else rows + 1)
        assert_same(compiled(spread(x, mesh, Shard(0))), x / x.shape[dim])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_buffer_of_one_op_gets_no_history(mesh, backend):
    def kernel(x, total):
        total.add_(x.detach())
        return x.sin()

    wrapped = dr.wrap(kernel, "x[m n], total[m n] -> [m n]", mutates="total", fake=torch.add)
    compiled = torch.compile(lambda *args: wrapped(*args), backend=backend, fullgraph=True)
    x = randn(6, 4)
    dx, total = spread(x, mesh, Shard(0), grad=True), spread(x * 0, mesh, Shard(0))
    for step in (1, 2, 3):
        compiled(dx, total).sum().backward()
        assert_same([dx.grad, total], [step * x.cos(), step * x])
        assert not total.requires_grad


def test_one_op_gives_a_history_only_to_the_argument_that_its_fake_returns(mesh):
    def step(fake, x):
        fill = dr.wrap(lambda x, out: out.add_(x.sin()), rule, mutates="out", fake=fake)

        def run(x):
            fill(x, out := torch.zeros_like(x))
            return out * 2

        return torch.compile(run, backend="aot_eager", fullgraph=True)(x)

    rule, x = "x[m], out[m] -> [m]", spread(randn(8), mesh, Shard(0), grad=True)
    assert_same(torch.autograd.grad(step(lambda x, out: out, x).sum(), x), [2 * randn(8).cos()])
    with pytest.raises(dr.ShardingError, match="computed out from a tensor that needs a gradient"):
        step(torch.add, x)


def test_two_equal_calls_of_one_op(mesh):
    sine = dr.wrap(lambda x: x.sin(), "x[m] -> [m]", fake=torch.empty_like)
    compiled = torch.compile(lambda x: sine(x) + 2 * sine(x), backend="aot_eager", fullgraph=True)
    x = spread(randn(8), mesh, Shard(0), grad=True)
    loss = compiled(x).sum()
    for keep in (True, False):
        assert_same(torch.autograd.grad(loss, x, retain_graph=keep), [3 * randn(8).cos()])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_op_runs_its_function_once_for_both_passes(mesh, backend):
    calls = []

    def kernel(x, w):
        calls.append(x.requires_grad)
        return (len(calls) * x @ w).softmax(-1)

    def step(function, x, w):
        return function(x.sin(), w).add(1).square()

    wrapped = dr.wrap(kernel, "x[m _], w[_ _] -> [m _]", fake=lambda x, w: x @ w)
    compiled = torch.compile(lambda *args: step(wrapped, *args), backend=backend, fullgraph=True)
    wholes = randn(8, 3).requires_grad_(), randn(3, 4).requires_grad_()
    shards = [spread(t, mesh, Shard(0), grad=True) for t in wholes]
    gradients = []
    for run, leaves in ((compiled, shards), (functools.partial(step, kernel), wholes)):
        calls.clear()
        losses = [run(*leaves).sum() for _ in range(2)]
        gradients.append([torch.autograd.grad(loss, leaves) for loss in losses])
        assert calls == [True, True]
    assert_same(*gradients)
    compiled(*shards)
    assert not sys.modules["dtensor_rules.sharding._kernel_op"]._graphs


@pytest.mark.parametrize("inside", [False, True])
def test_one_op_under_a_checkpoint(mesh, inside):
    wrapped = dr.wrap(lambda x: (x * x).exp(), "x[m] -> [m]", fake=torch.empty_like)
    forms = [
        functools.partial(torch.compile, backend="aot_eager", fullgraph=True),
        lambda function: lambda x: checkpoint(function, x, use_reentrant=False),
    ]
    step = forms[not inside](forms[inside](lambda x: wrapped(x.sin())))
    x = randn(8).requires_grad_()
    for _ in range(2):
        dx = spread(x, mesh, Shard(0), grad=True)
        expected = torch.autograd.grad(x.sin().square().exp().sum(), x)
        assert_same(torch.autograd.grad(step(dx).sum(), dx), expected)


def test_a_wrong_fake_is_refused(mesh):
    head = dr.wrap(lambda x: x[:, :2] * 2, "x[m _] -> [m _]", fake=torch.empty_like)
    with pytest.raises(dr.ShardingError, match=r"returned \[\(\[4, 2\].*compiled for \[\(\[4, 3\]"):
        torch.compile(head, backend="aot_eager")(spread(randn(8, 3), mesh, Shard(0)))
