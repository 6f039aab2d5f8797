"""Every fused op with its plain reference and sample calls, and the comparison between them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dtensor_rules import ops

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
DEVICES = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)

# Around the vector widths, a warp, and what a CUDA block holds in registers.
WIDTHS = (1, 3, 7, 8, 15, 16, 17, 31, 32, 33, 257, 1024, 16392)


class Sample:
    """The shapes of an op's tensor arguments, and its other arguments."""

    def __init__(self, *shapes, **kwargs):
        self.shapes, self.kwargs = shapes, kwargs

    def __repr__(self):
        return f"Sample{self.shapes} {self.kwargs}"

    def tensors(self, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        return [
            None if shape is None else torch.randn(shape, generator=generator).to(device, dtype)
            for shape in self.shapes
        ]


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable
    # Small, and of three dims, none of which divides evenly among four ranks.
    typical: Sample
    samples: tuple[Sample, ...]
    # Backward reads the rounded result, so gradients are only as exact as that is.
    saves_result: bool = False

    @property
    def function(self):
        return getattr(ops, self.name)

    @property
    def overload(self):
        return getattr(torch.ops.dtensor_rules, self.name).default

    def __str__(self):
        return self.name


def _softmax(x, dim=-1, half_to_float=False):
    return torch.softmax(x, dim)


def _rms_norm(x, weight, eps=1e-6):
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight


OPS = (
    Op(
        "add",
        torch.add,
        Sample((3, 5, 6), (5, 1)),
        (
            *(Sample((3, n), (3, n)) for n in WIDTHS),
            *(Sample((3, n), (n,)) for n in WIDTHS),
            Sample((), ()),
            Sample((), (5, 33)),
            Sample((4, 4), (4,)),
            Sample((5, 1), (1, 33)),
            Sample((5, 1), (5, 1)),
            Sample((2, 1, 3, 1), (4, 1, 17)),
            Sample((2, 1, 2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2, 1, 2)),
            Sample((7, 101, 131), (7, 1, 131)),
            Sample((0, 4), (4,)),
            Sample((3, 1), (0,)),
        ),
    ),
    Op(
        "softmax",
        _softmax,
        Sample((3, 5, 6)),
        (
            *(Sample((3, n)) for n in WIDTHS),
            *(Sample((2, 19, n), dim=1) for n in WIDTHS[:-1]),
            *(Sample((3, 40, 24), dim=dim, half_to_float=True) for dim in (0, -2, 2)),
            Sample(()),
            Sample((), dim=0),
            Sample((301, 257)),
            Sample((2001, 37), dim=0),
            Sample((0, 4)),
            Sample((4, 0)),
            Sample((4, 0), dim=0),
        ),
        saves_result=True,
    ),
    Op(
        "rms_norm",
        _rms_norm,
        Sample((3, 5, 6), (6,)),
        (
            *(Sample((3, n), (n,)) for n in WIDTHS),
            Sample((33,), (33,)),
            Sample((2, 3, 40), None),
            Sample((2, 3, 40), (40,), eps=0.5),
            Sample((7, 311, 65), (65,)),
            Sample((0, 4), (4,)),
            Sample((4, 0), (0,)),
        ),
    ),
    Op(
        "swiglu",
        lambda gate, up: F.silu(gate) * up,
        Sample((3, 5, 6), (3, 5, 6)),
        (
            *(Sample((3, n), (3, n)) for n in WIDTHS),
            Sample((), ()),
            Sample((7, 101, 131), (7, 101, 131)),
            Sample((0, 4), (0, 4)),
        ),
    ),
)


def differentiate(function, tensors, kwargs, grad):
    """The result followed by the gradient of each tensor. `grad(result)` starts the backward."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in tensors]
    result = function(*leaves, **kwargs)
    grads = torch.autograd.grad(result, [t for t in leaves if t is not None], grad(result))
    return [result.detach(), *grads]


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
    largest = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0.0
    torch.testing.assert_close(
        actual.cpu().double(),
        exact,
        rtol=info.eps / 2,
        atol=noise * max(largest, floor) + info.smallest_normal * info.eps,
        equal_nan=True,
        msg=lambda message: f"{context}\n{message}",
    )


def assert_matches_float64(op, tensors, kwargs, grad=upstream):
    """Compares the op's result and gradients with its reference's in float64."""
    result, *grads = differentiate(op.function, tensors, kwargs, grad)
    wide = [None if t is None else t.cpu().double() for t in tensors]
    exact, *exact_grads = differentiate(op.reference, wide, kwargs, grad)
    given = [t for t in tensors if t is not None]
    context = f"{op} on {[(t.shape, t.stride(), t.dtype) for t in given]} with {kwargs}"

    dtype = given[0].dtype
    widened = torch.promote_types(dtype, torch.float32)
    assert result.dtype == (widened if kwargs.get("half_to_float") else dtype), context
    assert result.is_contiguous(), context
    assert_rounds_to(result, exact, context=context)
    noise = 2 * torch.finfo(result.dtype).eps if op.saves_result else 0.0
    noise += 16 * torch.finfo(widened).eps
    for actual, expected in zip(grads, exact_grads, strict=True):
        # Terms of the size of the upstream gradient may cancel.
        assert_rounds_to(actual, expected, noise=noise, floor=1.0, context=f"gradient: {context}")
