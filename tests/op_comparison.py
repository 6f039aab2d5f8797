"""Runs an op forward and backward, and compares it with its reference in float64."""

import torch


def is_floating(tensor):
    return tensor is not None and tensor.is_floating_point()


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def upstreams(results, grad):
    """Log-probs get three different gradients, so that none can stand for another."""
    grads = [*map(grad, results)]
    return [grads[0], grads[1] * 0.5, grads[2] * -0.25] if len(grads) == 3 else grads


def differentiate(function, tensors, kwargs, grad):
    """The results, then each floating tensor's gradient. `grad(result)` starts the backward."""
    leaves = [t.detach().requires_grad_() if is_floating(t) else t for t in tensors]
    results = as_list(function(*leaves, **kwargs))
    grads = torch.autograd.grad(results, [*filter(is_floating, leaves)], upstreams(results, grad))
    return [*(result.detach() for result in results), *grads]


def upstream(result):
    """A gradient for `result` whose values are exact in every dtype."""
    generator = torch.Generator().manual_seed(1)
    steps = torch.randint(-64, 65, result.shape, generator=generator)
    return (steps / 32).to(result.device, result.dtype)


def assert_rounds_to(actual, exact, *, noise=None, floor=0.0, context=""):
    """`actual` is `exact` rounded, give or take `noise` times the largest magnitude or `floor`.

    The default noise is that of a few operations in float32, or in float64 for float64.
    """
    info = torch.finfo(actual.dtype)
    if noise is None:
        noise = 16 * torch.finfo(torch.promote_types(actual.dtype, torch.float32)).eps
    overflows = exact.to(actual.dtype).isinf()
    exact = torch.where(overflows, exact * torch.inf, exact)
    largest = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0.0
    torch.testing.assert_close(
        actual.cpu().double(),
        exact,
        rtol=info.eps / 2,
        atol=noise * max(largest, floor) + info.smallest_normal * info.eps,
        equal_nan=True,
        msg=lambda message: f"{context}\n{message}",
    )


def assert_matches_float64(op, tensors, kwargs, grad=upstream, run=differentiate, mixed=None):
    """Compares the op's results and gradients, as `run` gives them, with its reference's.

    `mixed` says that matrix products take 16-bit operands as they are, which they do on CUDA.
    """
    wide = [t.cpu().double() if is_floating(t) else t if t is None else t.cpu() for t in tensors]
    exact = differentiate(op.reference, wide, kwargs, grad)
    actual = run(op.function, tensors, kwargs, grad)
    given = [t for t in tensors if t is not None]
    context = f"{op} on {[(t.shape, t.stride(), t.dtype) for t in given]} with {kwargs}"

    dtype = given[0].dtype
    widened = torch.promote_types(dtype, torch.float32)
    result_dtype = widened if op.widens or kwargs.get("half_to_float") else dtype
    noise = 16 * torch.finfo(widened).eps
    if op.multiplies:
        noise *= 2
    result_count = len(exact) - sum(map(is_floating, tensors))
    # All but the last result are computed from the last, as it is after rounding.
    rounding = 2 * torch.finfo(result_dtype).eps if op.saves_result else 0.0
    # A mixed product takes the logits' gradient rounded once. The loss is as exact as without.
    if op.multiplies and dtype != widened and (given[0].is_cuda if mixed is None else mixed):
        rounding = torch.finfo(dtype).eps / 2
    for index, (found, expected) in enumerate(zip(actual, exact, strict=True)):
        if index < result_count:
            assert found.dtype == result_dtype, context
            assert found.is_contiguous(), context
            extra = rounding if index < result_count - 1 else 0.0
            # A logsumexp may cancel, and a term of the entropy may be too small for float32.
            floor = float(result_count == 3)
            assert_rounds_to(found, expected, noise=noise + extra, floor=floor, context=context)
        else:
            # Terms of the size of the upstream gradient may cancel.
            assert_rounds_to(
                found, expected, noise=noise + rounding, floor=1.0, context=f"gradient: {context}"
            )
