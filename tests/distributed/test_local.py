"""`local`: rules on plain parts. test_differential_local.py tries every clause at random."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import dtensor_rules as dr
from tests.distributed.parts import compare, part, summed
from tests.distributed.support import (
    FORMS,
    Kernel,
    assert_same,
    collectives,
    give_autograd,
    in_form,
    randn,
    spread,
)

pytestmark = pytest.mark.distributed(mesh_shape=(2,), mesh_dim_names=("cp",))
GRID = pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("dp", "cp"))
LENGTHS = "all_gather"


def causal_conv(x, w):
    return F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w))


def scale(x, w):
    return x.sin() * w


def attend(q, k):
    return torch.einsum("hst,th->sh", torch.einsum("sh,th->hst", q, k).softmax(-1), k)


CONV = "x[b c s], w[c _] -> [b c s]; halo s(2, 0)"
conv = dr.wrap(causal_conv, CONV)
scaled = dr.wrap(scale, "x[s n], w[n] -> [s n]")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("lengths", "even"), [((4, 4), True), ((1, 6), False), ((5, 2), False)])
def test_a_halo_on_parts_sends_only_the_halo(mesh, form, lengths, even):
    sharded = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=[], even=even)
    sharded = in_form(lambda *args, f=sharded: f(*args), form)
    arguments = (randn(1, 1, sum(lengths)), 2), randn(1, 3)
    forward = ["all_to_all", *[LENGTHS] * (not even)]
    counts = (forward, ["all_to_all"]) if form == "eager" else ()
    for _ in range(2):
        compare(sharded, causal_conv, mesh, lengths, arguments, [2], *counts)


@pytest.mark.parametrize("form", FORMS)
def test_a_rank_whose_own_part_stays_follows_the_others_lengths(mesh, form):
    def placed(x, start=0):
        return x * (torch.arange(len(x), device=x.device) + start)

    sharded = dr.local(dr.wrap(placed, "x[s] -> [s]; start += offset(s)"), mesh, {"cp": "s"})
    step = in_form(lambda x: sharded(x), form)
    for lengths in ((3, 4), (5, 4), (4, 4), (3, 4)):
        compare(step, placed, mesh, lengths, [(randn(sum(lengths)), 0)], [0])


def test_one_graph_serves_parts_of_any_lengths(mesh):
    sharded, graphs = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=[]), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    step = torch.compile(lambda x, w: sharded(x, w), backend=backend, fullgraph=True)
    for lengths in ((3, 4), (5, 4), (4, 6), (6, 9), (7, 7)):
        arguments = (randn(1, 2, sum(lengths)), 2), randn(2, 3)
        compare(step, causal_conv, mesh, lengths, arguments, [2])
    assert len(graphs) == 2


@pytest.mark.parametrize("lengths", [(3, 3), (1, 5), (0, 4), (4, 0)])
def test_pointwise_work_sends_only_the_lengths(mesh, lengths):
    arguments = (randn(sum(lengths), 3), 0), randn(3)
    sharded = dr.local(scaled, mesh, {"cp": 0}, sum_gradients=[])
    with dr.strict():
        compare(sharded, scale, mesh, lengths, arguments, [0], [LENGTHS], [])


def test_equal_parts_send_nothing(mesh):
    sharded = dr.local(scaled, mesh, {"cp": "s"}, sum_gradients=[], even=True)
    compare(sharded, scale, mesh, (3, 3), [(randn(6, 3), 0), randn(3)], [0], [], [])


def test_a_whole_factor_is_traded_for_another_and_back(mesh):
    wrapped = dr.wrap(attend, "q[s h], k[s h] -> [s h]; whole s")
    sharded = dr.local(wrapped, mesh, {"cp": "s"})
    arguments = (randn(7, 4), 0), (randn(7, 4, seed=1), 0)
    trades = ["all_to_all"] * 3
    compare(sharded, attend, mesh, (2, 5), arguments, [0], [LENGTHS, *trades], trades)
    with dr.strict(), pytest.raises(dr.ShardingError, match=r"all_to_all of q.*Strict mode"):
        sharded(*(part(whole, 0, (2, 5), mesh) for whole, _ in arguments))


def test_results_are_finished_and_a_mean_is_weighed(mesh):
    def moments(x):
        return x.sum(0), x.mean(0), x.detach().amax(0)

    def kernel(x):
        return moments(x)[:2]

    x = randn(7, 3)
    sharded = dr.local(dr.wrap(kernel, "x[s n] -> sum[n], mean[n]"), mesh, {"cp": "s"})
    with dr.strict():
        forward = [LENGTHS, "all_reduce", "all_reduce"]
        compare(sharded, kernel, mesh, (1, 6), [(x, 0)], [None, None], forward, [])
    sharded = dr.local(dr.wrap(moments, "x[s n] -> sum[n], mean[n], max[n]"), mesh, {"cp": "s"})
    torch.testing.assert_close(sharded(part(x, 0, (1, 6), mesh)), moments(x.to(mesh.device_type)))


def test_the_caller_says_who_sums_the_gradient_of_a_replica(mesh):
    x, w = randn(5, 3), randn(3).to(mesh.device_type).requires_grad_()
    own, due = part(x, 0, (1, 4), mesh), x.sin().sum(0).to(w)
    with pytest.raises(dr.ShardingError, match=r"scale: w needs a grad.*sum_gradients=\['cp'\]"):
        dr.local(scaled, mesh, {"cp": "s"})(own, w)
    with torch.no_grad():
        assert dr.local(scaled, mesh, {"cp": "s"})(own, w).shape == own.shape
    result = dr.local(scaled, mesh, {"cp": "s"}, sum_gradients=["cp"])(own, w)
    with dr.strict(), collectives("all_reduce"):
        torch.testing.assert_close(torch.autograd.grad(result.sum(), w)[0], due)
    result = dr.local(scaled, mesh, {"cp": "s"}, sum_gradients=[])(own, w)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), w)[0], own.sin().sum(0))


def test_a_term_stays_a_term_where_every_rank_computes_all(mesh):
    def kernel(x, w):
        return x.cumsum(0) * w

    sharded = dr.local(
        dr.wrap(kernel, "x[s], w[] -> [s]; whole s"), mesh, {"cp": "s"}, sum_gradients=[]
    )
    compare(sharded, kernel, mesh, (2, 3), [(randn(5), 0), randn()], [0])


@pytest.mark.parametrize("form", FORMS)
def test_dtensor_weights_beside_plain_activations(mesh, form):
    def mlp(x, up, down):
        return (x @ up.T).tanh() @ down.T

    wrapped = dr.wrap(mlp, "x[s _], up[f _], down[_ f] -> sum[s _]; keep up, down")
    wholes = [t.requires_grad_() for t in (randn(5, 4), randn(6, 4), randn(4, 6))]
    weights = [spread(t, mesh, Shard(dim), grad=True) for dim, t in enumerate(wholes[1:])]
    own = part(wholes[0], 0, (4, 1), mesh).requires_grad_()
    sharded = dr.local(wrapped, mesh, {"cp": "s"})
    assert [step.kind for step in dr.explain(sharded, (own, *weights)).collectives] == [
        LENGTHS,
        "all_gather",
        "reduce_scatter",
    ]
    result = in_form(lambda *args: sharded(*args), form)(own, *weights)
    torch.testing.assert_close(result, part(mlp(*wholes), 0, (4, 1), mesh))
    found = torch.autograd.grad(result.sum(), (own, *weights))
    due = torch.autograd.grad(mlp(*wholes).sum(), wholes)
    torch.testing.assert_close(found[0], part(due[0], 0, (4, 1), mesh))
    assert_same(found[1:], due[1:])


def test_a_dtensor_meets_parts_of_other_lengths_by_moving_its_border(mesh):
    add = dr.local(dr.wrap(lambda a, b: a + b, "a[s n], b[s n] -> [s n]"), mesh, {"cp": "s"})
    a, b = randn(40, 2), randn(40, 2, seed=1)
    arguments = part(a, 0, (23, 17), mesh), spread(b, mesh, Shard(0))
    with collectives(LENGTHS, "all_to_all"):
        result = add(*arguments)
    assert dr.explain(add, arguments).collectives[1].bytes == b[:3].nbytes
    torch.testing.assert_close(result, part(a + b, 0, (23, 17), mesh))


@GRID
def test_a_mesh_dim_outside_splits_may_hold_unrelated_data(mesh, monkeypatch):
    monkeypatch.setenv("DTENSOR_RULES_CHECK", "1")
    row = mesh.get_local_rank("dp")
    sharded = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=[])
    lengths = (3 + row, 5)
    arguments = (randn(1 + row, 2, sum(lengths)), 2), randn(2, 3)
    compare(sharded, causal_conv, mesh["cp"], lengths, arguments, [2])
    both = dr.local(conv, mesh, {"dp": "b", "cp": "s"})
    with pytest.raises(dr.ShardingError, match=r"dim 2 of x is 3 on one rank and 4 on another"):
        both(part(*arguments[0], lengths, mesh["cp"]), arguments[1].to(mesh.device_type))


@GRID
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("even", [True, False])
def test_a_dtensor_on_a_sub_mesh_gets_its_gradient_there(mesh, form, even):
    x, w = randn(6, 4).requires_grad_(), randn(4).requires_grad_()
    own = part(part(x, 0, (3, 3), mesh, 1), 1, (2, 2), mesh, 0)
    weight = spread(w, mesh["dp"], Shard(0), grad=True)
    sharded = dr.local(scaled, mesh, {"dp": "n", "cp": "s"}, sum_gradients=["cp"], even=even)
    result = in_form(lambda *args: sharded(*args), form)(own, weight)
    (gradient,) = torch.autograd.grad(result.sum(), weight)
    assert gradient.device_mesh == mesh["dp"]
    assert_same(gradient, x.sin().sum(0))
    with pytest.raises(dr.ShardingError, match=r"w is on DeviceMesh.*has all the dims"):
        dr.local(scaled, mesh["cp"], {"cp": "s"})(own, weight)


@pytest.mark.parametrize("form", ["eager", "fullgraph"])
@pytest.mark.parametrize("lengths", [(4, 4), (5, 4), (2, 7)])
def test_our_ops_with_collectives_on_parts(mesh, lengths, form):
    size, even = sum(lengths), len(set(lengths)) == 1
    options = {"sum_gradients": [], "even": even}

    def run(op, splits, kernel, arguments, dims):
        sharded = dr.local(op, mesh, {"cp": splits}, **options)
        compare(in_form(lambda *args: sharded(*args), form), kernel, mesh, lengths, arguments, dims)

    def norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    run(dr.ops.rms_norm, "h", norm, [(randn(3, size), 1), (randn(size), 0)], [1])
    run(dr.ops.rms_norm, 0, norm, [(randn(size, 3), 0), randn(3)], [0])
    target = torch.arange(size) % 3
    target[:2] = -100
    loss = dr.ops.cross_entropy, F.cross_entropy
    run(loss[0], 0, loss[1], [(randn(size, 3), 0), (target, 0)], [None])
    run(loss[0], "v", loss[1], [(randn(3, size), 1), torch.tensor([0, size - 1, 4])], [None])


def test_a_registered_op_runs_its_own_autograd_on_the_parts(mesh):
    op = give_autograd(Kernel("conv(Tensor x, Tensor w) -> Tensor", causal_conv))
    dr.register(op, CONV)
    sharded = dr.local(op.name(), mesh, {"cp": "s"}, sum_gradients=[])
    compare(sharded, causal_conv, mesh, (2, 5), [(randn(1, 2, 7), 2), randn(2, 3)], [2])


def test_second_derivatives_and_torch_func(mesh):
    x, w = randn(1, 2, 7), randn(2, 3).to(mesh.device_type)
    sharded = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=["cp"])

    def curvature(function, x):
        x, weight = x.clone().requires_grad_(), w.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x, weight).sin().sum(), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    found, due = curvature(sharded, part(x, 2, (5, 2), mesh)), curvature(causal_conv, x.to(w))
    torch.testing.assert_close(found, (part(due[0], 2, (5, 2), mesh), due[1]))
    slope = torch.func.grad(lambda x, f: f(x, w).sin().sum())
    due = part(slope(x.to(w), causal_conv), 2, (5, 2), mesh)
    torch.testing.assert_close(slope(part(x, 2, (5, 2), mesh), sharded), due)


def test_a_rule_function_sees_global_shapes(mesh):
    seen = []

    def rule(x):
        seen.append(tuple(x.shape))
        return "x[s] -> [s]" + "; whole s" * (x.shape[0] == 7)

    sharded = dr.local(dr.wrap(lambda x: x.cumsum(0), rule), mesh, {"cp": "s"})
    compare(sharded, lambda x: x.cumsum(0), mesh, (2, 5), [(randn(7), 0)], [0])
    assert seen[-1] == (7,)


def test_explain_shows_the_parts_and_the_collective_that_finds_them(mesh):
    arguments = part(randn(1, 1, 9), 2, (3, 6), mesh), randn(1, 3).to(mesh.device_type)
    plan = dr.explain(dr.local(conv, mesh, {"cp": "s"}), arguments)
    assert [(step.tensor, step.kind) for step in plan.collectives] == [
        ("the lengths", "all_gather"),
        ("x", "halo"),
    ]
    assert "1x1x9  S2[3+6]" in str(plan)


def test_checks_in_a_job_catch_a_wrong_rule_and_a_broken_promise(mesh, monkeypatch):
    monkeypatch.setenv("DTENSOR_RULES_CHECK", "1")
    arguments = (randn(1, 2, 7), 2), randn(2, 3)
    right = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=[])
    compare(right, causal_conv, mesh, (2, 5), arguments, [2])
    x, w = part(*arguments[0], (2, 5), mesh), arguments[1].to(mesh.device_type)
    wrong = dr.local(dr.wrap(causal_conv, "x[b c s], w[c _] -> [b c s]"), mesh, {"cp": "s"})
    with pytest.raises(dr.RuleViolation, match="differs from the unsharded call"):
        wrong(x, w)
    with pytest.raises(dr.RuleViolation, match="even=True, but the ranks' tensors differ"):
        dr.local(conv, mesh, {"cp": "s"}, even=True)(x, w)
    with pytest.raises(dr.RuleViolation, match="plain tensor w differs among the ranks"):
        right(x, w + dist.get_rank())


def test_writes_reach_the_callers_parts(mesh):
    def accumulate(x, total):
        total.add_(x.cumsum(0))

    wrapped = dr.wrap(accumulate, "x[s n], total[s n] ->; whole s", mutates="total")
    x, total = (part(randn(5, 4, seed=seed), 0, (1, 4), mesh) for seed in range(2))
    dr.local(wrapped, mesh, {"cp": "s"})(x, total)
    due = randn(5, 4, seed=1) + randn(5, 4).cumsum(0)
    torch.testing.assert_close(total, part(due, 0, (1, 4), mesh))


def test_it_can_be_copied_and_pickled(mesh):
    sharded = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=iter([]))
    for clone in (copy.deepcopy(sharded), pickle.loads(pickle.dumps(sharded))):
        compare(clone, causal_conv, mesh, (2, 5), [(randn(1, 2, 7), 2), randn(2, 3)], [2])


def test_replicas_draw_alike_and_parts_differently(mesh):
    noisy = dr.wrap(lambda x: torch.rand_like(x), "x[s] -> [s]; random")
    torch.manual_seed(0)
    draws = dr.local(noisy, mesh, {"cp": "s"})(torch.zeros(4, device=mesh.device_type))
    assert not torch.allclose(summed(draws, mesh), 2 * draws)
    torch.manual_seed(dist.get_rank())
    draws = dr.local(noisy, mesh, {})(torch.zeros(4, device=mesh.device_type))
    torch.testing.assert_close(summed(draws, mesh), 2 * draws)


def test_a_moved_shard_has_plain_strides_on_a_dim_of_size_1(mesh):
    seen = []

    def kernel(x):
        seen.append((x.stride(), torch.empty(x.shape).stride()))
        return x * 2

    sharded = dr.local(dr.wrap(kernel, "x[_ s _] -> [_ s _]"), mesh, {"cp": "s"})
    compare(sharded, lambda x: x * 2, mesh, (0, 3), [(randn(2, 3, 4), 1)], [1])
    assert seen and all(found == due for found, due in seen)


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_part_of_a_kernel_that_needs_rows(mesh, form):
    sharded = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=[])
    step = in_form(lambda *args: sharded(*args), form)
    for lengths in ((0, 3), (2, 0)):
        compare(
            step, causal_conv, mesh, lengths, [(randn(2, 3, sum(lengths)), 2), randn(3, 3)], [2]
        )


@pytest.mark.parametrize("even", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_local_inside_a_rule_on_the_same_ranks_is_refused(mesh, device, even, compiled):
    inner = dr.local(scaled, mesh, {"cp": "s"}, sum_gradients=["cp"], even=even)
    outer = dr.wrap(lambda x, w: inner(x, w), "x[s n], w[n] -> [s n]; plain w")
    x, w = randn(4, 2).to(device), randn(2).to(device).requires_grad_()
    inner(x, w)
    for call, given in (
        (outer, spread(x, mesh, Shard(0))),
        (dr.local(outer, mesh, {"cp": "s"}, sum_gradients=["cp"], even=even), x),
    ):
        step = torch.compile(
            lambda *args, f=call: f(*args), backend="aot_eager", disable=not compiled
        )
        with pytest.raises(dr.ShardingError, match="over mesh dim cp, but is called inside"):
            step(given, w)
    assert inner(x, w).shape == x.shape


@GRID
@pytest.mark.parametrize("even", [False, True])
def test_local_inside_a_rule_on_other_ranks(mesh, device, even):
    inner = dr.local(conv, mesh, {"cp": "s"}, sum_gradients=["cp"], even=even)
    outer = dr.wrap(lambda x, w: inner(x, w), "x[b _ _], w[_ _] -> [b _ _]")
    outer = dr.local(outer, mesh, {"dp": "b"}, sum_gradients=["dp"], even=even)
    x, w = randn(2, 3, 6).to(device), randn(3, 3).to(device).requires_grad_()

    def own(whole):
        return part(part(whole, 0, (1, 1), mesh, 0), 2, (3, 3), mesh, 1)

    found, due = outer(own(x), w), causal_conv(x, w)
    torch.testing.assert_close(found, own(due))
    torch.testing.assert_close(*(torch.autograd.grad(it.square().sum(), w) for it in (found, due)))


@GRID
def test_local_is_refused_inside_a_rule_whose_dtensor_is_split_over_its_ranks(mesh, device):
    inner = dr.local(scaled, mesh, {"dp": "n"}, sum_gradients=[])
    outer = dr.wrap(lambda x, w: inner(x, w), "x[s n], w[n] -> [s n]")
    outer = dr.local(outer, mesh, {"cp": "s"}, sum_gradients=[])
    with pytest.raises(dr.ShardingError, match="over mesh dim dp, but is called inside"):
        outer(randn(3, 4).to(device), spread(randn(4), mesh["dp"], Shard(0)))


def test_ranks_that_pass_unlike_tensors_are_told(mesh, device):
    sharded = dr.local(dr.wrap(lambda x, w: x, "x[s ...] -> [s ...]"), mesh, {"cp": "s"})
    x, first = randn(3, 2).to(device), dist.get_rank() == 0
    for args, message in (
        ((x.clone().requires_grad_(first), None), "x needs a gradient on some ranks only"),
        ((x.float() if first else x, None), "x has another dtype or number of dims"),
        ((x[0] if first else x, None), "x has another dtype or number of dims"),
        ((x, x if first else None), "(w|an argument) has .* or is no tensor there"),
    ):
        with pytest.raises(dr.ShardingError, match=message):
            sharded(*args)
    assert torch.equal(sharded(x, None), x)


def test_bad_input_is_refused_on_every_rank(mesh):
    for arguments, message in [
        ((scale, mesh, {"cp": "s"}), "scale has no rule.*wrap"),
        ((scaled, mesh.get_group(), {"cp": "s"}), "Pass a DeviceMesh"),
        ((scaled, mesh, "s"), "splits is a str"),
        ((scaled, mesh, {"tp": "s"}), "mesh dim 'tp'.*Its dims are cp"),
        ((scaled, mesh, {"cp": "seq"}), "'seq', which is no factor"),
        ((scaled, mesh, {"cp": Replicate()}), "Give a factor"),
    ]:
        with pytest.raises((dr.RuleError, dr.ShardingError), match=message):
            dr.local(*arguments)
    with pytest.raises(dr.ShardingError, match="sum_gradients is True"):
        dr.local(scaled, mesh, {"cp": "s"}, sum_gradients=True)

    def call(rule, splits, *lengths):
        tensors = [part(randn(sum(it), 2), 0, it, mesh) for it in lengths]
        dr.local(dr.wrap(lambda a, b=None: a, rule), mesh, {"cp": splits})(*tensors)

    for arguments, message in [
        (("a[_ n] -> [_ n]", 0, (2, 2)), "which has no name.*whole"),
        (("a[s n] -> [s n]", 2, (2, 2)), "is 2, but a has 2 dims"),
        (("a[s n] -> [s n]", "n", (2, 3)), "dim 0 of a is 2 on one rank and 3 on another"),
        (("a[s n], b[s n] -> [s n]", "s", (2, 3), (3, 2)), "a and b are cut at different places"),
        (("a[s n], b[s n] -> [s n]", "s", (2, 2), (4, 4)), "sizes of all ranks' parts together"),
        (("a[(s 2) n] -> [(s 2) n]", "s", (3, 5)), "ends inside a step"),
    ]:
        with pytest.raises(dr.ShardingError, match=message):
            call(*arguments)
