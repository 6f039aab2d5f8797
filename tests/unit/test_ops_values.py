"""The kernels' numbers. The last test runs this file again on each other instruction set."""

import itertools
import math
import os
import subprocess
import sys

import pytest
import torch

from dtensor_rules import ops
from tests.op_comparison import (
    assert_matches_float64,
    assert_rounds_to,
    differentiate,
    is_floating,
    upstream,
)
from tests.op_table import BY_NAME, DEVICES, DTYPES, OPS, Sample, Target, extreme_calls

every_op = pytest.mark.parametrize("op", OPS, ids=str)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
short_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    return request.param


@every_op
@every_dtype
def test_values_and_gradients(op, dtype, device):
    for sample in (op.typical, *op.samples):
        assert_matches_float64(op, sample.tensors(dtype, device), sample.kwargs)


def _inside(t, padded_shape, index):
    """A copy of `t` among NaNs, which a stray read would spread."""
    filler = math.nan if t.is_floating_point() else 2**40
    return t.new_full(padded_shape, filler)[index].view(t.shape).copy_(t)


LAYOUTS = {
    "misaligned": lambda t: _inside(t, [t.numel() + 2], slice(1, -1)),
    "padded_rows": lambda t: _inside(t, [*t.shape[:-1], t.size(-1) + 8], (..., slice(0, -8))),
    "gaps": lambda t: _inside(t, [*t.shape, 2], (..., 0)),
    "uneven_rows": lambda t: _inside(t, [t.size(0), 2, *t.shape[1:]], (slice(None), 0)),
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand(t.shape),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(op, layout, device):
    def arrange(t):
        return LAYOUTS[layout](t) if t is not None and t.dim() else t

    small = [s for s in (op.typical, *op.samples) if 0 < math.prod(s.shapes[0]) < 3000]
    for sample, dtype in zip(small, itertools.cycle(DTYPES)):
        tensors = sample.tensors(dtype, device)
        arranged = [arrange(t) for t in tensors]
        assert_matches_float64(op, arranged, sample.kwargs, lambda out: arrange(upstream(out)))
        assert_matches_float64(op, [tensors[0], *arranged[1:]], sample.kwargs)


@every_op
@every_dtype
def test_nan_and_infinity_follow_aten(op, dtype, device):
    for sample in (op.typical, *(s for s in op.samples if s.shapes[0][-1:] == (33,))):
        places = (slice(0, 1), slice(-1, None), slice(None))
        for value, place in itertools.product((math.nan, math.inf, -math.inf), places):
            tensors = sample.tensors(dtype, device)
            tensors[0].view(-1)[place] = value
            assert_matches_float64(op, tensors, sample.kwargs)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_extreme_finite_inputs(op, dtype, device):
    for tensors, options in extreme_calls(op, dtype, device):
        assert_matches_float64(op, tensors, options)


@every_dtype
def test_equal_logits_give_the_logarithm_of_their_number(dtype, device):
    target = torch.tensor([3], device=device)
    for value in (torch.finfo(dtype).min, torch.finfo(dtype).max):
        logits = torch.full((1, 8), value, dtype=dtype, device=device)
        loss = ops.cross_entropy(logits, target, label_smoothing=0.1)
        assert loss.item() == pytest.approx(math.log(8))


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_a_mean_whose_sum_overflows(name, device):
    highest = torch.finfo(torch.float32).max
    rows = torch.tensor([[highest, -highest], *[[highest, 0]] * 3, *[[0, 0]] * 4], device=device)
    weight = [torch.eye(2, device=device)] if name == "linear_cross_entropy" else []
    target = torch.ones(8, dtype=torch.int64, device=device)
    assert_matches_float64(BY_NAME[name], [rows, *weight, target], {"label_smoothing": 0.1})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("x_power", "grad_power"), [(-100, 0), (70, 0), (124, 100), (40, 100)])
def test_rms_norm_at_any_scale(dtype, x_power, grad_power, device):
    x, weight = Sample((3, 70), (70,)).tensors(dtype, device)
    x, op = x * 2.0**x_power, BY_NAME["rms_norm"]
    found, exact = (
        differentiate(f, tensors, {"eps": 0.0}, lambda y: upstream(y) * 2.0**grad_power)
        for f, tensors in (
            (op.function, [x, weight]),
            (op.reference, [x.double(), weight.double()]),
        )
    )
    for actual, expected in zip(found, exact, strict=True):
        assert_rounds_to(actual, expected.cpu())


@every_dtype
@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_of_extreme_logits(dtype, dim, device):
    info = torch.finfo(dtype)
    x = torch.randn(4, 70, dtype=dtype, device=device)
    x[0, :69] = -math.inf
    x[1] = info.min
    x[2, ::2], x[2, 1::2] = info.max, info.min
    x[3] = x[3] * 30 - 1000
    assert_matches_float64(BY_NAME["softmax"], [x if dim else x.T.contiguous()], {"dim": dim})


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 86), (torch.float64, 706)], ids=str)
def test_exponential_is_accurate_over_its_range(dtype, reach, device):
    gate = torch.linspace(-reach, reach, 100_001, dtype=dtype, device=device)
    exact = gate.double() * torch.sigmoid(gate.double())
    actual = ops.swiglu(gate, torch.ones_like(gate))
    torch.testing.assert_close(actual.double(), exact, rtol=4 * torch.finfo(dtype).eps, atol=0)


@every_dtype
def test_swiglu_saturates(dtype, device):
    gate = torch.tensor([-6e4, -800, -100, -88.5, 0, 88.5, 100, 800], dtype=dtype, device=device)
    assert_matches_float64(BY_NAME["swiglu"], [gate, torch.ones_like(gate)], {})


@every_dtype
def test_add_of_a_result_that_outgrows_the_caches(dtype, device):
    a = torch.randn(257, 16411, device=device).to(dtype)  # Rows start at every alignment.
    for b in (a.flip(0), a[0], a[:, :1]):
        assert torch.equal(ops.add(a, b), a + b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [8192, 8199])
def test_swiglu_of_a_result_that_outgrows_the_caches(width, dtype, device):
    """It has the bits of smaller calls. At the odd width, the halves are aligned differently."""
    x = torch.randn(1024, 2 * width, device=device).to(dtype)
    found = differentiate(ops.swiglu_packed, [x], {}, torch.ones_like)
    for rows in (slice(0, 9), slice(508, 517), slice(-9, None)):
        expected = differentiate(ops.swiglu_packed, [x[rows]], {}, torch.ones_like)
        torch.testing.assert_close([t[rows] for t in found], expected, rtol=0, atol=0)


@short_dtypes
def test_every_16_bit_value_adds_as_in_aten(dtype, device):
    a = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    for b in (a, a.roll(1), a.roll(1500), a[torch.randperm(len(a))], torch.zeros_like(a)):
        torch.testing.assert_close(ops.add(a, b), a + b, rtol=0, atol=0, equal_nan=True)


@short_dtypes
@pytest.mark.parametrize("width", [33, 64])
def test_rms_norm_takes_a_float32_weight(dtype, width, device):
    x = torch.randn(70, width, dtype=dtype, device=device) * 300  # Squares overflow float16.
    assert_matches_float64(BY_NAME["rms_norm"], [x, torch.randn(width, device=device)], {})


@short_dtypes
def test_float32_rounds_to_16_bits_as_in_aten(dtype, device):
    """Every upper half, with the lower halves around a tie, and so the NaNs that could wrap."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device) * 2**16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32, device=device)
    weight = (upper[:, None] + lower).view(torch.float32).flatten()
    found = ops.rms_norm(torch.ones_like(weight, dtype=dtype), weight, 0.0)
    torch.testing.assert_close(found, weight.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_rms_norm_with_a_frozen_weight(device):
    x, weight = BY_NAME["rms_norm"].typical.tensors(device=device)
    _, expected, _ = differentiate(ops.rms_norm, [x, weight], {}, upstream)
    _, actual = differentiate(lambda x: ops.rms_norm(x, weight), [x], {}, upstream)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_result_unused(used, device):
    op = BY_NAME["add_rms_norm"]
    x, residual, weight = op.typical.tensors(torch.float64, device)
    actual, expected = (
        differentiate(lambda *t, f=f: f(*t, weight)[used], [x, residual], {}, upstream)
        for f in (op.function, op.reference)
    )
    torch.testing.assert_close(actual, expected)


@short_dtypes
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_takes_float32_tables(dtype, interleaved, device):
    x, cos, sin = Sample((3, 7, 64), (7, 32), (7, 32)).tensors(device=device)
    assert_matches_float64(BY_NAME["rope"], [x.to(dtype), cos, sin], {"interleaved": interleaved})


LOSSES = pytest.mark.parametrize("op", [op for op in OPS if op.widens], ids=str)


@LOSSES
def test_ignored_tokens(op, device):
    *operands, target = op.typical.tensors(device=device)
    for options in op.options:
        assert_matches_float64(op, [*operands, torch.full_like(target, -100)], options)
        assert_matches_float64(op, [*operands, target.clamp_min(2)], {**options, "ignore_index": 2})


@pytest.mark.parametrize("name", ["token_log_probs", "linear_token_log_probs"])
@pytest.mark.parametrize("used", [0, 1, 2])
def test_log_probs_with_one_result_used(name, used, device):
    op = BY_NAME[name]
    tensors = op.typical.tensors(torch.float64, device)
    actual, expected = (
        differentiate(lambda *t, f=f: f(*t, softcap=2.0)[used].sum(), tensors, {}, upstream)
        for f in (op.function, op.reference)
    )
    torch.testing.assert_close(actual, expected)
    assert op.function(*tensors)._fields[used] == ("log_probs", "entropy", "logsumexp")[used]


@LOSSES
@every_dtype
def test_masked_classes_leave_everything_finite(op, dtype, device):
    # The bias masks all of the first tile.
    shapes = [(5, 4), (2200, 4)] if op.multiplies else [(5, 2200)]
    tensors = Sample(*shapes, Target((5,), 3), *[(2200,)] * op.multiplies).tensors(dtype, device)
    tensors[len(shapes)] += 1500 * (tensors[len(shapes)] >= 0)
    masked = tensors[-1 if op.multiplies else 0]
    masked[..., :1500] = masked[..., 1600::3] = -math.inf
    for options in op.options:
        if not options.get("label_smoothing"):
            assert_matches_float64(op, tensors, options)
            found = differentiate(op.function, tensors, options, upstream)
            assert all(t.isfinite().all() for t in found)


def test_log_probs_do_not_read_an_ignored_token(device):
    logits = torch.tensor([[math.nan, 1], [-math.inf, -math.inf], [math.inf, 0]], device=device)
    target = torch.full((3,), -100, device=device)
    for found in differentiate(ops.token_log_probs, [logits, target], {}, torch.ones_like):
        assert torch.equal(found, torch.zeros_like(found))


@pytest.mark.parametrize("temperature", [1e-6, 0.01, 1e4])
@pytest.mark.parametrize("softcap", [None, 1e6])
def test_log_probs_at_any_temperature(temperature, softcap, device):
    """The logits scale with it, so the distribution stays as it is."""
    logits, target = Sample((6, 70), Target((6,), 70)).tensors(device=device)
    options = {"temperature": temperature, "softcap": softcap}
    assert_matches_float64(BY_NAME["token_log_probs"], [logits * temperature, target], options)


@pytest.mark.parametrize("name", ["token_log_probs", "linear_token_log_probs"])
def test_a_confident_token_keeps_its_digits(name, device):
    """Its probability rounds to 1 in float32."""
    logits = torch.randn(5, 70, device=device)
    logits[:, 3] = torch.linspace(15, 35, 5)
    op, target = BY_NAME[name], torch.full((5,), 3, device=device)
    found = op.function(logits, *[torch.eye(70, device=device)] * op.multiplies, target)
    drops = torch.cat([logits[:, :3], logits[:, 4:]], 1).double() - logits[:, 3:4]
    rest = drops.exp().sum(1)
    entropy = rest.log1p() - (drops * drops.exp()).sum(1) / (1 + rest)
    for actual, exact in zip(found, (-rest.log1p(), entropy), strict=False):
        torch.testing.assert_close(actual.double(), exact, rtol=1e-5, atol=0)


def test_a_low_temperature_makes_no_logit_overflow(device):
    info = torch.finfo(torch.float32)
    logits = torch.tensor([[info.min] * 4, [info.min, info.min, 1, 1]], device=device)
    target = torch.tensor([0, 3], device=device)
    log_probs, entropy, _ = ops.token_log_probs(logits, target, temperature=0.5)
    assert entropy.tolist() == (-log_probs).tolist() == pytest.approx([math.log(4), math.log(2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_cap_is_accurate_over_its_range(dtype, device):
    """The logsumexp of one class is its capped logit."""
    magnitudes = torch.logspace(-12, 2, 50_000, dtype=dtype, device=device)
    logits = torch.cat([magnitudes, -magnitudes])
    target = torch.zeros_like(logits, dtype=torch.int64)
    found = ops.token_log_probs(logits[:, None], target, softcap=1.0).logsumexp
    exact = logits.double().tanh()
    torch.testing.assert_close(found.double(), exact, rtol=4 * torch.finfo(dtype).eps, atol=0)


@LOSSES
def test_loss_of_large_logits(op, device):
    first, *rest = op.typical.tensors(torch.float64, device)
    assert_matches_float64(op, [first * 1e4, *rest], {"reduction": "none"} if op.is_loss else {})


@pytest.mark.parametrize("trained", [(0,), (1,), (3,), (0, 1, 3)], ids=str)
def test_linear_cross_entropy_runs_backward_again_on_a_kept_graph(trained, device):
    op = BY_NAME["linear_cross_entropy"]
    tensors = Sample(*op.typical.shapes, (7,)).tensors(torch.float64, device)
    leaves = [tensors[i].requires_grad_() for i in trained]
    expected = torch.autograd.grad(op.reference(*tensors) * 3, leaves)
    loss = op.function(*tensors) * 3
    for options in ({"retain_graph": True}, {"create_graph": True}, {}):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves, **options), expected)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_token_log_probs"])
@short_dtypes
def test_a_float32_bias(name, dtype, device):
    hidden, weight, target = BY_NAME[name].typical.tensors(dtype, device)
    bias = torch.randn(7, device=device)
    assert_matches_float64(BY_NAME[name], [hidden, weight, target, bias], {})


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (ops.linear_cross_entropy, {}),
        (ops.linear_cross_entropy, {"reduction": "none"}),
        (ops.linear_token_log_probs, {}),
    ],
)
def test_a_projection_never_holds_all_the_logits(function, options):
    tensors = Sample((1024, 8), (4096, 8), Target((1024,), 4096)).tensors()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        differentiate(function, tensors, options, upstream)
    largest = max(e.self_cpu_memory_usage for e in profile.events() if e.name == "aten::empty")
    assert 0 < largest <= 1024 * 4096 * 4 / 4


def test_long_sums_stay_accurate(device):
    """Equal terms are the worst case: every addition rounds the same way."""
    many_rows = [torch.full((300_000, 4), 0.3, device=device), torch.ones(4, device=device)]
    *_, grad = differentiate(ops.rms_norm, many_rows, {}, lambda out: torch.full_like(out, 0.1))
    expected = 30_000 * 0.3 / math.sqrt(0.09 + 1e-6)
    torch.testing.assert_close(grad, torch.full_like(grad, expected), rtol=1e-6, atol=0)

    long_row = torch.full((1, 1_000_000), 0.3, device=device)
    torch.testing.assert_close(
        ops.rms_norm(long_row, None, 0.0), torch.ones_like(long_row), rtol=1e-5, atol=0
    )


@every_op
def test_bits_do_not_depend_on_the_run_or_the_threads(op, device):
    sample = max(op.samples, key=lambda s: math.prod(s.shapes[0]))
    tensors = sample.tensors(device=device)
    threads = torch.get_num_threads()
    try:
        runs = []
        # ATen's own matrix products round differently for each number of threads.
        for count in (3, 3) if op.multiplies else (1, 3):
            torch.set_num_threads(count)
            runs.append(differentiate(op.function, tensors, sample.kwargs, upstream))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@every_op
@every_dtype
def test_bits_do_not_depend_on_the_grad_mode(op, dtype, device):
    """A reentrant checkpoint runs forward without gradients, and differentiates another run."""
    for sample, scale in itertools.product(op.samples, (1, 0.7, 0.3, 0.1)):
        tensors = [t * scale if is_floating(t) else t for t in sample.tensors(dtype, device)]
        plain = op.function(*tensors, **sample.kwargs)
        leaves = [t.requires_grad_() if is_floating(t) else t for t in tensors]
        recorded = op.function(*leaves, **sample.kwargs)
        torch.testing.assert_close(recorded, plain, rtol=0, atol=0, equal_nan=True)


@every_op
def test_offsets_beyond_32_bits(op, device):
    """Only three slices are touched, so the rest of the storage stays virtual on CPU."""
    x, *rest = op.typical.tensors(torch.bfloat16, device)
    strides = (2**30 + 8, *x.stride()[1:])
    far = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=device).copy_(x)
    assert_matches_float64(op, [far, *rest], {})


INSTRUCTION_SETS = ("DEFAULT", "AVX2", "AVX512")
CURRENT = torch.backends.cpu.get_cpu_capability()
LOWER = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(CURRENT)] if CURRENT in INSTRUCTION_SETS else ()


@pytest.mark.parametrize("name", LOWER)
def test_other_instruction_set(name, pytestconfig):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_instruction_set"],
        env={**os.environ, "ATEN_CPU_CAPABILITY": name.lower(), "CUDA_VISIBLE_DEVICES": ""},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
