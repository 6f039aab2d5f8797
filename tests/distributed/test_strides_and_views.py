"""Results and gradients have strides that all ranks agree on, and views stay views."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import dtensor_rules as dr
from tests.distributed.pointers import copy_by_pointer
from tests.distributed.support import (
    Kernel,
    assert_same,
    assert_same_on_all_ranks,
    assert_true_strides,
    randn,
    spread,
)

pytestmark = pytest.mark.distributed(world_size=2)
R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.fixture(params=["register", "wrap"])
def ruled(request):
    def give(function, rule):
        if request.param == "wrap":
            return dr.wrap(function, rule)
        op = Kernel("f(Tensor x) -> Tensor", function).op
        dr.register(op, rule)
        return op

    return give


def assert_agreed(tensor):
    assert_true_strides(tensor)
    assert_same_on_all_ranks(tensor.stride())


def test_a_result_with_gaps_serves_a_pointer_kernel(mesh, ruled):
    def by_pointer(x):
        assert x.is_contiguous()
        copy_by_pointer(x, result := torch.empty_like(x))
        return result

    half = ruled(lambda x: (x * 2).chunk(2, -1)[0], "x[m _] -> [m _]")
    x = randn(8, 6)
    for _ in range(2):
        result = half(spread(x, mesh, S0))
        assert_agreed(result)
        read = dr.wrap(by_pointer, "x[m _] -> [m _]")(result)
        assert_same([read, result.reshape(-1)], [2 * x[:, :3], 2 * x[:, :3].reshape(-1)])


def test_a_result_with_gaps_on_one_rank_alone(mesh, ruled):
    def by_pairs(x):
        padded = F.pad(x, (0, x.shape[2] % 2))
        return (2 * padded)[..., : x.shape[2]].transpose(0, 1)

    x = randn(1, 3, 7)
    result = ruled(by_pairs, "x[k m n] -> [m k n]")(spread(x, mesh, Shard(2)))
    assert_agreed(result)
    assert_same(result, 2 * x.transpose(0, 1))


def test_gradients_with_gaps_serve_a_fused_optimizer(mesh):
    def project(x, a, b):
        return F.linear(x, torch.cat([a, b], 1))

    wholes = [randn(5, 6), *(randn(4, 3, seed=seed).requires_grad_() for seed in (1, 2))]
    shards = [spread(wholes[0], mesh, R), *(spread(t, mesh, S0, grad=True) for t in wholes[1:])]
    wrapped = dr.wrap(project, "x[m _], a[n _], b[n _] -> [m n]")
    for tensors in (wholes, shards):
        optimizer = torch.optim.AdamW(tensors[1:], lr=0.1, fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            wrapped(*tensors).square().sum().backward()
            optimizer.step()
    assert_agreed(shards[1].grad)
    assert_same(shards, wholes)


def test_two_leaves_never_share_a_gradient(mesh):
    add = dr.wrap(torch.add, "_0[m], _1[m] -> [m]")
    a, b = (spread(randn(8), mesh, S0, grad=True) for _ in range(2))
    seed = spread(randn(8, seed=1), mesh, S0)
    for _ in range(2):
        add(a, b).backward(seed)
    assert_same([a.grad, b.grad, seed], [2 * randn(8, seed=1)] * 2 + [randn(8, seed=1)])


@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_a_shard_of_size_one_changes_no_stride(mesh, ruled, rows):
    double = ruled(lambda x: x * 2, "x[...] -> [...]")
    x, w = randn(4, rows, 2), randn(5, 2)
    turn = ruled(lambda x: (x * 2).transpose(0, 1), "x[a b c] -> [b a c]")
    dx = spread(x, mesh, S1)
    for result in (double(dx.transpose(0, 1)), turn(dx), double(dx).transpose(0, 1)):
        assert_agreed(result)
        assert_same(F.linear(result, spread(w, mesh, R)), F.linear(2 * x.transpose(0, 1), w))


def test_channels_last_passes_through(mesh, ruled):
    x = randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last)
    dx = spread(x.permute(0, 2, 3, 1), mesh, S0).permute(0, 3, 1, 2)
    result = ruled(lambda x: x * 2, "x[b _ _ _] -> [b _ _ _]")(dx)
    assert result.stride() == x.stride()
    assert_same(result, x * 2)


def test_a_function_may_pick_its_strides_by_rank(mesh):
    def project(x, w, start):
        return (w @ x.t()).t() * 1 if start else x @ w.t()

    x, w = randn(8, 3), randn(5, 3)
    wrapped = dr.wrap(project, "x[m _], w[_ _] -> [m _]; start += offset(m)")
    result = wrapped(spread(x, mesh, S0), spread(w, mesh, R), 0)
    assert_agreed(result)
    assert_same(result, x @ w.t())


VIEWS = {
    "slice": (lambda h: h[:, :2], "h[m _] -> [m _]"),
    "column": (lambda h: h[:, 1], "h[m _] -> [m]"),
    "transpose": (lambda h: h.t(), "h[m _] -> [_ m]"),
    "itself": (lambda h: h, "h[m _] -> [m _]"),
}
LOSSES = {
    "sum": lambda h, view: h.sum(),
    "both": lambda h, view: h.square().sum() + view.sin().sum(),
}


@pytest.mark.parametrize("rows", [3, 8])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", VIEWS)
def test_a_write_to_a_view_or_its_base_reaches_both(mesh, kind, loss, rows):
    function, rule = VIEWS[kind]

    def run(take, x, write):
        h = x * 2 if write != "of a view" else (x * 2)[:, 1:]
        view = take(h)
        (h if write == "base" else view).mul_(3)
        return view, h, torch.autograd.grad(LOSSES[loss](h, view), x)

    x = randn(rows, 4).requires_grad_()
    for write in ("view", "base", "of a view"):
        found = run(dr.wrap(function, rule), spread(x, mesh, S0, grad=True), write)
        assert_agreed(found[0])
        assert_same(found, run(function, x, write))


def test_a_view_under_compile(mesh):
    take = dr.wrap(*VIEWS["slice"])

    def step(x):
        h = x * 2
        take(h).mul_(3)
        return h.square().sum()

    x = randn(8, 4).requires_grad_()
    dx = spread(x, mesh, S0, grad=True)
    torch.compiler.reset()
    found, expected = torch.compile(step, backend="aot_eager", fullgraph=True)(dx), step(x)
    torch.autograd.backward([found, expected])
    assert_same((found, dx.grad), (expected, x.grad))


def test_a_write_to_one_of_two_overlapping_results_is_not_lost_in_backward(mesh):
    def twice(x):
        return (y := x * 2), y.view_as(y)

    wrapped = dr.wrap(twice, "x[m _] -> [m _], [m _]")
    x = spread(randn(5, 3), mesh, S0, grad=True)
    first, second = wrapped(x)
    first.mul_(3)
    with pytest.raises(dr.ShardingError, match="share memory"):
        second.sum().backward()
    first, second = wrapped(x)
    (first + second).sum().backward()
    assert_same(x.grad, torch.full_like(randn(5, 3), 4))


def test_an_op_that_is_idle_at_some_offsets(mesh):
    def head(x, start):
        return x.new_zeros(x.shape) if start >= 2 else x.t().contiguous().t() * 2

    op = Kernel("f(Tensor x, int start) -> Tensor", head).op
    dr.register(op, "x[m _] -> [m _]; start += offset(m)")
    assert_agreed(op(spread(randn(4, 3), mesh, S0), 0))


@pytest.mark.parametrize("form", ["eager", "compiled"])
@pytest.mark.parametrize("same", [lambda x: x, lambda x: x.view_as(x)], ids=["itself", "view"])
def test_an_idle_rank_that_returns_its_argument_shares_no_memory(mesh, form, same):
    def kernel(x, start):
        rows = torch.arange(len(x), device=x.device)[:, None] + start
        return same(x) if start >= 2 else x + (rows < 2)

    wrapped = dr.wrap(kernel, "x[m n] -> [m n]; start += offset(m)")
    if form == "compiled":
        torch.compiler.reset()
        wrapped = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    x = randn(3, 4)
    dx = spread(x, mesh, S1).t()
    out = wrapped(dx, 0).mul_(2)
    assert_same([out, dx], [kernel(x.t(), 0) * 2, x.t()])
    assert_same_on_all_ranks(out.stride())


def test_a_rank_that_float_gates_leave_idle_runs_the_same_backward(mesh):
    def expert(x, gate, w):
        return x + gate * (x @ w) if gate.any() else x

    gate = torch.tensor([[1.0], [2.0], [0.0], [0.0]]).double()
    wholes = [randn(4, 2).requires_grad_(), gate, randn(2, 2).requires_grad_()]
    shards = [spread(t, mesh, S0, grad=t.requires_grad) for t in wholes]
    wrapped, results = dr.wrap(expert, "x[m _], gate[m _], w[_ _] -> [m _]"), []
    for function, (x, gate, w) in ((wrapped, shards), (expert, wholes)):
        h = x * 1
        function(h, gate, w).relu_().sum().backward()
        results.append([h, x.grad, w.grad])
    assert_same(*results)


def test_an_idle_rank_may_return_one_tensor_twice(mesh):
    def kernel(x, used):
        zeros = torch.zeros_like(x)
        return (x * used, 2 * x * used) if used.any() else (zeros, zeros)

    x, used = randn(4), torch.tensor([True, True, False, False])
    a, b = dr.wrap(kernel, "x[m], used[m] -> [m], [m]")(spread(x, mesh, S0), spread(used, mesh, S0))
    assert_same([a.add_(1), b], [x * used + 1, 2 * x * used])


@pytest.mark.parametrize("detach", [torch.Tensor.detach, lambda x: x.detach()[:, :]])
def test_a_detached_argument_gets_no_history_from_a_later_write(mesh, detach):
    def gradient(function, x):
        h = x * 1
        constant = function(h)
        h += x
        return torch.autograd.grad((constant * x).sum(), x)

    x = randn(4, 2).requires_grad_()
    wrapped = dr.wrap(lambda x: detach(x), "x[m n] -> [m n]")
    assert_same(gradient(wrapped, spread(x, mesh, S0, grad=True)), gradient(detach, x))


def test_a_write_may_not_replace_the_backward_of_a_functions_view(mesh):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    x = spread(randn(4), mesh, S0, grad=True)
    reverse = dr.wrap(Reverse, "_0[m] -> [m]")
    assert_same(torch.autograd.grad(reverse(x * 1).sum(), x), [-torch.ones(4).double()])
    with pytest.raises(RuntimeError, match="view was created inside a custom Function"):
        reverse(x * 1).relu_()


@pytest.mark.distributed(world_size=2)
def test_a_compiled_result_ignores_the_stride_that_a_kernel_gives_a_dim_of_one(mesh):
    def double(x):
        return torch.empty_strided(x.shape, (7, 1), dtype=x.dtype, device=x.device).copy_(2 * x)

    op = Kernel("f(Tensor x) -> Tensor", double, fake=torch.empty_like).op
    wrapped = dr.wrap(lambda x: op(x), "x[m _] -> [m _]")
    whole = randn(1, 3, device=mesh.device_type)
    torch.compiler.reset()
    step = torch.compile(lambda x: wrapped(x), backend="aot_eager", fullgraph=True)
    found = step(spread(whole, mesh, Shard(0)))
    assert_same(found, 2 * whole)
    assert found.stride() == (3, 1)
