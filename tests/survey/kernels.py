"""A model of 20 kernels that have no rule, as someone might inherit it. Some read raw memory."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.library import custom_op
from torch.nn import functional as F


def _numpy(function, *tensors):
    return torch.from_numpy(function(*(t.detach().contiguous().numpy() for t in tensors)))


def _differentiated(op, backward):
    """`backward` takes the gradient and the op's arguments."""

    def save(ctx, inputs, output):
        ctx.inputs = inputs

    def run(ctx, grad):
        found = backward(grad, *ctx.inputs)
        found = found if isinstance(found, tuple) else (found,)
        return *found, *[None] * (len(ctx.inputs) - len(found))

    op.register_autograd(run, setup_context=save)


@custom_op("inherited::lookup", mutates_args=())
def lookup(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids]


@custom_op("inherited::lookup_backward", mutates_args=())
def lookup_backward(grad: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    return torch.zeros_like(table).index_put_((ids,), grad, accumulate=True)


@custom_op("inherited::norm", mutates_args=())
def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@custom_op("inherited::norm_backward", mutates_args=())
def norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, weighted = x * scale, grad * weight
    inner = (weighted * unit).mean(-1, keepdim=True)
    return scale * (weighted - unit * inner), (grad * unit).reshape(-1, len(weight)).sum(0)


@custom_op("inherited::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


@custom_op("inherited::linear_backward", mutates_args=())
def linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


def _linear_gradients(grad, x, weight, bias):
    return *linear_backward(grad, x, weight), None if bias is None else grad.sum_to_size(bias.shape)


@custom_op("inherited::glu", mutates_args=())
def glu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return gate.sigmoid() * up


@custom_op("inherited::glu_backward", mutates_args=())
def glu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    opened = gate.sigmoid()
    return torch.cat([grad * up * opened * (1 - opened), grad * opened], -1)


@custom_op("inherited::running_sum", mutates_args=())
def running_sum(x: Tensor, dim: int) -> Tensor:
    return x.cumsum(dim)


@custom_op("inherited::running_sum_backward", mutates_args=())
def running_sum_backward(grad: Tensor, dim: int) -> Tensor:
    return grad.flip(dim).cumsum(dim).flip(dim)


@custom_op("inherited::center", mutates_args=())
def center(x: Tensor, over_batch: bool) -> Tensor:
    return x - x.mean(0 if over_batch else -1, keepdim=True)


@custom_op("inherited::rank_of", mutates_args=())
def rank_of(x: Tensor) -> Tensor:
    return x.flatten().argsort().argsort().view(x.shape) / x.numel()


@custom_op("inherited::count_", mutates_args=["counts"])
def count_(counts: Tensor, x: Tensor) -> None:
    counts += (x > 0).flatten(0, -2).sum(0)


_differentiated(lookup, lookup_backward)
_differentiated(norm, norm_backward)
_differentiated(linear, _linear_gradients)
_differentiated(glu, glu_backward)
_differentiated(running_sum, lambda grad, x, dim: running_sum_backward(grad, dim))
_differentiated(
    center,
    lambda grad, x, over_batch: _numpy(lambda g: g - g.mean(over_batch - 1, keepdims=True), grad),
)


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _numpy(lambda a: np.logaddexp(a, 0), x)

    @staticmethod
    def backward(ctx, grad):
        return _numpy(lambda g, a: g / (1 + np.exp(-a)), grad, *ctx.saved_tensors)


softplus = Softplus.apply


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return _numpy(np.multiply, x, weight)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return _numpy(np.multiply, grad, weight), (grad * x).sum_to_size(weight.shape)


class Shift(torch.autograd.Function):
    """Mixes each position with the one before it."""

    @staticmethod
    def forward(ctx, x):
        return x + 0.5 * F.pad(x, (0, 0, 1, 0))[:, :-1]

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.5 * F.pad(grad, (0, 0, 0, 1))[:, 1:]


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return (x @ x.mT * scale).softmax(-1) @ x

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return *torch.autograd.grad((x @ x.mT * ctx.scale).softmax(-1) @ x, x, grad), None


class ClampInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.abs() < 3)
        return x.clamp_(-3, 3)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind):
        y = x.tanh() if kind == "tanh" else x.softmax(0)
        ctx.save_for_backward(y)
        ctx.kind = kind
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y * y) if ctx.kind == "tanh" else y * (grad - (grad * y).sum(0)), None


class Loss(torch.autograd.Function):
    """It leaves out the target -100, which no argument says."""

    @staticmethod
    def forward(ctx, logits, targets):
        ctx.save_for_backward(logits, targets)
        return F.cross_entropy(logits, targets)

    @staticmethod
    def backward(ctx, grad):
        logits, targets = ctx.saved_tensors
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            return *torch.autograd.grad(F.cross_entropy(logits, targets), logits, grad), None


class Model(nn.Module):
    def __init__(self, width=12, classes=10):
        super().__init__()
        self.table = nn.Parameter(torch.randn(classes, width))
        self.gain, self.spread = (nn.Parameter(torch.rand(width) + 0.5) for _ in range(2))
        self.up = nn.Linear(width, 2 * width)
        self.head = nn.Linear(width, classes, bias=False)
        self.register_buffer("counts", torch.zeros(width, dtype=torch.int64))

    def forward(self, ids, targets):
        x = norm(lookup(self.table, ids), self.gain, 1e-5)
        x = x + Attend.apply(Shift.apply(x), 0.1)
        x = glu(linear(x, self.up.weight, self.up.bias))
        x = center(running_sum(x, 1), False) + 0.1 * rank_of(x.detach())
        count_(self.counts, x.detach())
        x = ClampInPlace.apply(Scale.apply(softplus(center(x, True)), self.spread))
        logits = linear(Activate.apply(x, "tanh").sum(1), self.head.weight, None)
        return Loss.apply(logits, targets[:, 0])


def batch(rows=4, length=6, classes=10):
    source = torch.Generator().manual_seed(1)
    return tuple(torch.randint(classes, (rows, length), generator=source) for _ in range(2))
