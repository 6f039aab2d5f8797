"""All ranks run the same backward steps, whatever their kernels did."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.support import assert_same, collectives, randn, spread

pytestmark = pytest.mark.distributed(world_size=2)
R, S0 = Replicate(), Shard(0)


def experts(x, ids, w, first=0):
    out = torch.zeros_like(x)
    for e, weight in enumerate(w):
        if (chosen := ids == first + e).any():
            out = out + chosen[:, None] * (x @ weight).sin()
    return out


def derivatives(function, leaves, order):
    loss = function().square().sum()
    options = {"create_graph": order > 1, "materialize_grads": True}
    first = torch.autograd.grad(loss, leaves, **options)
    if order == 1:
        return first
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves, **options)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("placement", [R, S0], ids=str)
def test_a_rank_whose_experts_are_idle(mesh, placement, order):
    rule = "x[t _], ids[t], w[e _ _] -> sum[t _]; first += offset(e); keep w"
    wrapped = dr.wrap(experts, rule)
    x, w, ids = (
        randn(4, 3).requires_grad_(),
        randn(4, 3, 3).requires_grad_(),
        torch.tensor([0, 0, 1, 1]),
    )
    dx, dw = spread(x, mesh, placement, grad=True), spread(w, mesh, S0, grad=True)
    for _ in range(2):
        found = derivatives(lambda: wrapped(dx * 2, spread(ids, mesh, R), dw), (dx, dw), order)
        assert_same(found, derivatives(lambda: experts(x * 2, ids, w), (x, w), order))


@pytest.mark.parametrize("order", [1, 2])
def test_ranks_that_use_different_weights_of_a_list(mesh, order):
    wrapped = dr.wrap(experts, "x[t _], ids[t], w[_ _] -> [t _]; plain w")
    x, ids = (
        randn(4, 3, device=mesh.device_type),
        torch.tensor([0, 1, 2, 2], device=mesh.device_type),
    )
    ws = [randn(3, 3, seed=seed, device=x.device).requires_grad_() for seed in range(3)]
    dx, dids = spread(x, mesh, S0), spread(ids, mesh, S0)
    found = derivatives(lambda: wrapped(dx, dids, ws), ws, order)
    torch.testing.assert_close(found, derivatives(lambda: experts(x, ids, ws), ws, order))


@pytest.mark.parametrize("ids", [[0, 0, 1, 1], [2, 3, 3, 2]], ids=str)
def test_checkpointing_repeats_the_collectives_on_an_idle_rank_too(mesh, ids):
    wrapped = dr.wrap(
        experts, "x[t _], ids[t], w[e _ _] -> sum[t _]; first += offset(e); keep w; like x"
    )
    x, w, ids = randn(4, 3).requires_grad_(), randn(4, 3, 3).requires_grad_(), torch.tensor(ids)
    dx, dw, dids = (
        spread(x, mesh, S0, grad=True),
        spread(w, mesh, S0, grad=True),
        spread(ids, mesh, R),
    )

    def twice(x):
        return wrapped(wrapped(x, dids, dw), dids, dw)

    found = derivatives(lambda: checkpoint(twice, dx, use_reentrant=False), (dx, dw), 1)
    assert_same(found, derivatives(lambda: experts(experts(x, ids, w), ids, w), (x, w), 1))


def test_an_output_argument_that_an_idle_rank_leaves_alone(mesh):
    def add_into(x, w, out):
        if x.any():
            out.add_(x * w)

    x, w = randn(4, 2), randn(2).requires_grad_()
    x[2:] = 0
    dw, out = spread(w, mesh, S0, grad=True), spread(x * 0, mesh, S0)
    dr.wrap(add_into, "x[m _], w[_], out[m _] ->", mutates="out")(spread(x, mesh, S0), dw, out)
    out.square().sum().backward()
    assert_same(dw.grad, torch.autograd.grad((x * w).square().sum(), w)[0])


def test_only_the_gradients_that_are_asked_for_are_sent(mesh):
    scale = dr.wrap(torch.mul, "_0[m _], _1[_] -> [m _]")
    x, w = spread(randn(8, 4), mesh, S0, grad=True), spread(randn(4), mesh, S0, grad=True)
    result = scale(x, w)
    with collectives():
        torch.autograd.grad(result, x, x.detach())


@pytest.mark.parametrize("form", ["eager", "second order", "compiled"])
@pytest.mark.parametrize("last_sends", ["its tail", "zeros"])
def test_a_collective_that_one_rank_does_not_use(mesh, form, last_sends):
    def shifted(x):
        return x + torch.cat([x[:1] * 0, x[:-1].sin()])

    def over_ranks(shard, x):
        first = shard.offset("m") == 0
        tails = shard.all_gather(
            x[-1:].sin() if first or last_sends != "zeros" else x.new_zeros(1), "m"
        )
        return x + torch.cat([x[:1] * 0 if first else tails[0], x[:-1].sin()])

    wrapped = dr.wrap(shifted, "x[m] -> [m]; collective m", collective=over_ranks)
    if form == "compiled":
        torch.compiler.reset()
        wrapped = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    x = randn(7).requires_grad_()
    dx, order = spread(x, mesh, S0, grad=True), 1 + (form == "second order")
    for _ in range(2):
        found = derivatives(lambda: wrapped(dx), (dx,), order)
        assert_same(found, derivatives(lambda: shifted(x), (x,), order))


class Total(torch.autograd.Function):
    """As vocabulary-parallel losses are written."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        dist.all_reduce(total := x.square().sum())
        return total

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("expects", "collective"),
    [
        ("whole", lambda shard, x: Total.apply(x)),
        ("term", lambda shard, x: dist_nn.all_reduce(x.square().sum())),
    ],
    ids=["whole", "term"],
)
def test_a_collective_without_shard_must_say_what_its_backward_expects(mesh, expects, collective):
    x, rule = randn(7), "x[m] -> []; collective m"
    dx = spread(x, mesh, S0, grad=True)
    silent = dr.wrap(lambda x: x.square().sum(), rule, collective=collective)
    with torch.no_grad():
        assert_same(silent(dx), x.square().sum())
    with pytest.raises(dr.ShardingError, match=r"without shard.*backward whole.*backward term"):
        silent(dx)
    dr.wrap(lambda x: x.square().sum(), f"{rule}; backward {expects}", collective=collective)(
        dx
    ).backward()
    assert_same(dx.grad, 2 * x)


def test_an_operand_that_joins_after_a_whole_reduction_is_refused(mesh):
    rule = "x[m], scale[] -> []; collective m; backward whole"
    x, scale = randn(7).requires_grad_(), randn(seed=1).requires_grad_()
    dx, dscale = spread(x, mesh, S0, grad=True), spread(scale, mesh, R, grad=True)

    def total(x, scale):
        return (x * scale).square().sum()

    late = dr.wrap(total, rule, collective=lambda shard, x, scale: Total.apply(x) * scale.square())
    with pytest.raises(dr.ShardingError, match="uses scale after a reduction"):
        late(dx, dscale)
    early = dr.wrap(total, rule, collective=lambda shard, x, scale: Total.apply(x * scale) * 1)
    found = derivatives(lambda: early(dx, dscale), (dx, dscale), 1)
    assert_same(found, derivatives(lambda: total(x, scale), (x, scale), 1))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_reentrant_checkpoint_around_a_collective_needs_the_clause(mesh, retain_graph):
    def over_ranks(shard, x):
        return checkpoint(lambda t: shard.all_reduce(t.square().sum(), "m"), x, use_reentrant=True)

    x, rule = randn(7), "x[m] -> []; collective m"
    dx = spread(x, mesh, S0, grad=True)
    silent, stated = (
        dr.wrap(lambda x: x.square().sum(), rule + clause, collective=over_ranks)
        for clause in ("", "; backward term")
    )
    with pytest.raises(dr.ShardingError, match=r"reentrant checkpoint.*backward term"):
        silent(dx).backward(retain_graph=retain_graph)
    stated(dx).backward(retain_graph=retain_graph)
    assert_same(dx.grad, 2 * x)


def test_an_idle_rank_sends_its_zeros_in_the_compiled_backward_pass_too(mesh):
    def head(x, w, start):
        if start >= 2:
            return x.new_zeros(x.shape)
        return x.sin() * w * (torch.arange(x.shape[0], device=x.device) + start < 2)[:, None]

    torch.compiler.reset()
    wrapped = dr.wrap(head, "x[m n], w[n] -> [m n]; start += offset(m); whole n")
    step = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    x, w = randn(4, 6).requires_grad_(), randn(6, seed=1).requires_grad_()
    dx, dw = spread(x, mesh, S0, grad=True), spread(w, mesh, S0, grad=True)
    for _ in range(2):
        found = derivatives(lambda: step(dx, dw, 0), (dx, dw), 1)
        assert_same(found, derivatives(lambda: head(x, w, 0), (x, w), 1))
