"""A survey's rule must hold for the calls that it has seen, and be safe for those it has not."""

import dataclasses
import functools

import pytest
import torch
from torch.nn import functional as F

import dtensor_rules as dr
from dtensor_rules.checking.child import _experiments
from dtensor_rules.checking.survey import _workers
from tests.survey.support import function_of, op_of, rule_for, surveyed

WHOLE = "x[...] -> [...]; whole"


def only_kernel(run):
    (kernel,) = surveyed(run).kernels
    return kernel


def test_calls_that_need_different_rules_get_a_function():
    op = op_of(lambda x: x.softmax(0 if x.ndim == 2 else 2))
    flat, deep = torch.randn(6, 4), torch.randn(3, 4, 5)
    kernel = only_kernel(lambda: (op(flat), op(deep), op(flat)))
    assert list(kernel.calls.values()) == [2, 1]
    assert rule_for(kernel, x=flat) == "x[_ m] -> [_ m]"
    assert rule_for(kernel, x=deep).endswith("_]")
    assert rule_for(kernel, x=torch.randn(3)) == WHOLE


def _unseen(x, mask, kind, flag, groups, p, step):
    y = x.softmax(0) if flag or kind != "plain" or groups > 1 or mask is not None else x * step
    return F.dropout(y, p)


def test_arguments_that_would_break_the_rule_keep_everything_whole():
    op = op_of(
        _unseen, "Tensor x, Tensor? mask, str kind, bool flag, int groups, float p, int step"
    )
    seen = {"mask": None, "kind": "plain", "flag": False, "groups": 1, "p": 0.0, "step": 3}
    kernel = only_kernel(lambda: op(torch.randn(6, 4), **seen))
    assert rule_for(kernel, **seen | {"step": 1000}) == "x[...] -> [...]; linear x"
    for change in {"mask": torch.ones(6)}, {"kind": "x"}, {"flag": True}, {"groups": 2}, {"p": 0.1}:
        assert rule_for(kernel, **seen | change) == f"{WHOLE}; random"


@pytest.mark.parametrize("forks_have_autograd", [True, False])
def test_an_argument_of_the_backward_pass_alone_counts(monkeypatch, forks_have_autograd):
    """On a machine with a GPU they have none after a backward pass."""

    class Centered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, share):
            ctx.share = share
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad - ctx.share * grad.mean(0), None

    if not forks_have_autograd:
        for module in (_experiments, _workers):
            monkeypatch.setattr(module, "autograd_runs", lambda: False)
    x = torch.randn(6, 4, requires_grad=True)
    kernel = only_kernel(lambda: Centered.apply(x, 0.0).sum().backward())
    assert rule_for(kernel, x=x, share=0.0) != WHOLE == rule_for(kernel, x=x, share=1.0)
    assert "gradients of x" in kernel.basis[0]


def test_one_key_head_says_nothing_of_several():
    def grouped(x, keys):
        assert len(keys) <= 2
        return x * keys.repeat_interleave(len(x) // len(keys), 0).sum(1, True)

    op = op_of(grouped, "Tensor x, Tensor keys")
    x = torch.randn(6, 5)
    kernel = only_kernel(lambda: op(x, torch.randn(1, 7)))
    for heads in (1, 2):
        keys = torch.randn(heads, 7)
        dr.verify(op, (x, keys), rule=rule_for(kernel, x=x, keys=keys), gradients=False)
    assert kernel.status == "split"


def test_a_halo_holds_for_its_own_filter_alone():
    op = op_of(
        lambda x, w: F.conv1d(F.pad(x, (len(w) - 1, 0))[None], w[None, None])[0],
        "Tensor x, Tensor w",
    )
    x = torch.randn(12)
    kernel = only_kernel(lambda: op(x, torch.randn(3)))
    assert "halo s(2, 0)" in rule_for(kernel, x=x, w=torch.randn(3))
    assert rule_for(kernel, x=x, w=torch.randn(5)) == WHOLE


def test_a_mean_that_may_leave_padding_out_is_not_split():
    op = op_of(lambda x, targets: F.cross_entropy(x, targets), "Tensor x, Tensor targets")
    kernel = only_kernel(lambda: op(torch.randn(12, 5), torch.randint(5, (12,))))
    assert kernel.status == "whole" and "padding" in str(kernel)


def test_a_large_call_is_shrunk_with_its_indices_and_sizes():
    def lookup(x, ids, width):
        assert x.shape[1] == width
        return x[ids].tanh()

    op = op_of(lookup, "Tensor x, Tensor ids, int width")
    x, ids = torch.randn(5000, 96), torch.randint(5000, (8, 200))
    kernel = only_kernel(lambda: op(x, ids, 96))
    rule = rule_for(kernel, x=x, ids=ids, width=4096)
    assert rule == "x[_ m], ids[...] -> [... m]; width = size(m)"
    assert "5000x96" not in kernel.basis[0]


def test_a_rule_that_holds_only_when_shrunk_is_not_taken():
    far = function_of(lambda x: x + F.pad(x, (0, 0, 300, 0))[: len(x)])
    x = torch.randn(512, 64)
    kernel = only_kernel(lambda: far.apply(x))
    assert kernel.status == "split"
    dr.verify(far, (x[:, :4],), rule=rule_for(kernel, x=x))


def test_a_rule_that_holds_only_for_short_dims_is_not_used_for_long_ones():
    op = op_of(lambda x: x + F.pad(x, (0, 0, 32, 0))[: len(x)])
    kernel = only_kernel(lambda: op(torch.randn(6, 4)))
    assert rule_for(kernel, x=torch.randn(6, 9)) != WHOLE == rule_for(kernel, x=torch.randn(64, 4))


def test_an_int_that_is_a_size_may_grow_with_it_and_a_float_may_be_special():
    def kernel(x, length, power):
        # Another length than the true one mixes the rows.
        return x.flatten().roll(length - x.shape[1]).view_as(x).cumsum(1) ** int(power)

    op = op_of(kernel, "Tensor x, int length, float power")
    kernel = only_kernel(lambda: op(torch.randn(6, 5), 5, 1.0))
    x = torch.randn(8, 100)
    assert rule_for(kernel, x=x, length=100, power=1.0) == "x[m _] -> [m _]; linear x"
    assert rule_for(kernel, x=x, length=5, power=1.0) == WHOLE
    assert rule_for(kernel, x=x, length=100, power=2.0) == WHOLE


def test_a_limit_beyond_the_tried_lengths_bounds_the_rule():
    op = op_of(lambda x, n: x * (torch.arange(len(x)) < n)[:, None], "Tensor x, int n")
    kernel = only_kernel(lambda: op(torch.randn(6, 4), 2000))
    assert rule_for(kernel, x=torch.empty(2000, 4), n=2000) != WHOLE
    assert rule_for(kernel, x=torch.empty(2001, 4), n=2000) == WHOLE


def test_blocks_hold_for_their_own_width_alone():
    op = op_of(lambda x: x.view(-1, 16).softmax(1).view_as(x))
    kernel = only_kernel(lambda: op(torch.randn(12, 8)))
    assert "2)" in rule_for(kernel, x=torch.empty(40, 8))
    assert rule_for(kernel, x=torch.empty(12, 12)) == WHOLE


@pytest.mark.parametrize(
    ("formula", "seen", "later"),
    [
        (
            lambda x, ids: x @ (ids[:, None] == ids).float(),
            torch.arange(12) // 3,
            torch.arange(12) // 7,
        ),
        (lambda x, ids: x.roll(int(ids), 1), torch.tensor(0), torch.tensor(2)),
    ],
)
def test_a_rule_holds_for_other_integers(formula, seen, later):
    op, x = op_of(formula, "Tensor x, Tensor ids"), torch.randn(4, 12)
    kernel = only_kernel(lambda: op(x, seen))
    assert kernel.status == "split"
    dr.verify(op, (x, later), rule=rule_for(kernel, x=x, ids=later), gradients=False)


@dataclasses.dataclass
class Settings:
    dim: int


def test_settings_are_compared_and_other_objects_keep_everything_whole():
    class Running(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, settings):
            return torch.from_numpy(x.numpy().cumsum(getattr(settings, "dim", 0)))

    x = torch.randn(6, 4)
    kernel = only_kernel(lambda: Running.apply(x, Settings(1)))
    assert rule_for(kernel, settings=Settings(1)) != WHOLE == rule_for(kernel, settings=Settings(0))
    for unknown in (object(), len):
        assert only_kernel(functools.partial(Running.apply, x, unknown)).rule.default == WHOLE


def test_a_batch_of_one_gives_a_rule_that_splits_the_batch():
    op = op_of(lambda x: x.softmax(-1))
    assert rule_for(only_kernel(lambda: op(torch.randn(1, 5)))) == "x[... _] -> [... _]"


def test_autocast_is_on_for_the_experiments_if_it_was_for_the_call():
    square = function_of(lambda x: x @ torch.ones(4, 4))
    x = torch.randn(6, 4, dtype=torch.bfloat16)
    kernel = only_kernel(torch.autocast("cpu")(lambda: square.apply(x)))
    assert kernel.status == "split"


@pytest.mark.parametrize(
    "rule", ["x[m] -> [m]; whole", "x[...] -> sum[]; whole", "x[...] -> [...]; whole; linear x"]
)
def test_whole_alone_admits_no_dims(rule):
    with pytest.raises(dr.RuleError, match="whole without a factor"):
        dr.Rule(rule)


def test_unless_needs_a_strategy_to_leave_calls_to():
    with pytest.raises(dr.RuleError, match="there is none"):
        dr.register(op_of(torch.sin), WHOLE, unless=lambda: True)
