"""Rules that look right and run without complaint, each beside the rule that is right."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from tests.checking import ops
from tests.checking.ops import integers, op, randn

HEADS = (randn(2, 8, 3, 2), randn(2, 2, 3, 2, seed=1), randn(2, 2, 3, 2, seed=2))
GROUPED = "q[_ (h _) _ _], k[_ h _ _], v[_ h _ _] -> [_ (h _) _ _]"

# The op, a sample, the naive rule, what its violation says, and the right rule.
CASES = {
    "mean": (
        ops.mean,
        (randn(7, 3),),
        "x[m n] -> sum[n]",
        r"write `mean\[n\]`",
        "x[m n] -> mean[n]",
    ),
    "ignored targets": (
        ops.loss,
        (randn(8, 5), integers(5, 8)),
        "logits[m _], target[m] -> mean[]",
        "m is split over 2 ranks",
        "logits[_ _], target[_] -> []",
    ),
    "packed pieces": (
        ops.packed,
        (randn(2, 8),),
        "x[m (f 2)] -> [m f]",
        r"passes on the sample: x\[\.\.\. \(2 n\)\]",
        "x[m (2 f)] -> [m f]",
    ),
    "packed pieces of odd width": (
        ops.packed,
        (randn(2, 6),),
        "x[m f] -> [m f]",
        "dim 1 should be 6",
        "x[m (2 f)] -> [m f]",
    ),
    "global size": (
        ops.group_norm,
        (randn(2, 16, 3), 4),
        "x[b c _] -> [b c _]",
        r"passes on the sample: .*groups = size",
        "x[b (g _) _] -> [b (g _) _]; groups = size(g)",
    ),
    "blocks": (
        ops.quantize,
        (randn(2, 24),),
        "x[m n] -> [m n], [m n]",
        r"passes on the sample: x\[\.\.\. \(n 4\)\]",
        "x[m (n 4)] -> [m (n 4)], [m n]",
    ),
    "query heads without their keys": (
        ops.attend_raw,
        HEADS,
        "q[_ h _ _] -> [_ h _ _]",
        "h is split over 2 ranks",
        GROUPED,
    ),
    "heads of two sizes": (
        ops.attend,
        HEADS,
        "q[_ h _ _], k[_ h _ _], v[_ h _ _] -> [_ h _ _]",
        "does not fit a call that the op accepts",
        GROUPED,
    ),
    "alignment": (
        ops.scale,
        (randn(4, 4), randn(4)),
        "x[m n], w[m] -> [m n]",
        r"passes on the sample: x\[\.\.\.\], w\[\.\.\.\]",
        "x[m n], w[n] -> [m n]",
    ),
    "bias": (
        ops.linear,
        (randn(3, 4), randn(2, 4), torch.zeros(2, dtype=torch.float64)),
        "x[m k], w[n k], bias[n] -> sum[m n]",
        "bias is added on every rank: add `once bias`",
        "x[m k], w[n k], bias[n] -> sum[m n]; linear x, w; once bias",
    ),
    "positions": (
        ops.positions,
        (randn(2, 5, 2), 0),
        "x[b s _] -> [b s _]",
        r"add `start \+= offset\(s\)`",
        "x[b s _] -> [b s _]; start += offset(s)",
    ),
    "vocabulary": (
        ops.lookup,
        (randn(7, 2), integers(7, 5), 0),
        "table[v _], ids[m] -> sum[m _]",
        r"add `start \+= offset\(v\)`",
        "table[v _], ids[m] -> sum[m _]; start += offset(v)",
    ),
    "shard-dependent number": (
        ops.count,
        (randn(5, 3),),
        "x[m n] -> [m n], same[]",
        "result 1 is",
        "x[m n] -> [m n]",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_naive_rule_is_rejected_and_the_right_one_accepted(case):
    subject, args, naive, message, right = CASES[case]
    with pytest.raises(dr.RuleViolation, match=message):
        dr.verify(subject, args, rule=naive)
    assert dr.verify(subject, args, rule=right).rule == dr.Rule(right)


def test_a_mean_with_ignored_targets_needs_the_global_count():
    def split(shard, logits, target, ignore_index):
        total = F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")
        return shard.all_reduce(total, "m") / shard.all_reduce((target != ignore_index).sum(), "m")

    rule = "logits[m _], target[m] -> []; collective m"
    coverage = dr.verify(ops.loss, (randn(7, 5), integers(5, 7)), rule=rule, collective=split)
    assert {trial.even for trial in coverage.trials if trial.choices == ("m",)} == {True, False}


def test_a_mutated_statistic_must_be_declared():
    args, rule = (randn(5, 3), torch.zeros((), dtype=torch.float64)), "x[...], amax[] -> [...]"
    with pytest.raises(dr.RuleViolation, match=r"amax after the call[\s\S]*Tensor\(a!\) amax"):
        dr.verify(ops.observe_secretly, args, rule=rule)
    assert "...[0] stays whole" in str(dr.verify(ops.observe, args, rule=rule))


def test_a_function_that_writes_through_a_pointer_must_say_so():
    def observe(x, amax):
        amax.data.copy_(x.abs().amax())
        return x * 2

    args, rule = (randn(5, 3), randn()), "x[...], amax[] -> [...]"
    with pytest.raises(dr.RuleViolation, match=r"mutates=\['amax'\]"):
        dr.verify(dr.wrap(observe, rule), args)
    assert "...[0] stays whole" in str(dr.verify(dr.wrap(observe, rule, mutates="amax"), args))


def test_the_gradient_of_a_replicated_weight_is_a_sum():
    backward = op(
        "backward(Tensor grad, Tensor x, Tensor w) -> (Tensor, Tensor)",
        lambda grad, x, w: (grad * w, (grad * x).sum(0)),
    )
    forward = op("forward(Tensor x, Tensor w) -> Tensor", torch.mul, backward)
    dr.register(forward, "x[m n], w[n] -> [m n]")
    args = randn(5, 3), randn(3)
    dr.register(backward, "grad[m n], x[m n], w[n] -> [m n], same[n]")
    with pytest.raises(
        dr.RuleViolation, match=r"::backward, which autograd calls[\s\S]*`sum\[n\]`"
    ):
        dr.verify(forward, args)
    dr.register(backward, "grad[m n], x[m n], w[n] -> [m n], sum[n]")
    coverage = dr.verify(forward, args)
    assert (coverage.gradients, coverage.backward_ops) == (["x", "w"], [backward.name()])


@pytest.mark.parametrize(
    ("word", "formula"),
    [
        ("mean", lambda grad, x: (grad / len(x)).expand_as(x).clone()),
        ("max", lambda grad, x: grad * (x == x.amax(0))),
    ],
)
def test_a_backward_pass_needs_the_global_count_or_maximum(word, formula):
    backward = op("backward(Tensor grad, Tensor x) -> Tensor", formula)
    reduce = {"mean": lambda x: x.mean(0), "max": lambda x: x.amax(0)}[word]
    forward = op("forward(Tensor x) -> Tensor", reduce, backward)
    dr.register(forward, f"x[m n] -> {word}[n]")
    dr.register(backward, "grad[n], x[m n] -> [m n]")
    with pytest.raises(dr.RuleViolation, match="::backward, which autograd calls"):
        dr.verify(forward, (randn(5, 2),))
    dr.register(backward, "grad[n], x[_ n] -> [_ n]")
    assert dr.verify(forward, (randn(5, 2),)).gradients == ["x"]


def test_random_ops_are_refused_with_the_reason():
    schema, rule = "drop(Tensor x) -> Tensor", "x[...] -> [...]"
    tagged = op(schema, F.dropout, tags=(torch.Tag.nondeterministic_seeded,))
    with pytest.raises(dr.RuleError, match="equal seeds would repeat values"):
        dr.verify(tagged, (randn(4, 4),), rule=rule)
    with pytest.raises(dr.RuleViolation, match="draws random numbers"):
        dr.verify(op(schema, F.dropout), (torch.zeros(4, 4),), rule=rule)
    given = op("drop(Tensor x, Tensor noise) -> Tensor", lambda x, noise: x * (noise > 0))
    assert dr.verify(given, (randn(4), randn(4, seed=1)), rule="x[m], noise[m] -> [m]").trials


def test_boxes_hold_global_batch_indices():
    def crop(images, boxes):
        batch = boxes[:, 0].long()
        assert ((batch >= 0) & (batch < 4)).all(), "a raw kernel would crash"
        return images[batch.clamp(max=len(images) - 1)] * boxes[:, 1, None]

    subject = op("crop(Tensor images, Tensor boxes) -> Tensor", crop, fake=False)
    boxes = torch.tensor([[0, 0.5], [3, 1.5], [2, 2.25], [1, 0.1]], dtype=torch.float64)
    args = randn(4, 5), boxes
    with pytest.raises(dr.RuleViolation, match="b is split over 2 ranks"):
        dr.verify(subject, args, rule="images[b c], boxes[b _] -> [b c]")
    coverage = dr.verify(subject, args, rule="images[_ c], boxes[k _] -> [k c]")
    assert "large values" in coverage.samples


def test_a_cure_breaks_no_other_split():
    def gradients(grad, weight):
        return grad @ weight, grad.sum(0)

    # `same` and `mean` would mend k, and spoil m.
    rule = "grad[m n], weight[n k] -> sum[m k], sum[n]"
    with pytest.raises(dr.RuleViolation, match="cannot be split along k"):
        dr.verify(gradients, (randn(4, 6), randn(6, 8)), rule=rule)


@pytest.mark.parametrize("clauses", ["once bias", "linear x; once bias", "plain bias; once bias"])
def test_a_cure_that_the_rule_has_already_does_not_hide_the_violation(clauses):
    def layer(x, w, bias):
        return (x @ w.T + bias).relu()

    rule = f"x[m k], w[n k], bias[n] -> sum[m n]; {clauses}"
    with pytest.raises(dr.RuleViolation, match=r"split along k|not linear in x"):
        dr.verify(layer, (randn(6, 4), randn(6, 4, seed=1), randn(6)), rule=rule)
