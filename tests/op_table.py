"""Every fused op with its plain reference and sample calls."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from dtensor_rules import _C, ops
from tests import op_references as references

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
DEVICES = ("cpu", "cuda") if _C.with_cuda and torch.cuda.is_available() else ("cpu",)

# Around the vector widths, a warp, and what a CUDA block holds in registers.
WIDTHS = (1, 3, 7, 8, 15, 16, 17, 31, 32, 33, 257, 1024, 16392)


class Target(tuple):
    """The shape of a loss's target. Every fifth token is ignored."""

    def __new__(cls, shape, classes):
        self = super().__new__(cls, shape)
        self.classes = classes
        return self

    def draw(self, generator):
        target = torch.randint(self.classes, tuple(self), generator=generator)
        target.view(-1)[3::5] = -100
        return target


class Sample:
    """The shapes of an op's tensor arguments, and its other arguments."""

    def __init__(self, *shapes, **kwargs):
        self.shapes, self.kwargs = shapes, kwargs

    def __repr__(self):
        return f"Sample{self.shapes} {self.kwargs}"

    def tensors(self, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def draw(shape):
            if isinstance(shape, Target):
                return shape.draw(generator).to(device)
            return torch.randn(shape, generator=generator).to(device, dtype)

        return [None if shape is None else draw(shape) for shape in self.shapes]


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable
    # Small, and of three dims, none of which divides evenly among four ranks.
    typical: Sample
    samples: tuple[Sample, ...]
    # Backward reads the rounded result, so gradients are only as exact as that is.
    saves_result: bool = False
    # A 16-bit input gives float32.
    widens: bool = False
    # Matrix products add their own rounding.
    multiplies: bool = False
    # What the benchmarks time: a call of Llama's size, and one of odd sizes.
    timed: tuple[Sample, ...] = ()
    # The least that forward plus backward must read and write, in multiples of the first argument.
    traffic: float = 0
    # How many leading arguments get a gradient in the benchmarks, if not all.
    trained: int | None = None
    # What the benchmarks race against, if the reference takes more care than users would.
    plain: Callable | None = None

    @property
    def function(self):
        """Takes all tensors by position, as the overload does."""
        function = getattr(ops, self.name)

        def with_bias(hidden, weight, target, bias=None, **options):
            return function(hidden, weight, target, bias=bias, **options)

        return with_bias if self.multiplies else function

    @property
    def peer(self):
        return self.plain or self.reference

    @property
    def is_loss(self):
        return self.name.endswith("cross_entropy")

    @property
    def options(self):
        """Sets of its other arguments that lead through different code."""
        if self.is_loss:
            return (*LOSS_OPTIONS, *MORE_LOSS_OPTIONS)
        return LOG_PROB_OPTIONS if self.widens else ({},)

    @property
    def overload(self):
        return getattr(torch.ops.dtensor_rules, self.name).default

    def __str__(self):
        return self.name


def _logits(*shape, **options):
    return Sample(shape, Target(shape[:-1], shape[-1]), **options)


def _projection(tokens, width, classes, bias=False, **options):
    shapes = (*tokens, width), (classes, width), Target(tokens, classes)
    return Sample(*shapes, *[(classes,)] * bias, **options)


LOSS_OPTIONS = tuple(
    {"reduction": reduction, "label_smoothing": smoothing}
    for reduction in ("mean", "sum", "none")
    for smoothing in (0.0, 0.25)
)
MORE_LOSS_OPTIONS = (
    {"softcap": 2.5, "z_loss": 0.125, "label_smoothing": 0.25},
    {"softcap": 30.0, "reduction": "none"},
    {"z_loss": 0.125, "reduction": "sum"},
)
LOG_PROB_OPTIONS = (
    {},
    {"temperature": 0.7},
    {"softcap": 2.5, "temperature": 1.5},
    {"softcap": 1e4},
)
_LLAMA, _ODD = (2048, 4096), (3001, 1001)
_SOFTMAX_SAMPLES = (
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
)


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
        timed=(Sample(_LLAMA, _LLAMA), Sample(_ODD, _ODD)),
        traffic=3,
    ),
    *(
        Op(
            name,
            reference,
            Sample((3, 5, 6)),
            _SOFTMAX_SAMPLES,
            saves_result=True,
            timed=(Sample((8, 1024, 1024)), Sample((900, 3584)), Sample(_ODD)),
            traffic=5,
        )
        for name, reference in (
            ("softmax", references.softmax),
            ("log_softmax", references.log_softmax),
        )
    ),
    Op(
        "rms_norm",
        references.rms_norm,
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
        timed=tuple(Sample(shape, shape[-1:]) for shape in (_LLAMA, _ODD)),
        traffic=5,
    ),
    Op(
        "add_rms_norm",
        references.add_rms_norm,
        Sample((3, 5, 6), (3, 5, 6), (6,)),
        (
            *(Sample((3, n), (3, n), (n,)) for n in WIDTHS),
            Sample((2, 3, 40), (2, 3, 40), None, eps=0.5),
            Sample((311, 65), (311, 65), (65,)),
            Sample((0, 4), (0, 4), (4,)),
        ),
        saves_result=True,
        timed=tuple(Sample(shape, shape, shape[-1:]) for shape in (_LLAMA, _ODD)),
        traffic=8,
    ),
    Op(
        "swiglu",
        references.swiglu,
        Sample((3, 5, 6), (3, 5, 6)),
        (
            *(Sample((3, n), (3, n)) for n in WIDTHS),
            Sample((), ()),
            Sample((7, 101, 131), (7, 101, 131)),
            Sample((0, 4), (0, 4)),
        ),
        timed=(Sample((1024, 11008), (1024, 11008)), Sample(_ODD, _ODD)),
        traffic=8,
    ),
    Op(
        "swiglu_packed",
        lambda x: references.swiglu(*x.tensor_split(2, -1)),
        Sample((3, 5, 6)),
        (
            *(Sample((3, 2 * n)) for n in WIDTHS),
            Sample((2,)),
            Sample((7, 101, 262)),
            Sample((0, 4)),
            Sample((4, 0)),
        ),
        timed=(Sample((1024, 22016)), Sample((3001, 2002))),
        traffic=4,
    ),
    Op(
        "rope",
        references.rope,
        Sample((3, 5, 6), (5, 3), (5, 3)),
        (
            *(
                Sample((2, 3, 2 * n), (3, each * n), (3, each * n), interleaved=interleaved)
                for n in WIDTHS[:-2]
                for each in (1, 2)
                for interleaved in (False, True)
            ),
            *(
                Sample((2, 3, n), *[(3, turn // share)] * 2, interleaved=paired, rotary_dim=turn)
                for n, turn in ((8, 4), (8, 8), (7, 2), (80, 32), (101, 66), (4, 0))
                for share in (1, 2)
                for paired in (False, True)
            ),
            Sample((8,), (8,), (8,)),
            Sample((2, 5, 3, 8), (5, 1, 4), (5, 1, 4)),
            Sample((2, 3, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8)),
            Sample((2,) * 8, (2, 1) * 4, (2, 1) * 4),
            Sample((7, 101, 128), (101, 64), (101, 64)),
            Sample((7, 101, 72), (101, 36), (101, 36), interleaved=True),
            Sample((0, 4), (2,), (2,)),
        ),
        timed=(
            Sample((1, 32, 2048, 128), (2048, 128), (2048, 128)),
            Sample((3, 9, 1001, 72), (1001, 36), (1001, 36), interleaved=True),
        ),
        traffic=4,
        trained=1,
    ),
    Op(
        "cross_entropy",
        references.cross_entropy,
        _logits(3, 5, 6),
        (
            *(_logits(5, n) for n in WIDTHS),
            *(_logits(2, 7, 33, **options) for options in LOSS_OPTIONS),
            *(_logits(0, 4, **options) for options in LOSS_OPTIONS),
            *(_logits(2, 7, 133, **options) for options in MORE_LOSS_OPTIONS),
            _logits(40),
            _logits(301, 257, reduction="none"),
        ),
        widens=True,
        timed=(_logits(512, 32000), _logits(301, 50257)),
        traffic=3,
    ),
    Op(
        "linear_cross_entropy",
        references.linear(references.cross_entropy),
        _projection((3, 5), 6, 7),
        (
            *(_projection((2, 7), 33, 31, **options) for options in LOSS_OPTIONS),
            *(_projection((0,), 4, 3, **options) for options in LOSS_OPTIONS),
            *(_projection((2, 7), 9, 31, bias=True, **options) for options in MORE_LOSS_OPTIONS),
            _projection((0,), 4, 3, bias=True),
            _projection((), 8, 1),
            _projection((5,), 0, 3, bias=True),
            # Several tiles each way.
            _projection((1100,), 4, 2100),
            _projection((2100,), 4, 300, bias=True, reduction="none", label_smoothing=0.25),
        ),
        widens=True,
        multiplies=True,
    ),
    Op(
        "token_log_probs",
        references.token_log_probs,
        _logits(3, 5, 6),
        (
            *(_logits(5, n, **options) for n in WIDTHS for options in LOG_PROB_OPTIONS[1:3]),
            *(_logits(2, 7, 133, **options) for options in LOG_PROB_OPTIONS),
            _logits(0, 4),
            _logits(40),
            _logits(301, 257),
        ),
        widens=True,
        timed=(_logits(512, 32000), _logits(301, 50257, temperature=0.7, softcap=30.0)),
        traffic=3,
        plain=references.plain_log_probs,
    ),
    Op(
        "linear_token_log_probs",
        references.linear(references.token_log_probs),
        _projection((3, 5), 6, 7),
        (
            *(_projection((2, 7), 9, 31, bias=True, **options) for options in LOG_PROB_OPTIONS),
            _projection((0,), 4, 3, bias=True),
            _projection((), 8, 1),
            _projection((5,), 0, 3, bias=True),
            _projection((2100,), 4, 1100, bias=True, temperature=1.5),
        ),
        widens=True,
        multiplies=True,
        plain=references.linear(references.plain_log_probs),
    ),
)
BY_NAME = {op.name: op for op in OPS}


def extreme_rows(dtype, width):
    """Finite rows whose sums, differences or squares are not, in `dtype` or in float32."""
    info = torch.finfo(dtype)
    rows = torch.randn(8, width, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
    rows[0], rows[1] = info.min, info.max
    rows[2, 1::2] = rows[3, :-1] = info.min  # Masked classes, and whole shards of them.
    rows[4] *= info.max / 8
    rows[5] *= info.max**0.5
    rows[6] *= info.smallest_normal * 64
    rows[7] += 8 / info.eps**0.75  # Far from zero and close together.
    return rows.to(dtype)


def extreme_calls(op, dtype, device="cpu", width=38):
    """The tensors and options of calls on one extreme row each, which no other row can hide."""
    angles = torch.arange(width // 2, dtype=torch.float64)
    plain, target = torch.linspace(-1, 1, width).to(dtype), torch.tensor([1])
    others = {
        "add": [plain],
        "rms_norm": [plain],
        "add_rms_norm": [plain[None], plain],
        "swiglu": [plain[None]],
        "rope": [angles.cos().to(dtype), angles.sin().to(dtype)],
    }.get(op.name, [])
    if op.widens:
        others = [*[torch.eye(width, dtype=dtype)] * op.multiplies, target]
    varied = {"label_smoothing": 0.1} if op.is_loss else {"temperature": 2.0}
    for row in extreme_rows(dtype, width):
        for options in ({}, varied, {**varied, "softcap": 3.0}) if op.widens else ({},):
            yield [t.to(device) for t in (row[None], *others)], options
