"""Small ops for the tests of verify and infer."""

import torch
import torch.nn.functional as F

from tests.distributed.support import Kernel, randn

__all__ = ["randn"]


def op(schema, function, backward=None, **options):
    """`backward(grad, *inputs)` gives the gradients, as a formula that autograd runs."""
    kernel = Kernel(schema, function, **options)
    if backward is not None:

        def save(ctx, inputs, output):
            ctx.inputs = inputs

        torch.library.register_autograd(
            kernel.op,
            lambda ctx, grad: backward(grad, *ctx.inputs),
            setup_context=save,
            lib=kernel.library,
        )
    return kernel.op


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def _quantize(x):
    blocks = x.unflatten(-1, (-1, 4))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (blocks / scale).round().to(torch.int8).flatten(-2), scale.squeeze(-1)


def _attend(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    return (q @ k.mT).softmax(-1) @ v


def _attend_first_keys(q, k, v):
    """Like a raw kernel, it takes the group size for granted."""
    heads = torch.arange(q.shape[1]) // 4
    return (q @ k[:, heads].mT).softmax(-1) @ v[:, heads]


def _add_positions(x, start):
    return x + torch.arange(start, start + x.shape[1]).unsqueeze(-1).sin()


def _lookup(table, ids, start):
    local = ids - start
    inside = (local >= 0) & (local < len(table))
    return table[local.clamp(0, len(table) - 1)] * inside.unsqueeze(-1)


def _observe(x, amax):
    amax.copy_(torch.maximum(amax, x.abs().amax()))
    return x * 2


linear = op("linear(Tensor x, Tensor w, Tensor? bias) -> Tensor", F.linear)
mean = op("mean(Tensor x) -> Tensor", lambda x: x.mean(0))
loss = op(
    "loss(Tensor logits, Tensor target, int ignore_index=-100) -> Tensor",
    lambda x, target, ignore_index=-100: F.cross_entropy(x, target, ignore_index=ignore_index),
)
packed = op("packed(Tensor x) -> Tensor", lambda x: F.glu(x, -1), fake=False)
group_norm = op("group_norm(Tensor x, int groups) -> Tensor", F.group_norm)
quantize = op("quantize(Tensor x) -> (Tensor, Tensor)", _quantize)
attend = op("attend(Tensor q, Tensor k, Tensor v) -> Tensor", _attend)
attend_raw = op("attend_raw(Tensor q, Tensor k, Tensor v) -> Tensor", _attend_first_keys)
scale = op("scale(Tensor x, Tensor w) -> Tensor", torch.mul)
positions = op("positions(Tensor x, int start) -> Tensor", _add_positions)
lookup = op("lookup(Tensor table, Tensor ids, int start) -> Tensor", _lookup)
observe = op("observe(Tensor x, Tensor(a!) amax) -> Tensor", _observe)
observe_secretly = op("observe_secretly(Tensor x, Tensor amax) -> Tensor", _observe)
count = op("count(Tensor x) -> (Tensor, int)", lambda x: (x * 2, int((x > 0).sum())), fake=False)
softmax = op("softmax(Tensor x, int dim) -> Tensor", torch.softmax)
