"""Every form of argument and result that a schema can have, against one process."""

import gc
import sys
import tracemalloc

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

import dtensor_rules as dr
from dtensor_rules.sharding.internals import callee_of
from tests.distributed.support import Kernel, assert_same, collectives, randn, spread

pytestmark = pytest.mark.distributed(world_size=4)
R = Replicate()

# How an argument of each type says which dim is summed.
CHOOSERS = {
    "bool": ([False, True], int),
    "float": ([0.25, 0.75], round),
    "str": (["rows", "columns"], ["rows", "columns"].index),
    "int[]": ([[0], [1]], sum),
    "ScalarType": ([torch.int8, torch.int16], lambda dtype: dtype.itemsize - 1),
}


@pytest.mark.parametrize("kind", CHOOSERS)
@pytest.mark.parametrize("keyword", [False, True])
def test_an_argument_picks_the_rule(mesh, kind, keyword):
    values, dim_of = CHOOSERS[kind]
    schema = f"total(Tensor x, {'*, ' * keyword}{kind} how) -> Tensor"
    total = Kernel(schema, lambda x, how: x.sum(dim_of(how))).op
    dr.register(total, lambda how: f"x[m n] -> sum[{'nm'[dim_of(how)]}]")
    x = randn(8, 8)
    dx = spread(x, mesh, Shard(0))
    if mesh.get_rank() == 1:
        total(dx, how=values[1])
    for how in values * 2:
        with collectives():
            result = total(dx, how=how)
        assert_same(result, x.sum(dim_of(how)))


def test_a_rule_function_sees_shapes_and_may_name_further_arguments(mesh):
    scan = Kernel("scan(Tensor x, int dim) -> Tensor", lambda x, dim: x.cumsum(dim)).op
    seen = []

    def rule(x):
        seen.append((x.shape, x.ndim, x.dtype))
        return "x[... _@dim ...] -> [... _ ...]"

    dr.register(scan, rule)
    x = randn(8, 4)
    for dim in (1, 0, 1, 0, -1):
        assert_same(scan(spread(x, mesh, Shard(0)), dim), x.cumsum(dim))
    assert set(seen) == {((8, 4), 2, torch.float64)}


def test_an_argument_changes_only_the_shape_of_the_result(mesh):
    head = Kernel("head(Tensor x, int k) -> Tensor", lambda x, k: x[:, :k].clone()).op
    dr.register(head, "x[m _] -> [m _]")
    x = randn(7, 6)
    for k in (2, 2, 5, 0, 2):
        assert_same(head(spread(x, mesh, Shard(0)), k), x[:, :k])


def test_a_changing_float_makes_no_new_plan(mesh):
    scale = Kernel("scale(Tensor x, float rate) -> Tensor", torch.mul).op
    plans = []
    dr.register(scale, lambda x: plans.append(x) or "x[...] -> [...]")
    x = randn(8)
    for step in range(20):
        assert_same(scale(spread(x, mesh, Shard(0)), step / 7), x * (step / 7))
    assert len(plans) == 1


@pytest.mark.distributed(world_size=2)
def test_memory_stays_flat_over_new_shapes(mesh):
    kernel = Kernel("same(Tensor x, float rate) -> Tensor", lambda x, rate: x.view_as(x))
    dr.register(kernel.op, "x[m _] -> [m _]")

    def call(lengths):
        for length in lengths:
            local = torch.empty((), device=mesh.device_type).expand(1, length)
            kernel.op(DTensor.from_local(local, mesh, [Shard(0)]), length / 3)
            kernel.calls.clear()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 attribute names, and fills slowly
        return tracemalloc.get_traced_memory()[0]

    call([1])  # what the first call imports would dwarf a leak
    tracemalloc.start()
    try:
        full, later = call(range(300, 1400)), call(range(1400, 2500))
    finally:
        tracemalloc.stop()
    assert later - full < full / 20
    assert len(callee_of(kernel.op).calls) <= 1024


def test_a_keyword_only_tensor_moves(mesh):
    mul = Kernel("mul(Tensor x, *, Tensor w) -> Tensor", lambda x, w: x * w).op
    dr.register(mul, "x[m n], w[n] -> [m n]")
    x, w = randn(64, 4), randn(4)
    dx, dw = spread(x, mesh, Shard(0)), spread(w, mesh, Shard(0))
    with collectives("all_gather"):
        result = mul(dx, w=dw)
    assert_same(result, x * w)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), R, Partial(), Partial("max")], ids=str)
def test_a_mutated_argument_is_written_back(mesh, placement):
    def scan_into(x, out):
        out.add_(x.cumsum(1))

    op = Kernel("scan_into(Tensor x, Tensor(a!) out) -> ()", scan_into).op
    dr.register(op, "x[m _], out[m _] ->")
    x, out = randn(7, 5), randn(7, 5, seed=1)
    dout = spread(out, mesh, placement)
    storage = dout.to_local().data_ptr()
    for _ in range(2):
        assert op(spread(x, mesh, Shard(0)), dout) is None
    assert dout.placements == (placement,)
    assert dout.to_local().data_ptr() == storage
    assert_same(dout, out + 2 * x.cumsum(1))


def test_one_tensor_is_both_input_and_output(mesh):
    def scan_into(x, out):
        out.copy_(x.cumsum(1))

    op = Kernel("scan_into(Tensor x, Tensor(a!) out) -> ()", scan_into).op
    dr.register(op, "x[m _], out[m _] ->")
    x = randn(8, 8)
    dx = spread(x, mesh, Shard(1))
    with collectives("all_to_all", "all_to_all"):
        op(dx, dx)
    assert_same(dx, x.cumsum(1))


def test_the_schema_decides_what_is_returned(mesh):
    def fill(x, *, out):
        out.copy_(x + 1)

    fresh = Kernel("double_(Tensor x) -> Tensor", lambda x: x * 2).op
    into = Kernel("into(Tensor x, *, Tensor(a!) out) -> ()", fill).op
    second = Kernel(
        "second(Tensor x, Tensor(a!) y) -> Tensor(a!)", lambda x, y: y.mul_(x), fake=False
    ).op
    dr.register(fresh, "x[m] -> [m]")
    dr.register(into, "x[m], out[m] ->")
    dr.register(second, "x[m], y[m] -> [m]")
    x = randn(10)
    dx = spread(x, mesh, Shard(0))
    for placement in (Shard(0), Shard(0), R):
        out = spread(x * 0, mesh, placement)
        assert into(dx, out=out) is None
        assert second(dx, out) is out
        assert_same([fresh(dx), dx, out], [x * 2, x, (x + 1) * x])


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
@pytest.mark.parametrize("first", [True, False])
def test_optional_results(mesh, first):
    maybe = Kernel("maybe(Tensor x, bool f) -> Tensor?", lambda x, f: x.sum(0) if f else None).op
    pair = Kernel(
        "pair(Tensor x, Tensor? w, bool f) -> (Tensor?, Tensor)",
        lambda x, w, f: (x.sum(1) if f else None, (x if w is None else x * w).sum(0)),
    ).op
    dr.register(maybe, "x[m n] -> sum[n]")
    dr.register(pair, "x[m n], w[n] -> sum[m], sum[n]")
    x, w = randn(5, 6), randn(6)
    dx, dw = spread(x, mesh, Shard(0), Shard(1)), spread(w, mesh, R, Shard(0))
    for _ in range(2):
        with collectives():
            results = maybe(dx, first), pair(dx, None, first), pair(dx, dw, first)
        assert_same(results, (maybe(x, first), pair(x, None, first), pair(x, w, first)))


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_lists_share_the_factors(mesh):
    op = Kernel(
        "sums(Tensor?[] xs, Tensor w) -> Tensor[]",
        lambda xs, w: [(x * w).sum(0) for x in xs if x is not None],
    ).op
    dr.register(op, "xs[m n], w[n] -> sum[n]")
    xs, w = [randn(5, 6), None, randn(5, 6, seed=1)], randn(6)
    dxs = [spread(xs[0], mesh, Shard(0), Shard(1)), None, spread(xs[2], mesh, R, Shard(1))]
    dw = spread(w, mesh, R, R)
    with collectives():
        results = op(dxs, dw)
    assert_same(results, op(xs, w))
    assert op([], dw) == []


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_zip_gives_each_tensor_its_own_plan(mesh):
    def step(params, grads, rate):
        for param, grad in zip(params, grads, strict=True):
            param.sub_(grad * rate)
        return sum(grad.square().sum() for grad in grads), [param * 2 for param in params]

    schema = "step(Tensor(a!)[] params, Tensor[] grads, Tensor rate) -> (Tensor, Tensor[])"
    kernel = Kernel(schema, step)
    dr.register(kernel.op, "params[...], grads[...] -> sum[], [...]; zip")
    shapes = [(6, 4), (7,), (2, 3, 4), (4, 4)]
    placements = [(Shard(0), Shard(1)), (Shard(0), Shard(0)), (Shard(2), Shard(0)), (R, Shard(1))]
    params, grads = ([randn(*shape, seed=seed) for shape in shapes] for seed in (0, 1))
    rate = torch.tensor(0.5, device=mesh.device_type)
    for count, moves in ((3, ()), (4, ("all_gather",))):
        dparams, dgrads = (
            [spread(t, mesh, *p) for t, p in zip(tensors[:count], placements, strict=False)]
            for tensors in (params, grads)
        )
        with collectives(*moves):
            results = kernel.op(dparams, dgrads, rate)
        updated = [param.clone() for param in params[:count]]
        assert_same((results, dparams), (step(updated, grads[:count], 0.5), updated))
    with pytest.raises(dr.ShardingError, match=r"grads has 3 tensors and params has 4"):
        kernel.op(dparams, dgrads[:3], rate)


def test_arguments_that_equal_their_defaults(mesh):
    def ramp(x, dim=-1, start=0, *, heads=8):
        assert x.shape[0] == heads
        return x.movedim(dim, -1) + torch.arange(x.shape[dim], device=x.device) + start

    op = Kernel("ramp(Tensor x, int dim=-1, int start=0, *, int heads=8) -> Tensor", ramp).op
    dr.register(op, "x[h s@dim] -> [h s]; start += offset(s); heads = size(h)")
    x = randn(8, 10)
    for placement in (Shard(0), Shard(1)):
        dx = spread(x, mesh, placement)
        with collectives():
            results = op(dx), op(dx, -1, 0, heads=8), op(dx, start=5)
        assert_same(results, (ramp(x), ramp(x), ramp(x, start=5)))


def test_a_number_among_the_results_keeps_all_whole(mesh):
    def count(x):
        return x * 2, int((x > 0).sum())

    op = Kernel("count(Tensor x) -> (Tensor, int)", count, fake=False).op
    width = Kernel("width(Tensor x) -> (Tensor, int)", lambda x: (x * 2, x.shape[1])).op
    dr.register(op, "x[m n] -> [m n]")
    dr.register(width, "x[m _] -> [m _], same[]")
    x = randn(8, 3)
    dx = spread(x, mesh, Shard(0))
    assert_same([op(dx), op(dx)], [count(x)] * 2)
    with collectives():
        assert width(dx)[1] == 3


def test_a_size_that_depends_on_data_needs_no_fake_kernel(mesh):
    op = Kernel("positive(Tensor x) -> Tensor", lambda x: x[x > 0], fake=False).op
    dr.register(op, "x[_] -> [_]")
    for seed in range(3):
        x = randn(10, seed=seed)
        for placement in (Shard(0), R):
            assert_same(op(spread(x, mesh, placement)), x[x > 0])


def test_plain_tensors(mesh):
    op = Kernel("mul(Tensor x, Tensor[] ws) -> Tensor", lambda x, ws: x * ws[0]).op
    dr.register(op, "x[...], ws[...] -> [...]")
    x, w = randn(8, 4, device=mesh.device_type), randn(4, device=mesh.device_type)
    dx = spread(x, mesh, Shard(1))
    assert_same(op(dx, [w[0]]), x * w[0])
    with implicit_replication():
        assert_same(op(dx, [w]), x * w)
    with collectives(), pytest.raises(dr.ShardingError, match=r"mul: ws\[0\] is a plain tensor"):
        op(dx, [w])
    dr.register(op, "x[...], ws[...] -> [...]; plain ws")
    with collectives():
        result = op(dx, [w])
    assert_same(result, x * w)


def test_contradictions_are_refused_before_any_collective(mesh, make_mesh):
    op = Kernel("mm(Tensor a, Tensor b, int groups) -> Tensor", lambda a, b, groups: a @ b).op
    dr.register(op, "a[m (g _)], b[(g _) n] -> sum[m n]; groups = size(g)")
    a, b = spread(randn(4, 8), mesh, Partial()), spread(randn(6, 4), mesh, Shard(1))
    elsewhere = spread(randn(8, 4), make_mesh((2, 2)), R, R)
    flat = spread(randn(8), mesh, R)
    refusals = {
        r"mm: b has shape \(6, 4\).*not a multiple of 4; g is 4 by the argument groups": b,
        r"mm: a is on DeviceMesh.*but b is on DeviceMesh": elsewhere,
        r"mm: b has shape \(8,\).*needs 2 dims": flat,
    }
    for message, second in refusals.items():
        with collectives(), pytest.raises(dr.ShardingError, match=message):
            op(a, second, 4)


def test_a_result_that_contradicts_the_rule_is_refused(mesh):
    op = Kernel("twice(Tensor x) -> Tensor", lambda x: x.repeat_interleave(2, 0)).op
    dr.register(op, "x[m _] -> [m _]")
    with pytest.raises(dr.ShardingError, match=r"twice: result 0 has shape \(4, 3\).*should be 2"):
        op(spread(randn(8, 3), mesh, Shard(0)))


def test_a_new_rule_applies_at_once(mesh):
    op = Kernel("double(Tensor x) -> Tensor", lambda x: x * 2).op
    dx = spread(randn(8), mesh, Shard(0))
    for rule, placement in [("x[m] -> [m]", Shard(0)), ("x[_] -> [_]", R)] * 2:
        dr.register(op, rule)
        assert op(dx).placements == op(dx).placements == (placement,)


def test_a_rule_outlives_a_redefinition_of_its_op(mesh):
    x = randn(8)
    for scale in (2, 3):

        @torch.library.custom_op("test_redefined::scale", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x * scale  # noqa: B023

        if scale == 2:
            dr.register(op, "x[m] -> [m]")
        assert_same(op(spread(x, mesh, Shard(0))), x * scale)


@pytest.mark.parametrize("kind", ["fake", "no fake", "wrap"])
def test_ranks_outside_the_mesh(mesh, kind):
    def function(x, w):
        return x * w, (x * w).sum()

    part = torch.distributed.DeviceMesh(mesh.device_type, [1, 3])
    rule = "x[m _], w[_] -> [m _], sum[]"
    kernel = Kernel("f(Tensor x, Tensor w) -> (Tensor, Tensor)", function, fake=kind == "fake")
    dr.register(kernel.op, rule)
    op = dr.wrap(function, rule) if kind == "wrap" else kernel.op
    x, w = randn(5, 4), randn(4)
    distribute = torch.distributed.tensor.distribute_tensor
    dx, dw = (distribute(t, part, [Shard(0)], src_data_rank=None) for t in (x, w))
    for _ in range(2):
        y, total = op(dx.requires_grad_(kind == "wrap"), dw)
    assert (y.shape, y.placements, y.dtype) == (x.shape, (Shard(0),), x.dtype)
    assert (total.shape, total.placements) == ((), (Partial(),))
    if kind == "wrap":
        y.sum().backward()
        assert dx.grad.shape == x.shape
    if part.get_coordinate() is None:
        assert (y.to_local().shape, kernel.calls) == ((0,), [])
    else:
        assert_same((y, total), function(x, w))


@pytest.mark.parametrize("dim", [1.0, "1", 2**70, torch.tensor(1)], ids=str)
def test_an_int_of_the_wrong_kind_is_named(mesh, dim):
    scan = dr.wrap(lambda x, dim: x.cumsum(dim), "x[... _@dim ...] -> [... _ ...]")
    with pytest.raises(dr.ShardingError, match="dim is "):
        scan(spread(randn(4, 4), mesh, Shard(0)), dim)
