"""Checks on real ranks: DTENSOR_RULES_CHECK, and assert_matches_one_process."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_rules as dr
from dtensor_rules.testing import assert_matches_one_process
from tests.distributed.support import Kernel, assert_same, collectives, randn, spread
from tests.op_comparison import is_floating
from tests.op_table import OPS

pytestmark = pytest.mark.distributed(world_size=4)

NAIVE = "x[m k], w[n k], bias[n] -> sum[m n]"
RIGHT = NAIVE + "; linear x; once bias"
X, W, BIAS = randn(5, 10), randn(3, 10), randn(3)


def _linear(rule):
    kernel = Kernel("linear(Tensor x, Tensor w, Tensor bias) -> Tensor", F.linear)
    dr.register(kernel.op, rule)
    return kernel


def _split_along_k(mesh, dtype=torch.float64):
    places = zip((X, W, BIAS), (Shard(1), Shard(1), Replicate()), strict=True)
    return [spread(tensor.to(dtype), mesh, place) for tensor, place in places]


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("DTENSOR_RULES_CHECK", "1")


def test_a_wrong_plan_raises_on_every_rank_each_time(mesh, checking):
    op = _linear(NAIVE).op
    for _ in range(2):
        with pytest.raises(dr.RuleViolation, match=r"::linear: .*splits k[\s\S]*Shard\(1\)"):
            op(*_split_along_k(mesh))


def test_a_fault_that_only_one_rank_sees_raises_on_all(make_mesh, checking):
    mesh = make_mesh((2, 2))
    x = spread(torch.tensor([1.0, 1, 1, 2]), mesh, Shard(0), Shard(0))
    with pytest.raises(dr.RuleViolation, match="result 0 is 2, not 1"):
        dr.wrap(lambda x: x[0].clone(), "x[m] -> same[]")(x)


def _lookup(mesh, ids):
    """Under this rule each rank looks in its own rows, which only the last id is beyond."""

    def lookup(table, ids):
        # On a GPU, indexing would end the context and raise nothing here.
        if (largest := int(ids.max())) >= len(table):
            raise IndexError(f"index {largest} is out of bounds")
        return table[ids]

    kernel = Kernel("lookup(Tensor table, Tensor ids) -> Tensor", lookup, fake=False)
    dr.register(kernel.op, "table[m d], ids[m] -> [m d]")
    return kernel.op, [spread(t, mesh, Shard(0)) for t in (randn(8, 3), torch.tensor(ids))]


def test_a_kernel_that_raises_on_one_rank_raises_on_all(mesh, checking):
    op, args = _lookup(mesh, [0] * 7 + [5])
    with pytest.raises(dr.RuleViolation, match=r"fails when [\s\S]*rank 3 raised IndexError"):
        op(*args)
    op, args = _lookup(mesh, [0] * 7 + [50])  # no fault of the rule
    with pytest.raises(IndexError if dist.get_rank() == 3 else dr.ShardingError, match="index 50"):
        op(*args)


def test_a_result_of_the_wrong_shape_on_one_rank_raises_on_all(mesh, checking):
    x = spread(torch.arange(8.0), mesh, Shard(0))
    with pytest.raises(dr.RuleViolation, match="rank 0 raised ShardingError"):
        dr.wrap(lambda x: x[x > 0], "x[m] -> [m]")(x)


def test_a_bias_that_starts_at_zero_hides_nothing(mesh, checking):
    def layer(x, w, bias, calls):
        calls.add_(1)
        return F.linear(x, w, bias)

    x, w, _ = _split_along_k(mesh)
    bias = spread(0 * BIAS, mesh, Replicate(), grad=True)
    with pytest.raises(dr.RuleViolation, match="in place of the zeros in bias, result 0 is wrong"):
        _linear(NAIVE).op(x, w, bias)
    calls = spread(torch.zeros(()), mesh, Replicate())
    result = dr.wrap(layer, "x[m k], w[n k], bias[n] -> sum[m n]; once bias", mutates="calls")(
        x, w, bias, calls
    )
    assert_same([result, bias, calls], [X @ W.T, 0 * BIAS, torch.ones(())])


def test_a_learning_rate_that_starts_at_zero_hides_nothing(mesh, checking):
    def step(p, g, lr):
        p.sub_(g / g.norm(dim=1, keepdim=True), alpha=lr)

    p, g = (spread(t, mesh, Shard(1)) for t in (X, X.cos()))
    dr.wrap(step, "p[m _], g[m _] ->")(p, g, 0.0)
    with pytest.raises(dr.RuleViolation, match="in place of the zeros in lr, p after the call"):
        dr.wrap(step, "p[m n], g[m n] ->")(p, g, 0.0)
    assert_same(p, X)


def test_it_names_a_state_of_the_kernel_as_the_cause(mesh, checking):
    calls = itertools.count()
    noisy = dr.wrap(lambda x: x + next(calls), "x[...] -> [...]")
    with pytest.raises(dr.RuleViolation, match="It has a generator or a state of its own"):
        noisy(spread(X, mesh, Shard(1)))


def test_it_passes_scratch_operands_and_leaves_random_calls_alone(mesh, checking, caplog):
    def double(x, work):
        return work.copy_(x.sum(0)).new_tensor(2) * x

    x, work = spread(X, mesh, Shard(0)), spread(X[0], mesh, Replicate())
    assert_same(dr.wrap(double, "x[m _], work[_] -> [m _]; scratch work")(x, work), 2 * X)
    dr.wrap(torch.rand_like, "_0[...] -> [...]; random")(x)
    assert "skips this plan, as it draws random numbers" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_only_the_first_use_of_a_right_plan_is_checked(mesh, checking, dtype):
    kernel, args = _linear(RIGHT), _split_along_k(mesh, dtype)
    kernel.op(*args)
    with collectives():
        kernel.op(*args)
    assert [call[0] == (5, 10) for call in kernel.calls] == [False, True, False]
    whole = [spread(t.to(dtype), mesh, Replicate()) for t in (W, BIAS)]
    assert kernel.op(spread(X.to(dtype), mesh, Partial()), *whole).placements == (Partial(),)


def test_the_masked_output_of_a_vocabulary_parallel_embedding_passes(mesh, checking, caplog):
    table, ids = randn(8, 6), torch.tensor([0, 7, 3, 3, 5])
    double = dr.wrap(lambda x: x * 2, "x[m _] -> [m _]")
    norm = functools.partial(F.rms_norm, normalized_shape=(6,), eps=1e-6)
    for ours, whole in ((double, double), (lambda x: dr.ops.rms_norm(x, None, 1e-6), norm)):
        hidden = F.embedding(spread(ids, mesh, Replicate()), spread(table, mesh, Shard(0)))
        assert_matches_one_process(double, (hidden,))
        assert_same(ours(hidden), whole(table[ids]))
    assert "skips" not in caplog.text


def _in_tf32(x, w):
    """As cuBLAS may, it takes a faster kernel for some shapes."""
    if x.shape[1] < 10:
        x, w = ((t.view(torch.int32) & ~0x1FFF).view(torch.float32) for t in (x, w))
    return (x.double() @ w.double().T).float()


def test_tf32_passes_where_torch_allows_it(mesh, checking):
    args, rule = _split_along_k(mesh, torch.float32)[:2], "x[m k], w[n k] -> sum[m n]"
    with pytest.raises(dr.RuleViolation, match="result 0 is wrong"):
        dr.wrap(_in_tf32, rule)(*args)
    torch.set_float32_matmul_precision("high")
    try:
        assert_same(dr.wrap(_in_tf32, rule)(*args), (X @ W.T).float(), atol=2e-2, rtol=0)
        with pytest.raises(dr.RuleViolation, match="result 0 is wrong"):
            dr.wrap(_in_tf32, rule.replace("sum", "mean"))(*args)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_it_names_an_argument_that_differs_among_the_ranks(mesh, checking):
    def scale(x, by):
        return x / by

    x = spread(X, mesh, Shard(1))
    norm = x.to_local().norm()
    own = DTensor.from_local(norm, mesh, [Replicate()])
    for given, by, cause in (
        (x, float(norm), r"by differs among the ranks: here it is \d"),
        (x, norm, "The plain tensor by differs"),
        (x, own, "The replicas of by differ"),
        (
            spread(X, mesh, Replicate()),
            float(norm),
            "result 0 differs among the ranks.\nby differs",
        ),
    ):
        with pytest.raises(dr.RuleViolation, match=cause):
            dr.wrap(scale, "x[...] -> [...]")(given, by)
    noting = dr.wrap(lambda x, note: x * 2, "x[...] -> [...]")
    assert_same(noting(x, dist.get_rank()), 2 * X)


def test_a_modules_buffers_are_compared_and_updated_once(mesh, checking, device):
    norm, alone = (torch.nn.BatchNorm1d(10, affine=False).to(device, X.dtype) for _ in range(2))
    result = dr.wrap(norm, "input[_ _] -> [_ _]")(spread(X, mesh, Shard(1)))
    assert_same(result, alone(X.to(device)))
    torch.testing.assert_close(norm.state_dict(), alone.state_dict())

    def observe(x):
        total.add_(x.sum())
        return x * 2

    total = torch.zeros((), dtype=X.dtype, device=device)
    with pytest.raises(dr.RuleViolation, match="the function's own total is"):
        dr.wrap(observe, "x[...] -> [...]")(spread(X, mesh, Shard(1)))


def test_it_is_off_by_default(mesh):
    op, args = _linear(NAIVE).op, _split_along_k(mesh)
    with collectives():
        op(*args)


def test_a_mutation_happens_once_and_gradients_flow(mesh, checking):
    def accumulate(x, total):
        total.add_(x.detach())
        return x.sin()

    x, total = spread(X, mesh, Shard(1), grad=True), spread(X, mesh, Shard(1))
    dr.wrap(accumulate, "x[...], total[...] -> [...]")(x, total).sum().backward()
    assert_same([total, x.grad], [2 * X, X.cos()])


@pytest.mark.parametrize("op", OPS, ids=str)
def test_the_fused_ops_pass(op, make_mesh, checking, caplog):
    grid = make_mesh((2, 2))
    tensors = op.typical.tensors()
    for dims in ((0, 0), (-1, 0)):
        args = [spread(t, grid, *(Shard(d % t.dim()) for d in dims)) for t in tensors]
        assert_matches_one_process(op.function, [t.requires_grad_(is_floating(t)) for t in args])
    assert "skips" not in caplog.text


def test_it_says_what_it_skips(mesh, checking, monkeypatch, caplog):
    def small_only(x):
        assert len(x) < 10, "out of memory"
        return x * 2

    dr.wrap(small_only, "x[m] -> [m]")(spread(randn(10), mesh, Shard(0)))
    assert "the unsharded call raised AssertionError: out of memory" in caplog.text
    monkeypatch.setenv("DTENSOR_RULES_CHECK_MAX_BYTES", "100")
    op, args = _linear(NAIVE).op, _split_along_k(mesh)
    with collectives():
        op(*args)
    assert "take 664 bytes. DTENSOR_RULES_CHECK_MAX_BYTES is 100" in caplog.text


def test_verify_on_one_rank_leaves_the_job_alone(mesh, checking):
    if dist.get_rank() == 0:
        coverage = dr.verify("dtensor_rules::add", (randn(5, 2), randn(2)))
        assert coverage.gradients == ["a", "b"]
    a, b = spread(randn(5, 2), mesh, Shard(0), grad=True), spread(randn(2), mesh, Replicate())
    assert_same(dr.ops.add(a, b), randn(5, 2) + randn(2))


def test_the_assertion_tries_all_that_the_rule_allows(make_mesh, device):
    args = [t.to(device) + dist.get_rank() for t in (X, W, BIAS)]
    assert_matches_one_process(_linear(RIGHT).op, args, mesh=make_mesh((2, 2)))
    with pytest.raises(dr.RuleViolation, match="when k is split over 4 ranks"):
        assert_matches_one_process(_linear(NAIVE).op, args)


def test_the_assertion_takes_cpu_tensors_and_a_rate_of_zero():
    step = dr.wrap(lambda p, g, lr: p - lr * g, "p[...], g[...] -> [...]")
    assert_matches_one_process(step, (X, X.cos(), 0.0))


def test_the_assertion_raises_on_all_ranks_if_the_kernel_does_on_one(mesh):
    op, args = _lookup(mesh, [0] * 7 + [5])
    for sample in (args, [t.full_tensor() for t in args]):
        with pytest.raises(dr.RuleViolation, match="rank 3 raised IndexError"):
            assert_matches_one_process(op, sample)


def test_the_assertion_carries_float8(mesh):
    def cast(x):
        return (x.float() / x.float().abs().max()).to(torch.float8_e4m3fn)

    x = X.to(torch.float8_e5m2)
    assert_matches_one_process(dr.wrap(cast, "x[_ _] -> [_ _]"), (x,), mesh=mesh)
    with pytest.raises(dr.RuleViolation, match="result 0 is wrong"):
        assert_matches_one_process(dr.wrap(cast, "x[_ n] -> [_ n]"), (X,), mesh=mesh)


def test_the_assertion_takes_dtensors_as_they_lie(mesh):
    def hide_gradient(x):
        return x * 2 + (x.sum() - x.sum().detach())

    x = spread(X, mesh, Shard(1), grad=True)
    assert_matches_one_process(dr.ops.softmax, (x,), {"dim": 1})
    with pytest.raises(dr.RuleViolation, match="the gradient of x is wrong"):
        assert_matches_one_process(dr.wrap(hide_gradient, "x[...] -> [...]"), (x,))
    assert x.grad is None


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
def test_a_job_checks_lists_on_two_meshes(mesh, monkeypatch):
    monkeypatch.setenv("DTENSOR_RULES_CHECK", "1")
    xs = [spread(randn(1), mesh["dp"], Shard(0)), spread(randn(4, 4), mesh, Shard(0), Shard(1))]
    right = dr.wrap(lambda xs: [x * 2 for x in xs], "xs[...] -> [...]; zip")
    assert_same(right(xs), [randn(1) * 2, randn(4, 4) * 2])
    wrong = dr.wrap(lambda xs: [x.cumsum(-1) for x in xs], "xs[...] -> [...]; zip")
    with pytest.raises(dr.RuleViolation, match=r"result 0\[1\] is wrong"):
        wrong(xs)
