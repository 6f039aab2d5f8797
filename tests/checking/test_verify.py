import math
import pickle
import random
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import dtensor_rules as dr
from tests.checking import ops
from tests.checking.ops import integers, op, randn

LINEAR = "x[m k], w[n k], bias[n] -> sum[m n]; linear x, w; once bias"
HALVES = [torch.bfloat16, torch.float16]


def rejects(function, args, rule, match=None, **options):
    with pytest.raises(dr.RuleViolation, match=match) as caught:
        dr.verify(function, args, rule=rule, **options)
    return caught.value


def test_it_reports_what_it_covered_and_what_it_could_not():
    coverage = dr.verify(ops.linear, (randn(1, 10), randn(2, 10), None), rule=LINEAR)
    tried = {(trial.mesh, trial.choices, trial.even) for trial in coverage.trials}
    assert {((2,), ("k",), True), ((3,), ("k",), False), ((3,), ("linear w",), True)} <= tried
    assert ((2, 2), ("k", "n"), True) in tried
    assert coverage.untested == [
        "m is 1 in the sample, too small to split",
        "uneven shards of n: at size 2 it splits only evenly",
        "bias is None in the sample",
    ]


def test_a_violation_shows_the_smallest_mesh_the_placements_and_the_error():
    args = torch.ones(1, 4), torch.ones(1, 4), torch.ones(1)
    violation = rejects(ops.linear, args, "x[m k], w[n k], bias[n] -> sum[m n]")
    assert str(violation).splitlines()[1:] == [
        "    rule  x[m k], w[n k], bias[n] -> sum[m n]",
        "    mesh  2",
        "    x     1x4 float32  Shard(1)",
        "    w     1x4 float32  Shard(1)",
        "    bias  1 float32    Replicate()",
        "result 0 is 6, not 5: an error of 1.",
        "bias is added on every rank: add `once bias`.",
    ]
    assert pickle.loads(pickle.dumps(violation)).details["mesh"] == [2]


def test_it_leaves_everything_as_it_was():
    def scribble(x, out):
        random.random(), torch.rand(1)
        out.copy_(x)

    subject = op("scribble(Tensor x, Tensor(a!) out) -> ()", scribble, fake=False)
    dr.register(subject, "x[m n], out[m n] ->; random")
    x, out = randn(3, 4).requires_grad_(), torch.zeros(3, 4, dtype=torch.float64)
    states = torch.get_rng_state(), random.getstate(), dict(dr.rules()), threading.active_count()
    dr.verify(subject, (x, out))
    rejects(subject, (x, out), "x[_ _], out[m n] ->")
    assert torch.equal(x, randn(3, 4)) and x.grad is None and not out.any()
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), dict(dr.rules()), threading.active_count()) == states[1:]
    assert not dist.is_initialized()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, dr.strict])
def test_the_callers_modes_do_not_matter(mode):
    with mode():
        coverage = dr.verify(torch.mul, (randn(3), randn()), rule="_0[m], _1[] -> [m]")
    assert coverage.gradients == ["_0", "_1"]


def test_ranks_share_the_callers_autocast():
    args = randn(3, 4).float(), randn(2, 4).float()
    with torch.autocast("cpu", torch.bfloat16):
        assert dr.verify(F.linear, args, rule="_0[m k], _1[_ k] -> sum[m _]").trials


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-7), (torch.float32, 1e-3)])
def test_a_small_error_is_caught(dtype, error):
    rejects(lambda x: x * (1 + error * len(x)), (randn(4, 3).to(dtype),), "x[m n] -> [m n]")


@pytest.mark.parametrize("dtype", HALVES)
def test_wide_rows_in_half_precision_do_not_hide_a_local_statistic(dtype):
    x = randn(2, 4096).to(dtype)
    rejects(lambda x: F.rms_norm(x, x.shape[-1:]), (x,), "x[m n] -> [m n]")
    rejects(lambda x: x - x.mean(-1, keepdim=True), (x,), "x[m n] -> [m n]")


def _normalized_step(p, g):
    p.sub_(1e-4 * g.float() / g.float().norm())


def _trust_ratio_step(p, g):
    p.sub_(1e-3 * p.norm() * g.float() / g.float().norm())


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (_normalized_step, torch.float32),
        (_normalized_step, torch.bfloat16),
        (_trust_ratio_step, torch.float32),
    ],
)
def test_a_weight_does_not_hide_the_error_of_its_small_update(step, dtype):
    def whole_norms(shard, p, g):
        gathered = [shard.all_gather(t, "m").flatten(0, 1) for t in (p, g)]
        step(*gathered)
        p.copy_(gathered[0].narrow(0, shard.offset("m"), len(p)))

    args, options = (randn(2, 12).to(dtype), randn(2, 12, seed=1).bfloat16()), {"gradients": False}
    rejects(step, args, "p[...], g[...] ->", "p after the call is wrong", **options)
    rule = "p[m _], g[m _] ->; collective m"
    assert dr.verify(step, args, rule=rule, collective=whole_norms, **options).trials


def test_a_step_that_does_nothing_on_some_inputs():
    def warming_up(p, g, lr):
        p.sub_(g / g.norm(), alpha=lr)

    def unless_overflowed(p, g):
        if g.isfinite().all():
            p.sub_(g, alpha=0.5)

    def dropout(x, rate):
        return F.dropout(x, rate)

    args, rule = (randn(6), randn(6, seed=1)), "p[m], g[m] ->"
    violation = rejects(warming_up, (*args, 0.0), rule, "values with lr=0.5 do not")
    assert "fixed=" not in str(violation)
    rejects(unless_overflowed, args, rule, "values with an overflow do not")
    assert dr.verify(dropout, (randn(6), 0.0), rule="x[m] -> [m]").trials


def test_a_term_may_overflow_where_the_sum_does_not():
    x = torch.tensor([[4e4, 4e4, -4e4, -2e4], [1, 2, 3, 4]]).half()
    assert dr.verify(lambda x: x.sum(1), (x,), rule="x[m n] -> sum[m]").trials
    rejects(lambda x: x.sum(1), (x,), "x[m n] -> mean[m]", fixed="x")


def test_ignored_targets():
    def padded(x, target, blank):
        return F.cross_entropy(x, target, ignore_index=blank)

    args, rule = (randn(4, 3), torch.tensor([1, 2, 2, 2])), "x[m _], target[m] -> mean[]"
    rejects(padded, (*args, 0), rule)
    assert (
        "rescaled values"
        in dr.verify(
            lambda x, target, ignore_rows: F.cross_entropy(x, target), (*args, 9), rule=rule
        ).samples
    )
    coverage = dr.verify(lambda x, target: F.cross_entropy(x, target), args, rule=rule)
    assert "values of target that the op ignores" in str(coverage)


@pytest.mark.parametrize("dtype", HALVES)
def test_honest_rounding_in_a_small_update_passes(dtype):
    def step(shard, p, g):
        return p - 1e-3 * (g / shard.all_reduce(g.square().sum(), "m").sqrt()).float()

    def whole(p, g):
        return p - 1e-3 * (g / g.square().sum().sqrt()).float()

    wrapped = dr.wrap(whole, "p[m _], g[m _] -> [m _]; collective m", collective=step)
    assert dr.verify(wrapped, (randn(10, 6).float(), randn(10, 6, seed=1).to(dtype))).gradients


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.complex64])
def test_honest_rounding_passes(dtype):
    args = [t.to(dtype) for t in (randn(5, 300), randn(3, 300), randn(3))]
    assert dr.verify(lambda x, w, bias: x @ w.T + bias, args, rule=LINEAR).gradients


def test_honest_rounding_passes_where_the_kernel_is_narrower_than_its_dtype():
    def product(x, w):
        return (x.bfloat16() @ w.bfloat16()).float()

    args = randn(4, 64).float(), randn(64, 4).float()
    assert dr.verify(product, args, rule="x[_ k], w[k _] -> sum[_ _]").trials


def test_a_kernel_that_rounds_its_inputs_to_tf32_passes():
    def product(x, w):
        x, w = ((t.view(torch.int32) & ~0x1FFF).view(torch.float32) for t in (x, w))
        return x @ w

    args = randn(4, 16).float(), randn(16, 4).float()
    assert dr.verify(product, args, rule="x[_ _], w[_ _] -> [_ _]; linear x").trials
    rejects(lambda x, w: product(x, w) + 0.1, args, "x[_ _], w[_ _] -> [_ _]; linear x")


def test_a_function_that_skips_nans_gets_one():
    rejects(lambda x: x.nanmean(1), (randn(3, 4),), "x[m n] -> mean[m]", "values with a NaN do not")


def test_a_result_that_is_all_cancellation_passes():
    def centred_sum(shard, x):
        mean = shard.all_reduce(x.sum(0), "m") / shard.size("m")
        return shard.all_reduce((x - mean).sum(0), "m")

    rule = "x[m _] -> [_]; collective m"
    wrapped = dr.wrap(lambda x: (x - x.mean(0)).sum(0), rule, collective=centred_sum)
    assert dr.verify(wrapped, (randn(50, 4).float(),)).gradients == ["x"]


def test_ties_pass():
    def largest(shard, x):
        return shard.all_reduce(x.amax(1), "n", "max")

    x = randn(8, 6).bfloat16()
    x[0, [0, 1, 5]] = 7.5
    wrapped = dr.wrap(lambda x: x.amax(1), "x[_ n] -> [_]; collective n", collective=largest)
    assert dr.verify(wrapped, (x,)).gradients == ["x"]


def test_nan_and_infinity_must_be_where_one_process_has_them():
    x = randn(5, 4)
    x[0, 0], x[1, 1], x[4, :2] = math.nan, math.inf, -math.inf
    assert dr.verify(lambda x: x.softmax(-1), (x,), rule="x[m _] -> [m _]").trials
    assert dr.verify(lambda x: x.sum(1), (x,), rule="x[m n] -> sum[m]; linear x").trials
    rejects(lambda x: x.nanmean(1), (x,), "x[m n] -> mean[m]")
    rejects(torch.log, (-randn(4).abs(),), "_0[m] -> [m]; linear _0", "not linear in _0")


@pytest.mark.parametrize(
    ("function", "x", "rule"),
    [
        (lambda x: x.cumsum(0), torch.zeros(4, 3), "x[m n] -> [m n]"),
        (lambda x: x.cumsum(0), torch.zeros(4, 3, dtype=torch.int64), "x[m n] -> [m n]"),
        (lambda x: x.sort(0).values, torch.arange(12.0).view(4, 3), "x[m n] -> [m n]"),
        (lambda x: x.sum().abs(), randn(6).abs(), "x[m] -> sum[]"),
        (lambda x: x / x.norm().clamp(min=10), randn(6) / 10, "x[m] -> [m]"),
        (lambda x: x.relu(), randn(6).abs(), "x[m] -> [m]; linear x"),
        (lambda x: x.abs(), integers(9, 6), "x[m] -> [m]; linear x"),
        (lambda x: x.prod(), 9 * randn(200).float(), "x[_] -> []; linear x"),
        (lambda x: x.any(), randn(6), "x[m] -> same[]"),
        (lambda x: x.isinf().any(), randn(6), "x[m] -> same[]"),
        (lambda x: x.isinf().any().double(), randn(6), "x[m] -> sum[]"),
        (lambda x: x[x != 0], randn(6), "x[m] -> [m]"),
        (lambda x: x.view(-1, 2).flip(1).flatten(), randn(16), "x[m] -> [m]"),
    ],
)
def test_a_lucky_sample_does_not_save_a_wrong_rule(function, x, rule):
    rejects(function, (x,), rule)


def test_fixed_tensors_are_not_varied():
    def normalize(p):
        return p / p.sum()

    def trust(shard, p):
        return p.clone()

    args, options = (randn(6).softmax(0),), {"collective": trust, "gradients": False}
    rejects(normalize, args, "p[m] -> [m]; collective m", "pass fixed=", **options)
    coverage = dr.verify(normalize, args, rule="p[m] -> [m]; collective m", fixed="p", **options)
    assert coverage.samples == ["the sample"]


def test_indices_stay_valid():
    def pick(table, ids, ends):
        assert ids.min() >= 0 and ids.max() < 5 and ends.tolist() == [0, 2, 7]
        return table[ids]

    args = randn(5, 3), integers(5, 7), torch.tensor([0, 2, 7])
    coverage = dr.verify(pick, args, rule="table[_ n], ids[m] -> [m n]; linear table")
    assert len(coverage.samples) == 5


@pytest.mark.parametrize(
    ("ends", "regular"), [([0, 3, 6], True), ([3, 3], True), ([0, 2, 6], False)]
)
def test_it_says_that_segments_are_regular(ends, regular):
    args = randn(6, 2), torch.tensor(ends)
    coverage = dr.verify(lambda x, ends: x.sin(), args, rule="x[_ n], ends[_] -> [_ n]")
    assert ("irregular values of ends" in str(coverage)) == regular


def test_a_write_that_wrap_notices_is_not_blamed():
    violation = rejects(lambda x: x.copy_(x.cumsum(0)).neg(), (randn(4),), "x[m] -> [m]")
    assert "mutates" not in str(violation)
    violation = rejects(_normalized_step, (randn(4), randn(4)), "p[m], g[m] ->")
    assert "cannot be split along m" in str(violation)


def test_sizes_that_depend_on_data():
    def positive_columns(x, score):
        return x[:, score > 0]

    args = randn(5, 6), randn(6)
    assert dr.verify(positive_columns, args, rule="x[m _], score[_] -> [m _]").gradients == ["x"]
    rejects(positive_columns, args, "x[m n], score[n] -> sum[m _]")


def test_a_kernel_that_raises_on_a_shard():
    violation = rejects(
        lambda x, heads: x.view(heads, 2).softmax(1).flatten(),
        (randn(8), 4),
        "x[(h 2)] -> [(h 2)]",
        r"rank 0 raised RuntimeError[\s\S]*add `heads = size\(h\)`",
    )
    assert isinstance(violation.__cause__, RuntimeError)


def test_collectives_that_would_hang():
    def on_first_rank_only(shard, x):
        return shard.all_reduce(x.sum(), "m") if shard.offset("m") == 0 else x.sum()

    def of_unequal_shapes(shard, x):
        return shard.all_gather(x, "m").sum()

    for collective, message in (
        (on_first_rank_only, "has finished"),
        (of_unequal_shapes, r"\(1, 2\)"),
    ):
        rule = "_0[m] -> []; collective m"
        rejects(
            torch.sum,
            (randn(5),),
            rule,
            f"would hang.*{message}.*\nEvery rank must",
            collective=collective,
        )


def test_a_missing_backward_rule_is_reported():
    backward = op("backward(Tensor grad, Tensor x) -> Tensor", lambda grad, x: grad * x.cos())
    forward = op("forward(Tensor x) -> Tensor", torch.sin, backward)
    message = f"calls {backward.name()}, which has no sharding rule"
    rejects(forward, (randn(4).requires_grad_(),), "x[m] -> [m]", message)
    rejects(forward, (randn(4),), "x[m] -> [m]", message, gradients=True)
    with pytest.warns(UserWarning, match=message):
        assert not dr.verify(forward, (randn(4),), rule="x[m] -> [m]").gradients


def test_it_warns_if_gradients_are_required_and_there_are_none():
    with pytest.warns(UserWarning, match="gives none in one process"):
        dr.verify(ops.scale, (randn(3), randn(3)), rule="x[m], w[m] -> [m]", gradients=True)


def test_a_backward_formula_of_aten_ops_runs_on_dtensors():
    def backward(grad, x, w):
        return grad * w, (grad * x).sum(0)

    forward = op("forward(Tensor x, Tensor w) -> Tensor", torch.mul, backward)
    args = randn(3, 2), randn(2)
    assert dr.verify(forward, args, rule="x[m n], w[n] -> [m n]").gradients == ["x", "w"]
    plain = op("plain(Tensor x) -> Tensor", torch.neg, lambda g, x: g * -torch.ones(x.shape))
    rejects(plain, (randn(3),), "x[m] -> [m]", "cannot run aten::mul", gradients=True)


def test_a_wrapped_function_whose_backward_looks_beyond_its_shard():
    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad - grad.mean(0)

    rejects(dr.wrap(Centre.apply, "x[m n] -> [m n]"), (randn(4, 3),), None, "the gradient of x")
    assert dr.verify(dr.wrap(Centre, "x[_ n] -> [_ n]"), (randn(4, 3),)).gradients == ["x"]


def test_keywords_lists_and_mutation():
    def step(params, grads, *, rate, total):
        for param, grad in zip(params, grads, strict=True):
            param.sub_(grad * rate)
        return [grad * total for grad in grads]

    subject = op(
        "step(Tensor(a!)[] params, Tensor[] grads, *, float rate, Tensor total) -> Tensor[]", step
    )
    lists = [[randn(5, 2, seed=seed), randn(3, seed=seed), randn(1)] for seed in (0, 1)]
    kwargs = {"rate": 0.1, "total": randn()}
    coverage = dr.verify(subject, lists, kwargs, rule="params[...], grads[...] -> [...]; zip")
    assert {("...[0]",), ("...[1]",)} <= {trial.choices for trial in coverage.trials}

    def normalize(xs):
        for x in xs:
            x.div_(x.norm())

    rejects(normalize, ([randn(1), randn(5, 2)],), "xs[...] -> ; zip", r"xs\[1\] after the call")


def test_a_rule_function_is_asked_about_the_sample():
    def rule(dim):
        return "x[m _] -> [m _]"

    assert "rule function" in str(dr.verify(ops.softmax, (randn(3, 4), 1), rule=rule))
    rejects(ops.softmax, (randn(3, 4), 0), rule)


def test_a_catch_all_op_is_checked_as_wrap_would_run_it():
    args = randn(3, 4), randn(2, 4)
    assert dr.verify("aten::linear", args, rule="input[m k], weight[n k] -> sum[m n]").gradients
    rejects("aten::linear", args, "input[m k], weight[n k] -> max[m n]")


def test_shards_keep_the_memory_order_of_the_sample():
    def column_major(x):
        assert x.mT.is_contiguous()
        return x * 2

    assert dr.verify(column_major, (randn(4, 6).mT,), rule="x[m n] -> [m n]").trials


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_other_dtypes(dtype):
    x = (integers(5, 5, 4) * 31).to(dtype)
    assert dr.verify(lambda x: x.float().sum(1), (x,), rule="x[m n] -> sum[m]").trials
    rejects(lambda x: x.float().sum(1), (x,), "x[m n] -> max[m]")


@pytest.mark.parametrize(
    ("subject", "args", "options", "error", "message"),
    [
        (ops.mean, (randn(3),), {}, dr.RuleError, "has no rule"),
        (3, (randn(3),), {}, dr.RuleError, "not an op"),
        (ops.mean, (randn(3),), {"rule": "y[m] -> sum[]"}, dr.RuleError, "no argument y"),
        (ops.mean, (3,), {"rule": "x[_] -> []"}, dr.ShardingError, "must hold tensors"),
        (ops.mean, (randn(3).to("meta"),), {"rule": "x[_] -> []"}, dr.ShardingError, "x is sparse"),
        (ops.mean, (randn(3), 1), {"rule": "x[_] -> []"}, dr.ShardingError, "on the sample itself"),
        (
            ops.mean,
            (torch.ones(1).expand(1 << 25),),
            {"rule": "x[_] -> []"},
            dr.ShardingError,
            "limit is 8,388,608",
        ),
        (
            lambda x: x.outer(x),
            (randn(4),),
            {"rule": "x[_] -> [_ _]", "max_elements": 15},
            dr.ShardingError,
            "results have 16 elements",
        ),
        (ops.mean, (randn(3),), {"rule": "x[_] -> []", "fixed": "y"}, dr.ShardingError, "'y'"),
    ],
)
def test_bad_input(subject, args, options, error, message):
    with pytest.raises(error, match=message):
        dr.verify(subject, args, **options)
