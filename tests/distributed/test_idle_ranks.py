"""Shards that are empty, as FSDP2 leaves them, and lists whose tensors lie on several meshes."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dtensor_rules as dr
from tests.distributed.support import (
    FORMS,
    Kernel,
    assert_same,
    collectives,
    in_form,
    randn,
    spread,
)

pytestmark = pytest.mark.distributed(world_size=4)
R = Replicate()


def sgd(p, g, lr):
    assert p.numel()
    p.sub_(g * lr)


def sgd_all(ps, gs, lrs):
    for arguments in zip(ps, gs, lrs, strict=True):
        sgd(*arguments)


def stepper(way, zipped):
    if way == "wrap" and zipped:
        return dr.wrap(sgd_all, "ps[...], gs[...] ->; zip", mutates=["ps"]), None
    if way == "wrap":
        return dr.wrap(sgd, "p[...], g[...] ->", mutates=["p"]), None
    if zipped:
        kernel = Kernel("step(Tensor(a!)[] p, Tensor[] g, float[] lrs) -> ()", sgd_all)
    else:
        kernel = Kernel("step(Tensor(a!) p, Tensor g, float lr) -> ()", sgd)
    dr.register(kernel.op, "p[...], g[...] ->" + "; zip" * zipped)
    return kernel.op, kernel


@pytest.mark.parametrize("way", ["op", "wrap"])
@pytest.mark.parametrize("form", FORMS[::2])
def test_a_step_on_few_rows_sends_nothing(mesh, way, form):
    step, kernel = stepper(way, zipped=False)
    for rows in (1, 5):
        p, g = randn(rows, 3), randn(rows, 3, seed=1)
        dp, dg = spread(p, mesh, Shard(0)), spread(g, mesh, Shard(0))
        assert not dr.explain(step, (dp, dg, 0.5)).steps
        run = in_form(lambda p, g: step(p, g, 0.5), form)
        with dr.strict():
            run(dp, dg)
            run(dp, dg)
        assert_same(dp, p - g)
        if kernel and form == "eager":
            assert len(kernel.calls) == (2 if len(dp.to_local()) else 0)
            kernel.calls.clear()


def test_a_step_on_a_parameter_while_gradients_are_on(mesh):
    p = torch.nn.Parameter(spread(randn(5, 3), mesh, Shard(0)))
    step = dr.wrap(torch.no_grad()(sgd), "p[...], g[...] ->", mutates=["p"])
    with collectives():
        step(p, spread(randn(5, 3), mesh, Shard(0)), 0.5)
    assert p.is_leaf
    assert_same(p, randn(5, 3) / 2)


def test_the_fused_ops_leave_few_rows_where_they_are(mesh):
    def block(x, w):
        return dr.ops.softmax(dr.ops.swiglu(dr.ops.rms_norm(x, w), x))

    x, w = randn(5, 8).requires_grad_(), randn(8).requires_grad_()
    dx, dw = spread(x, mesh, Shard(0), grad=True), spread(w, mesh, R, grad=True)
    with collectives():
        result = block(dx, dw)
        found = torch.autograd.grad(result, (dx, dw), dx.detach())
    assert_same([result, *found], [block(x, w), *torch.autograd.grad(block(x, w), (x, w), x)])


def test_a_partial_gradient_is_scattered_to_the_ranks_with_rows(mesh):
    p, g = randn(5, 3), randn(5, 3, seed=1)
    dp = spread(p, mesh, Shard(0))
    with collectives("reduce_scatter"):
        stepper("wrap", zipped=False)[0](dp, spread(g, mesh, Partial()), 1.0)
    assert_same(dp, p - g)


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
@pytest.mark.parametrize("way", ["op", "wrap"])
@pytest.mark.parametrize("form", FORMS[::2])
def test_one_step_for_a_model_on_two_meshes(mesh, way, form):
    model = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Linear(3, 8), torch.nn.Linear(5, 2))
    wholes = [p.detach().clone() for p in model.to(mesh.device_type).parameters()]
    parallelize_module(model, mesh["tp"], dict.fromkeys("12", ColwiseParallel()))
    ps = [p.detach() for p in fully_shard(model, mesh=mesh["dp"]).parameters()]
    assert len({p.device_mesh for p in ps}) == 2
    lrs = [0.5 * i for i in range(len(ps))]
    step, kernel = stepper(way, zipped=True)
    gs = [p.square() for p in ps]
    text = str(dr.explain(step, (ps, gs, lrs)))
    assert "mesh dim tp (2 ranks)" in text and "no collective" in text
    with collectives():
        step(ps, gs, lrs)
    assert kernel is None or len(kernel.calls) == 1
    in_form(lambda ps, gs: step(ps, gs, lrs), form)(ps, gs)
    expected = [w - 2 * lr * w.square() for w, lr in zip(wholes, lrs, strict=True)]
    torch.testing.assert_close([p.full_tensor() for p in ps], expected)


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
def test_results_and_gradients_stay_on_their_own_mesh(mesh):
    def norms(xs, scale):
        return [x * scale for x in xs], [x.square().sum() for x in xs]

    xs = [randn(4, 6).requires_grad_(), randn(3, 2).requires_grad_()]
    dxs = [spread(xs[0], mesh, Shard(0), Shard(1), grad=True)]
    dxs += [spread(xs[1], mesh["tp"], Shard(0), grad=True)]
    scale = torch.tensor(3.0, device=mesh.device_type)
    with collectives():
        found = dr.wrap(norms, "xs[...] -> [...], sum[]; zip")(dxs, scale)
    assert [y.device_mesh for y in found[1]] == [mesh, mesh["tp"]]
    assert_same(found, norms(xs, 3.0))
    for y, dx, x in zip(found[1], dxs, xs, strict=True):
        assert_same(torch.autograd.grad(y.full_tensor(), dx, retain_graph=True), [2 * x])


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
def test_what_two_meshes_cannot_share(mesh):
    xs = [spread(randn(4), mesh, Shard(0), R), spread(randn(4), mesh["dp"], Shard(0))]
    pairs = dr.wrap(lambda xs, ys: None, "xs[...], ys[...] ->; zip")
    total = dr.wrap(lambda xs: sum(x.sum() for x in xs), "xs[...] -> sum[]; zip")
    noisy = dr.wrap(lambda xs: None, "xs[...] ->; zip; random")
    shared = dr.wrap(lambda xs, y: None, "xs[...] ->; zip")
    with collectives():
        with pytest.raises(dr.ShardingError, match=r"xs\[0\] is on .* but ys\[0\] is on"):
            pairs(xs, xs[::-1])
        for call in (lambda: total(xs), lambda: noisy(xs), lambda: shared(xs, xs[0])):
            with pytest.raises(dr.ShardingError, match="one call for each mesh"):
                call()


@pytest.mark.parametrize("rows", [1, 5])
def test_an_idle_rank_gets_the_results_dtype(check, mesh, rows):
    signs = ("signs(Tensor x) -> Tensor", lambda x: x > x.amax() * 0, "x[...] -> [...]")
    result, seen = check(*signs, mesh, (randn(rows, 3), Shard(0)))
    assert result.placements == (Shard(0),) and 0 not in seen[0]


@pytest.mark.parametrize("word", ["sum", "mean"])
def test_an_idle_rank_adds_nothing_to_results_and_gradients(check, mesh, word):
    def poles(x, w):  # infinite where x is 1
        return getattr(w / (x - 1), word)(0)

    rule = f"x[m n], w[n] -> {word}[n]"
    check(
        "f(Tensor x, Tensor w) -> Tensor", poles, rule, mesh, (randn(5, 3), Shard(0)), (randn(3), R)
    )


def test_an_idle_rank_gets_a_size_and_an_offset_that_fit(check, mesh):
    def positions(x, count, start):
        return x * torch.arange(5, device=x.device)[start : start + count]

    rule = "x[m] -> [m]; count = size(m); start += offset(m)"
    schema = "f(Tensor x, int count, int start) -> Tensor"
    check(schema, positions, rule, mesh, (randn(5), Shard(0)), 5, 0)


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x: torch.linalg.inv(x), "x[b _ _] -> [b _ _]"),
        (lambda x: torch.linalg.inv(x), "x[b n n] -> [b n n]"),
        (lambda x: x.new_full((), x.dim()), "x[b m n] -> same[]"),
    ],
)
def test_a_kernel_that_needs_true_values_gets_them(mesh, function, rule):
    x = randn(5, 2, 2)
    assert_same(dr.wrap(function, rule)(spread(x, mesh, Shard(0))), function(x))


def test_stand_ins_decide_no_size_and_index_no_lone_row(mesh):
    ids, table = torch.full((5,), 3), randn(1, 3)
    one_hot = dr.wrap(lambda ids: torch.nn.functional.one_hot(ids), "ids[m] -> [m _]")
    assert_same(one_hot(spread(ids, mesh, Shard(0))), one_hot(ids))
    lookup = dr.wrap(lambda table, ids: table[ids], "table[_ d], ids[m] -> [m d]")
    assert_same(lookup(spread(table, mesh, R), spread(ids * 0, mesh, Shard(0))), table[ids * 0])


def test_a_total_over_lists_counts_no_stand_in(mesh):
    total = dr.wrap(lambda xs: sum(x.sum() for x in xs), "xs[...] -> sum[]; zip")
    xs = [randn(8), randn(1), randn(5, 2)]
    assert_same(total([spread(x, mesh, Shard(0)) for x in xs]), sum(x.sum() for x in xs))


@pytest.mark.parametrize("fake", [None, lambda x, w: x * w], ids=["traced", "one op"])
def test_a_compiled_idle_rank_joins_the_collectives_around_the_call(mesh, fake):
    scale = dr.wrap(lambda x, w: x * w, "x[m n], w[n] -> [m n]", fake=fake)

    def step(x, w):
        return scale(x, w.redistribute(mesh, [R])).redistribute(mesh, [R]).sin()

    x, w = randn(5, 4).requires_grad_(), randn(4).requires_grad_()
    dx, dw = spread(x, mesh, Shard(0), grad=True), spread(w, mesh, Shard(0), grad=True)
    result = torch.compile(step, fullgraph=True)(dx, dw)
    result.sum().backward()
    expected = (x * w).sin()
    assert_same(
        [result, dx.grad, dw.grad], [expected, *torch.autograd.grad(expected.sum(), (x, w))]
    )
