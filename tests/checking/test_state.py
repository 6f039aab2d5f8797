"""`verify` beyond values: strides, a function's own state, and ranks without work."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from dtensor_rules.checking.simulator._placing import Held, Misshapen, require_true_strides
from tests.checking.ops import op, randn
from tests.checking.test_verify import rejects


def test_results_and_gradients_with_gaps_or_dims_of_size_1_have_true_strides():
    half = op("half(Tensor x) -> Tensor", lambda x: (x * 2).chunk(2, -1)[0])
    assert dr.verify(half, (randn(4, 6),), rule="x[m _] -> [m _]").trials

    def joined(x, a, b):
        return F.linear(x, torch.cat([a, b], 1))

    args = randn(2, 4), randn(3, 2), randn(3, 2, seed=1)
    assert dr.verify(joined, args, rule="x[_ _], a[n _], b[n _] -> [_ n]").gradients
    transposed = randn(4, 3, 2).transpose(0, 1)
    assert dr.verify(lambda x: x * 2, (transposed,), rule="x[m _ _] -> [m _ _]").gradients


def test_strides_that_are_untrue_or_differ_among_ranks_are_found():
    def held(strides, local_strides):
        return Held(randn(2, 3), (4, 3), ((0, 0, 1),), ("none",), strides, local_strides)

    require_true_strides([held((3, 1), (3, 1)), held((3, 1), (3, 1))])
    require_true_strides([held((1, 4), (1, 2)), held((1, 4), (1, 2))])
    for other, message in (
        (held((3, 1), (6, 1)), r"rank 1 holds a shard of 2x3 with the strides \(6, 1\)"),
        (held((3, 1), (1, 2)), r"rank 1 holds a shard of 2x3 with the strides \(1, 2\)"),
        (held((1, 4), (1, 2)), r"\(3, 1\) on rank 0, but \(1, 4\) on rank 1"),
    ):
        with pytest.raises(Misshapen, match=message):
            require_true_strides([held((3, 1), (3, 1)), other])


class Observer(torch.nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("amax", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.update(self, x.detach().abs().amax())
        return x * 2


@pytest.mark.parametrize(
    "update",
    [
        lambda self, amax: self.amax.copy_(amax),
        lambda self, amax: self.amax.data.add_(amax),
        lambda self, amax: setattr(self, "amax", self.amax.maximum(amax)),
    ],
    ids=["in place", "uncounted", "replaced"],
)
def test_a_buffer_that_ranks_update_from_their_shards(update):
    module = Observer(update)
    rejects(lambda x: module(x), (randn(4),), "x[m] -> [m]", r"own module\.amax is.*\n.*drift")
    assert dr.infer(lambda x: module(x), (randn(4),), quiet=True) == dr.Rule("x[_] -> [_]")
    with pytest.raises((dr.RuleViolation, dr.ShardingError), match=r"mutates=\['amax'\]"):
        dr.verify(module, (randn(4),), rule="x[m] -> [m]")
    assert module.amax == 0


def test_an_unsaved_buffer_that_ranks_replace_from_their_shards():
    module = Observer(lambda self, amax: setattr(self, "amax", amax))
    module.register_buffer("amax", module.amax, persistent=False)
    rejects(module, (randn(4),), "x[m] -> [m]", r"own self\.amax is.*\n.*drift")


def test_a_captured_tensor_that_ranks_update():
    total = torch.zeros(())

    def counting(x):
        total.add_(len(x))
        return x * 2

    rejects(counting, (randn(4, 2),), "x[m _] -> [m _]", "own total is 2, not 4")
    assert dr.verify(counting, (randn(4, 2),), rule="x[_ n] -> [_ n]").trials


def test_a_counter_and_a_cache_pass():
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("ones", torch.ones(0), persistent=False)
            self.length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.ones, self.length = torch.ones(len(x)), len(x)
            return x * self.ones[: len(x)] + self.calls.add_(1)

    module, rule = Cached(), "x[m] -> [m]; collective m"

    def waiting(shard, x):
        result = module(x)
        shard.all_reduce(x.detach().sum(), "m")
        return result

    report = dr.verify(lambda x: module(x), (randn(4),), rule=rule, collective=waiting)
    assert report.gradients == ["x"]
    report = dr.verify(module, (randn(4),), rule=f"{rule}; scratch calls", collective=waiting)
    assert report.gradients == ["x"]


def _experts(fault):
    def run(x, ids, w, first):
        out = torch.zeros_like(x)
        for expert, weight in enumerate(w, first):
            if (mine := ids == expert).any():
                out = out.index_put((mine,), x[mine] @ weight)
        return fault(out, x, ((ids >= first) & (ids < first + len(w))).sum())

    return run


@pytest.mark.parametrize("ids", [[0, 0, 1, 1], [0, 2, 1, 3]])
def test_ranks_get_no_work_whatever_the_sample(ids):
    rule = "x[_ _], ids[_], w[e _ _] -> sum[_ _]; first += offset(e)"
    args = randn(4, 2), torch.tensor(ids), randn(4, 2, 2), 0
    assert dr.verify(_experts(lambda out, x, count: out), args, rule=rule).gradients == ["x", "w"]
    rejects(_experts(lambda out, x, count: out if count else x), args, rule, "e is split over 2")


def test_a_shard_that_is_all_masked():
    def mean_of_means(shard, x, keep):
        count = keep.sum()
        total = shard.all_reduce((x * keep).sum() / count * count, "m")
        return total / shard.all_reduce(count, "m")

    args, rule = (randn(64), torch.ones(64, dtype=torch.bool)), "x[m], keep[m] -> []; collective m"
    message = "2 ranks[\\s\\S]*is nan[\\s\\S]*values that leave a rank idle do not"
    rejects(lambda x, keep: x[keep].mean(), args, rule, message, collective=mean_of_means)


def test_a_kernel_that_overwrites_only_shards_of_size_1():
    def double(x):
        copy = x.t().contiguous()
        copy.data.mul_(2)
        return copy.t()

    args, options = (randn(2, 3),), {"gradients": False}
    rejects(double, args, "x[m _] -> [m _]", "add `scratch x`", **options)
    assert dr.verify(double, args, rule="x[m _] -> [m _]; scratch x", **options).trials
