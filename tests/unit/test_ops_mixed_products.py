"""The ops that project, with 16-bit operands and float32 products, as they run on CUDA.

Only CUDA has `addmm` with an `out_dtype`. Here the CPU gets one that takes the same arguments.
"""

import pytest
import torch

from tests.op_comparison import assert_matches_float64, upstream, upstreams
from tests.op_table import BY_NAME, Sample, Target, extreme_calls

OP = BY_NAME["linear_cross_entropy"]
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def products():
    """The calls of that `addmm`. A test may set `rounds`, to lose what float32 keeps."""

    class Products(list):
        rounds = False
        multiplications = 0

    def addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out):
        assert a.dtype == b.dtype and a.itemsize == 2
        assert total.dtype == out.dtype == out_dtype == torch.float32
        calls.append(beta)
        calls.multiplications += a.numel() * b.size(1)
        product = alpha * (a.float() @ b.float())
        product = product.to(a.dtype) if calls.rounds else product
        return out.copy_(product if beta == 0 else product + beta * total)

    calls = Products()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", addmm, "CPU")
        yield calls


def mixed_passes(_function, tensors, options, grad):
    shape = tensors[2].shape if options.get("reduction") == "none" else ()
    run = torch.ops.dtensor_rules_local.linear_cross_entropy_mixed
    return [t for t in run(grad(torch.empty(shape)), *tensors, **options) if t is not None]


def mixed_log_probs(_function, tensors, options, grad):
    operands = [*tensors, None][:4]
    scoring = options.get("temperature", 1.0), options.get("softcap"), -100
    forward = torch.ops.dtensor_rules.linear_token_log_probs_forward
    *results, normalizers = forward(*operands, *scoring)
    grads = torch.ops.dtensor_rules_local.linear_token_log_probs_mixed_backward(
        *upstreams(results, grad), *operands, *scoring, normalizers, len(tensors[1]), 0, [True] * 3
    )
    return [*results, *(t for t in grads if t is not None)]


def check(tensors, options, grad=upstream):
    assert_matches_float64(OP, tensors, options, grad, run=mixed_passes, mixed=True)


def test_values_and_gradients(dtype, products):
    for sample in (OP.typical, *OP.samples):
        check(sample.tensors(dtype), sample.kwargs)
    assert set(products) == {0, 1}


def test_log_probs(dtype, products):
    op = BY_NAME["linear_token_log_probs"]
    for sample in (op.typical, *op.samples):
        tensors = sample.tensors(dtype)
        assert_matches_float64(op, tensors, sample.kwargs, run=mixed_log_probs, mixed=True)
    assert set(products) == {0, 1}


def test_what_raises_the_gradient_of_a_logit_stays_within_float16(dtype, products):
    hidden, weight, target = OP.typical.tensors(dtype)
    check([hidden, weight, target, torch.full((7,), 8.0)], {"z_loss": 1.0})
    op, cold = BY_NAME["linear_token_log_probs"], [hidden / 16, weight / 16, target]
    assert_matches_float64(op, cold, {"temperature": 1 / 256}, run=mixed_log_probs, mixed=True)


@pytest.mark.parametrize(("reduction", "count"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_how_many_products_it_takes(reduction, count, dtype, products):
    tensors = OP.typical.tensors(dtype)
    mixed_passes(None, tensors, {"reduction": reduction}, upstream)
    assert products.multiplications == count * tensors[0].numel() * len(tensors[1])


def test_extreme_and_infinite_inputs(dtype, products):
    for tensors, options in extreme_calls(OP, dtype):
        check(tensors, options)
    for value in (torch.nan, torch.inf, -torch.inf):
        tensors = OP.typical.tensors(dtype)
        tensors[0][0, 0, 0] = value
        check(tensors, {})


def test_the_tolerance_shows_products_that_are_rounded(dtype, products):
    products.rounds = True
    with pytest.raises(AssertionError, match="not close"):
        check(OP.typical.tensors(dtype), {})


def test_logits_beyond_float16(dtype, products):
    hidden, weight, target = OP.typical.tensors(dtype)
    check([hidden * 256, weight * 256, target], {"reduction": "none"}, lambda y: upstream(y) / 256)


@pytest.mark.parametrize("scale", [0.0, 2.0**-10, 2.0**17])
def test_gradients_of_logits_that_float16_cannot_hold(scale, dtype, products):
    """A mean makes them tiny, and a loss scaler makes them large."""
    hidden, weight, target = Sample((64, 8), (2048, 8), Target((64,), 2048)).tensors(dtype)
    target[: 1 if scale < 1 else 63] = -100
    target[63] = 5
    # The operand that is large makes the other's gradient fit in float16.
    hidden, weight = (hidden * 4096, weight / 4096) if scale < 1 else (hidden / 16, weight / 16)
    leaves = [hidden.double(), weight.double().requires_grad_()]
    (exact,) = torch.autograd.grad(OP.reference(*leaves, target) * scale, leaves[1])
    *_, found = mixed_passes(None, [hidden, weight, target], {}, lambda y: y.fill_(scale))
    # Each class by itself, since those that are no target have only small terms.
    info = torch.finfo(dtype)
    allowed = 2 * info.eps * exact.abs().amax(1, keepdim=True) + info.smallest_normal * info.eps
    assert ((found.double() - exact).abs() <= allowed).all()
