"""`verify` on `like`, `whole`, `random`, `const`, `scratch`, and elements of lists."""

import random

import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from tests.checking.ops import op, randn
from tests.checking.test_verify import rejects

RANDOM = "x[m n] -> [m n]; random"


def test_like_is_tried_with_its_operand_split_along_each_dim(capfd):
    def project(x, w):
        print((len(x), len(w)))
        return x @ w.t() @ w

    rule = "x[s _], w[f _] -> sum[s _]; keep w; like x"
    coverage = dr.verify(project, (randn(7, 3), randn(4, 3)), rule=rule)
    assert coverage.gradients == ["x", "w"] and "(7, 2)" in capfd.readouterr().out
    rejects(project, (randn(7, 3), randn(4, 3)), rule.replace("sum", "same"), r"write `sum\[s _\]`")


def test_whole_passes_what_a_split_would_break():
    args = (randn(6, 4),)
    rejects(lambda x: x.cumsum(0), args, "x[s h] -> [s h]; like x", "s is split")
    coverage = dr.verify(lambda x: x.cumsum(0), args, rule="x[s h] -> [s h]; whole s; like x")
    assert {choice for trial in coverage.trials for choice in trial.choices} == {"", "h"}
    assert not any("s stays whole" in text for text in coverage.untested)


def test_const_must_be_true():
    schema, rule = (
        "f(Tensor x, Tensor(a!) table) -> Tensor",
        "x[m _], table[_] -> [m _]; const table",
    )
    args = randn(6, 4), randn(4)
    assert dr.verify(op(schema, torch.mul), args, rule=rule).trials
    rejects(
        op(schema, lambda x, table: x * table.mul_(2)), args, rule, "changes table.\nRemove table"
    )


def test_scratch_may_end_with_any_values_but_results_may_not():
    def total(x, work):
        work.copy_(x.sum(0))
        return work * 2

    args, rule = (randn(6, 4), randn(4)), "x[m _], work[_] -> sum[_]"
    rejects(total, args, rule, r"wrote to work.*mutates=\['work'\].*scratch work")
    assert dr.verify(total, args, rule=f"{rule}; scratch work").gradients == ["x", "work"]
    rejects(total, args, "x[m _], work[_] -> same[_]; scratch work", r"write `sum\[_\]`")


def test_the_cure_may_be_an_element_of_a_list():
    def ramp(x, shape, starts):
        return x.reshape(shape) + torch.arange(shape[1]) + starts[1]

    args = randn(6, 4), [6, 4], [0, 2]
    rejects(ramp, args, "x[m _] -> [m _]", r"add `shape\[0\] = size\(m\)`")
    rule = "x[m n] -> [m n]; shape[0] = size(m); shape[1] = size(n)"
    rejects(ramp, args, rule, r"add `starts\[1\] \+= offset\(n\)`")
    assert dr.verify(ramp, args, rule=f"{rule}; starts[1] += offset(n)").gradients == ["x"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.3),
        lambda x: x + torch.randn_like(x),
        lambda x: x * (torch.rand(x.shape) > 0.5),
    ],
    ids=["dropout", "noise", "mask"],
)
def test_random_passes_kernels_that_draw_from_the_default_generator(function):
    state = torch.get_rng_state()
    rejects(function, (randn(10, 10),), "x[m n] -> [m n]", "Add `random`")
    coverage = dr.verify(function, (randn(10, 10),), rule=RANDOM)
    assert (coverage.gradients, coverage.untested) == (["x"], [])
    assert torch.equal(state, torch.get_rng_state())


def test_random_passes_an_op_with_a_generator():
    def noise(x, gen):
        return x + torch.rand(x.shape, generator=gen)

    gen = torch.Generator().manual_seed(1)
    state = gen.get_state()
    subject = op("noise(Tensor x, Generator? gen) -> Tensor", noise, fake=False)
    assert dr.verify(subject, (randn(10, 10), gen), rule=RANDOM).untested == []
    assert torch.equal(state, gen.get_state())


def test_random_hides_no_wrong_split():
    rejects(lambda x: F.dropout(x.softmax(1), 0.3), (randn(8, 6),), RANDOM, "n is split")


def test_replicas_must_agree():
    own = random.Random(0)
    rejects(lambda x: x * own.random(), (randn(8, 6),), RANDOM, "Replicas differ")


def test_shards_must_differ():
    def reseeding(x):
        torch.manual_seed(0)
        return F.dropout(x, 0.3)

    def private(x):
        return x * torch.rand(x.shape, generator=torch.Generator().manual_seed(0))

    for function in (reseeding, private):
        rejects(function, (randn(8, 6),), RANDOM, "do not follow from the seed")


@pytest.mark.parametrize("saves_seed", [True, False])
def test_backward_must_see_the_numbers_of_forward(saves_seed):
    def mask(like, seed):
        return torch.rand(like.shape, generator=torch.Generator().manual_seed(seed)) > 0.3

    class Drop(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.seed = int(torch.randint(1 << 30, ()))
            return x * mask(x, ctx.seed)

        @staticmethod
        def backward(ctx, gradient):
            seed = ctx.seed if saves_seed else int(torch.randint(1 << 30, ()))
            return gradient * mask(gradient, seed)

    if saves_seed:
        assert dr.verify(Drop.apply, (randn(8, 6),), rule=RANDOM).trials
    else:
        rejects(Drop.apply, (randn(8, 6),), RANDOM, "The backward pass draws anew")


def test_it_says_what_a_random_rule_was_not_tried_on():
    coverage = dr.verify(lambda x: F.dropout(x * 2, 0.0), (randn(10, 10),), rule=RANDOM)
    assert coverage.untested == ["random numbers: the sample's call draws none"]
    coverage = dr.verify(lambda x: x + torch.randint(9, x.shape), (randn(10, 10),), rule=RANDOM)
    assert "values against one process" in coverage.untested[0]


def test_infer_declares_what_a_function_writes_to(capsys):
    def step(p, g):
        p.sub_(g)

    dr.infer(step, (randn(6, 4), randn(6, 4)))
    assert capsys.readouterr().out.endswith('mutates=["p"])\n')


def _drop_path(x):
    return x * x.new_empty(len(x), 1).bernoulli_(0.5)


@pytest.mark.parametrize(
    "function",
    [
        _drop_path,
        lambda x: _drop_path(F.dropout(x, 0.2)),
        lambda x: x * torch.randint(2, (len(x), 1)),
    ],
    ids=["drop-path", "after dropout", "draws that cannot be replaced"],
)
def test_one_draw_must_not_serve_several_shards(function):
    options = {"gradients": False}
    rejects(function, (randn(4, 4),), RANDOM, "n is split[\\s\\S]*one draw", **options)
    assert dr.verify(function, (randn(4, 4),), rule="x[m _] -> [m _]; random", **options).trials


def test_a_mask_must_not_be_drawn_for_each_term_of_a_sum():
    rule = "x[_ k] -> sum[_]; random"
    rejects(lambda x: F.dropout(x.sum(1), 0.5), (torch.zeros(6, 4),), rule, "one draw of shape 6")


def test_the_elements_of_zip_must_not_depend_on_each_other():
    def clip(gs, limit):
        norm = torch.stack([g.norm() for g in gs]).norm()
        return [g * (limit / norm).clamp(max=1) for g in gs]

    def clip_each(gs, limit):
        return [clip([g], limit)[0] for g in gs]

    args, rule = ([randn(4), randn(6)], 9.0), "gs[_] -> [_]; zip"
    rejects(clip, args, rule, r"depend on each other.*\n.*result 0\[0\] is wrong")
    assert dr.verify(clip_each, args, rule=rule).trials
    assert "the sample has only one" in str(dr.verify(clip, ([randn(4)], 9.0), rule=rule))


@pytest.mark.parametrize(("right", "wrong"), [("whole", "term"), ("term", "whole")])
def test_the_cure_for_a_wrong_backward_clause_is_the_other(right, wrong):
    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shard):
            ctx.shard = shard
            return shard.all_reduce(x.clone(), "m")

        @staticmethod
        def backward(ctx, grad):
            return grad if right == "whole" else ctx.shard.all_reduce(grad.clone(), "m"), None

    options = {"collective": lambda shard, x: Total.apply(x.sum(0), shard)}
    args, rule = (lambda x: x.sum(0), (randn(4, 2),)), "x[m _] -> [_]; collective m; backward "
    rejects(*args, rule + wrong, f"write `backward {right}` in place of", **options)
    assert dr.verify(*args, rule=rule + right, **options).gradients == ["x"]
