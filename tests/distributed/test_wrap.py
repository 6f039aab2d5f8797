"""Rules on functions: kernels that see only pointers, mutation, and autograd's corners."""

import collections
import logging

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.pointers import Scale, copy_by_pointer
from tests.distributed.support import Kernel, assert_same, collectives, randn, spread

pytestmark = pytest.mark.distributed(world_size=4)
R = Replicate()


def leaves(mesh, *pairs):
    wholes = [whole.to(mesh.device_type, copy=True).requires_grad_() for whole, _ in pairs]
    return wholes, [spread(whole, mesh, placement, grad=True) for whole, placement in pairs]


def test_an_autograd_function_around_a_raw_kernel(mesh):
    scale = dr.wrap(Scale.apply, "x[m n], weight[n] -> [m n]")
    wholes, shards = leaves(mesh, (randn(7, 3), Shard(0)), (randn(3), R))
    seed = randn(7, 3, seed=1, device=mesh.device_type)
    for _ in range(2):
        with collectives():
            result = scale(*shards)
            gradients = torch.autograd.grad(result, shards, spread(seed, mesh, Shard(0)))
        assert gradients[1].placements == (Partial(),)
        expected = torch.mul(*wholes)
        assert_same((result, gradients), (expected, torch.autograd.grad(expected, wholes, seed)))


def test_a_compiled_function_without_a_signature(mesh):
    matmul = dr.wrap(torch._C._nn.linear, "_0[m k], _1[n k] -> sum[m n]")
    x, w = randn(3, 8), randn(5, 8)
    for _ in range(2):
        with collectives():
            result = matmul(spread(x, mesh, Shard(1)), spread(w, mesh, Shard(1)))
        assert_same(result, x @ w.t())


def test_plain_tensors_pass_straight_through(mesh):
    x = randn(3)
    assert dr.wrap(lambda x, more: x, "x[m n] -> [m n]")(x, {"a": [x]}) is x


def test_a_gathered_weight_gets_its_gradient_in_shards(mesh):
    scale = dr.wrap(torch.mul, "_0[m _], _1[_] -> [m _]")
    wholes, shards = leaves(mesh, (randn(8, 6), Shard(0)), (randn(6), Shard(0)))
    with collectives("all_gather", "reduce_scatter"):
        scale(*shards).sum().backward()
    torch.mul(*wholes).sum().backward()
    assert shards[1].grad.placements == (Shard(0),)
    assert_same([t.grad for t in shards], [t.grad for t in wholes])


def test_a_plain_operand_gets_its_whole_gradient(mesh):
    scale = dr.wrap(lambda x, table, gain: x * table * gain, "x[m], table[m] -> [m]; plain table")
    x = randn(7, device=mesh.device_type)
    table, gain = (randn(*shape, seed=1, device=x.device).requires_grad_() for shape in ((7,), ()))
    found = torch.autograd.grad(scale(spread(x, mesh, Shard(0)), table, gain).sum(), (table, gain))
    torch.testing.assert_close(found, torch.autograd.grad((x * table * gain).sum(), (table, gain)))


def test_second_derivatives_and_checkpointing(mesh):
    def function(x, w):
        return (x * w).sin().mean(0)

    def derivatives(function, x, w):
        result = checkpoint(function, x, w, use_reentrant=False)
        first = torch.autograd.grad(result.square().sum(), (x, w), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), (x, w))

    wholes, shards = leaves(mesh, (randn(7, 3), Shard(0)), (randn(3), R))
    wrapped = dr.wrap(function, "x[m n], w[n] -> mean[n]")
    assert_same(derivatives(wrapped, *shards), derivatives(function, *wholes))


def test_a_collective_with_its_own_backward_gets_the_whole_gradient(mesh):
    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, shard, x):
            ctx.save_for_backward(x)
            return shard.all_reduce(x.square().sum(), "m")

        @staticmethod
        def backward(ctx, gradient):
            return None, 2 * gradient * ctx.saved_tensors[0]

    total = dr.wrap(lambda x: x.square().sum(), "x[m] -> []; collective m", collective=Total.apply)
    (x,), (dx,) = leaves(mesh, (randn(7), Shard(0)))
    with collectives("all_reduce"):
        total(dx).backward()
    assert_same(dx.grad, 2 * x)


def test_autograd_notices_writes_to_what_it_saved(mesh):
    exp = dr.wrap(lambda x: x.sin().exp(), "x[m] -> [m]")
    for written in range(2):
        _, (x,) = leaves(mesh, (randn(8), Shard(0)))
        result = exp(x)
        with torch.no_grad():
            (x, result)[written].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), R], ids=str)
@pytest.mark.parametrize("write", [copy_by_pointer, lambda source, out: out.copy_(source)])
def test_a_function_that_returns_nothing_writes_back(mesh, placement, write):
    def scan_into(x, out):
        write(x.cumsum(1), out)

    scan = dr.wrap(scan_into, "x[m _], out[m _] ->")
    for seed in range(3):
        x = randn(8, 4, seed=seed)
        out = spread(x * 0, mesh, placement)
        assert scan(spread(x, mesh, Shard(0)), out) is None
        assert out.placements == (placement,)
        assert_same(out, x.cumsum(1))


def test_a_write_through_a_pointer_must_be_declared(mesh):
    def track(x, amax):
        copy_by_pointer(x.abs().max(), amax)
        return x * 2

    x, rule = randn(8), "x[m], amax[] -> [m]"
    dx, amax = spread(x, mesh, Shard(0)), spread(x[0] * 0, mesh, R)
    with pytest.raises(dr.ShardingError, match=r"track wrote to amax.*mutates=\['amax'\]"):
        dr.wrap(track, rule)(dx, amax)
    assert_same(amax, x[0] * 0)
    assert_same((dr.wrap(track, rule, mutates="amax")(dx, amax), amax), (x * 2, x.abs().max()))


@pytest.mark.parametrize(
    ("placement", "mutates"), [(Shard(0), None), (Shard(0), "x"), (Shard(1), "x")], ids=str
)
def test_gradients_pass_through_a_mutated_argument(mesh, placement, mutates):
    def function(x, w):
        return x.mul_(w).cumsum_(1)

    def gradients(function, x, w):
        h = x * 2
        assert function(h, w) is h
        return h, torch.autograd.grad(h.square().sum(), (x, w))

    wholes, shards = leaves(mesh, (randn(8, 4), placement), (randn(4), R))
    wrapped = dr.wrap(function, "x[m _], w[_] -> [m _]", mutates=mutates)
    for _ in range(2):
        assert_same(gradients(wrapped, *shards), gradients(function, *wholes))


def test_results_keep_their_containers(mesh):
    Pair = collections.namedtuple("Pair", "parts nothing total")
    rule = "x[m _] -> [m _], [m _], sum[]"
    split = dr.wrap(lambda x: Pair(list(x.chunk(2, 1)), None, x.sum()), rule)
    x = randn(8, 4)
    for _ in range(2):
        result = split(spread(x, mesh, Shard(0)))
        assert type(result) is Pair
        assert_same(result, (list(x.chunk(2, 1)), None, x.sum()))


def test_a_number_for_a_linear_operand_is_added_once(mesh):
    add = dr.wrap(lambda a, b: a + b, "a[...], b[...] -> [...]; linear a+b")
    x = randn(8)
    assert_same(add(spread(x, mesh, Partial()), 2.0), x + 2)
    with collectives():
        add(spread(x, mesh, Shard(0)), 2.0)


def test_what_a_rule_cannot_describe_is_refused(mesh):
    x = spread(randn(8), mesh, Shard(0))
    weight = randn(device=mesh.device_type).requires_grad_()
    refusals = {
        r"x holds DTensors in a dict": (lambda x: x["a"], {"a": x}),
        r"returned a dict": (lambda x: {"a": x}, x),
        r"result 0 is a DTensor": (lambda _: x, x),
        r"needs a gradient and is not an argument": (lambda x: x * weight, x),
    }
    for message, (function, argument) in refusals.items():
        with pytest.raises(dr.ShardingError, match=message):
            dr.wrap(function, "_0[m] -> [m]")(argument)


def test_explain_runs_nothing_and_matches_the_call(mesh):
    kernel = Kernel("scan(Tensor x, Tensor w) -> Tensor", lambda x, w: x.cumsum(1) * w)
    dr.register(kernel.op, "x[m _], w[_] -> [m _]")
    x, w = spread(randn(8, 4), mesh, Shard(1)), spread(randn(4), mesh, Partial())
    with collectives():
        plan = dr.explain(kernel.op, (x,), {"w": w})
    assert not kernel.calls
    steps = [(step.tensor, step.kind, step.bytes) for step in plan.collectives]
    assert steps == [("x", "all_to_all", 48), ("w", "all_reduce", 48)]
    assert "dim 1 is _, so it stays whole" in str(plan)
    assert "the rule does not say linear w" in str(plan)
    with collectives("all_to_all", "all_reduce"):
        kernel.op(x, w)
    with pytest.raises(dr.ShardingError, match="the argument w is missing"):
        dr.explain(kernel.op, (x,))
    assert dr.explain(dr.ops.softmax, (x,)).runs_collective


def test_each_new_plan_that_communicates_logs_one_line(mesh, caplog):
    flip = dr.wrap(lambda x: x.flip(0), "x[_ n] -> [_ n]")
    with caplog.at_level(logging.INFO, "dtensor_rules"):
        for placement in (Shard(0), Shard(0), Shard(1), R):
            flip(spread(randn(8, 4), mesh, placement))
    (line,) = caplog.messages
    assert "all_to_all of x" in line
    assert "\n" not in line


def test_strict_mode_refuses_before_any_collective(mesh):
    flip = dr.wrap(lambda x: x.flip(0), "x[_ n] -> [_ n]")
    rows, columns = (spread(randn(8, 4), mesh, Shard(dim), grad=True) for dim in range(2))
    flip(rows)
    with dr.strict(), collectives():
        result = flip(columns)
        with pytest.raises(dr.ShardingError, match=r"all_to_all of x.*Strict mode"):
            flip(rows)
        with pytest.raises(dr.ShardingError, match=r"gradient of .*result 0 .*Strict mode"):
            result.backward(rows)
    assert isinstance(flip(rows), DTensor)
