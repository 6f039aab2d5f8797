"""A plain tensor beside DTensors, in a registered op."""

import copy
import itertools

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import dtensor_rules as dr
from tests.distributed.support import FORMS, collectives, in_form, randn, spread

pytestmark = pytest.mark.distributed(world_size=2)
_names = itertools.count()


def make_ops():
    name = f"plain_{next(_names)}"

    @torch.library.custom_op(f"{name}::scale", mutates_args=())
    def scale(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x * w

    @torch.library.custom_op(f"{name}::backward", mutates_args=())
    def backward(
        grad: torch.Tensor, x: torch.Tensor, w: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return grad * w, (grad * x).sum_to_size(w.shape)

    scale.register_fake(lambda x, w: x * w)
    backward.register_fake(lambda grad, x, w: (grad * w, w.new_empty(w.shape)))
    scale.register_autograd(
        lambda ctx, grad: backward(grad, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    dr.register(scale, lambda w: "x[m n], w[n] -> [m n]; plain w" if w.ndim else "x[m n] -> [m n]")
    dr.register(
        backward,
        lambda w: (
            "grad[m n], x[m n], w[n] -> [m n], sum[n]; plain w"
            if w.ndim
            else "grad[m n], x[m n] -> [m n], sum[]"
        ),
    )
    return scale, backward


@pytest.mark.parametrize("form", FORMS[::2])
@pytest.mark.parametrize("shape", [(4,), ()], ids=str)
def test_its_gradient_is_plain_and_summed(mesh, device, form, shape):
    scale, _ = make_ops()

    def loss(op, x, w):
        y = op(op(x, w), w.sin()).square().sum()
        return (y.full_tensor() if op is scale else y) + w.exp().sum()

    x, w = randn(5, 4, device=device), randn(*shape, device=device).requires_grad_()
    (expected,) = torch.autograd.grad(loss(torch.mul, x, w), w)
    for placement in (Shard(0), Shard(1), Replicate()):
        w.grad, run = None, in_form(loss, form)
        for _ in range(2):
            run(scale, spread(x, mesh, placement), w).backward()
        assert type(w.grad) is torch.Tensor
        torch.testing.assert_close(w.grad, 2 * expected)


def test_inside_an_autograd_function(mesh, device):
    scale, backward = make_ops()

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return scale(x, w)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    x, w = randn(5, 4, device=device), torch.nn.Parameter(randn(4, device=device))
    optimizer, before = torch.optim.SGD([w], lr=1), copy.deepcopy(w)
    for _ in range(2):
        y = Scale.apply(spread(x, mesh, Shard(0)), w)
        with collectives("all_reduce"):
            y.backward(spread(x, mesh, Shard(0)))
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(w, before - 2 * x.square().sum(0))


def test_the_refusal_names_each_cure_and_what_it_assumes(mesh, device):
    head = dr.wrap(torch.matmul, "_0[t _], _1[_ v] -> [t v]")
    with pytest.raises(dr.ShardingError, match=r"from_local\(_0.*plain _0.*same values"):
        head(randn(3, 4, device=device), spread(randn(4, 6), mesh, Shard(1)))
