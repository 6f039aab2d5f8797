"""What a function may not use behind its rule's back: trainable tensors and random numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.support import (
    FORMS,
    Kernel,
    assert_same,
    in_form,
    randn,
    spread,
)

pytestmark = pytest.mark.distributed(world_size=2)
R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.mark.parametrize("form", [*FORMS, "fake"])
@pytest.mark.parametrize("before", ["no_grad", "frozen"])
def test_a_captured_parameter_is_refused_whenever_it_needs_a_gradient(mesh, before, form):
    layer = torch.nn.Linear(3, 3, device=mesh.device_type, dtype=torch.float64)
    fake = torch.empty_like if form == "fake" else None
    project = in_form(dr.wrap(lambda x: layer(x), "x[m _] -> [m _]", fake=fake), form)
    x = spread(randn(8, 3), mesh, S0)
    layer.requires_grad_(before != "frozen")
    # Otherwise torch 2.11 goes on using the graph of a frozen parameter, with or without a rule.
    guarding = torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False)
    with guarding, torch.set_grad_enabled(before != "no_grad"):
        project(x)
    layer.requires_grad_(True)
    for given in (x, x.detach().requires_grad_()):
        with pytest.raises(dr.ShardingError, match="needs a gradient and is not an argument"):
            project(given)


@pytest.mark.parametrize("form", [*FORMS, "fake"])
def test_a_draw_without_random_is_refused_whenever_it_happens(mesh, form):
    drop = torch.nn.Dropout().eval()
    fake = torch.empty_like if form == "fake" else None
    wrapped = in_form(dr.wrap(lambda x: drop(x * 2), "x[m] -> [m]", fake=fake), form)
    x = randn(8)
    for _ in range(3):
        assert_same(wrapped(spread(x, mesh, S0)), x * 2)
    drop.train()
    with pytest.raises(dr.ShardingError, match=r"drew random numbers.*; random"):
        wrapped(spread(x, mesh, S0))


def test_a_parameter_that_only_a_reentrant_checkpoint_uses_is_refused(mesh):
    weight = randn(3, 3, device=mesh.device_type).requires_grad_()
    x = spread(randn(8, 3), mesh, S0, grad=True)
    for use in (lambda: weight, lambda: weight.t(), lambda: torch.cat([weight])):
        wrapped = dr.wrap(
            lambda x, use=use: checkpoint(lambda x: x @ use(), x, use_reentrant=True),
            "x[m _] -> [m _]",
        )
        for _ in range(2):
            with pytest.raises(dr.ShardingError, match=r"shape \(3, 3\) that needs a gradient"):
                wrapped(x).sum().backward()


def test_a_function_may_read_arguments_constants_and_leaves_of_its_own(mesh):
    gain = randn(3, device=mesh.device_type).requires_grad_()

    class Early(torch.autograd.Function):
        """Computes its gradient in forward, as chunked losses do."""

        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                out = leaf[:, :3].sin() * gain.detach()
            ctx.save_for_backward(*torch.autograd.grad(out, leaf, torch.ones_like(out)))
            return out.detach().type_as(gain) + 0 * leaf + torch.zeros_like(gain)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def kernel(x, w):
        return checkpoint(lambda x, w: Early.apply(x @ w.t()), x * 2, w, use_reentrant=True)

    wholes = randn(8, 3).requires_grad_(), randn(3, 3).requires_grad_()
    shards = spread(wholes[0], mesh, S0, grad=True), spread(wholes[1], mesh, R, grad=True)
    dr.wrap(kernel, "x[m _], w[_ _] -> [m _]")(*shards).sum().backward()
    gain = gain.cpu()
    kernel(*wholes).sum().backward()
    assert_same([t.grad for t in shards], [t.grad for t in wholes])


@pytest.mark.parametrize("form", ["eager", "checkpointed", "fake"])
def test_a_function_may_differentiate_a_detached_argument(mesh, form):
    def forces(x, w):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x @ w).sin().sum(), x, create_graph=True)[0]

    fake = (lambda x, w: x * 1) if form == "fake" else None
    step = dr.wrap(forces, "x[m _], w[_ _] -> [m _]", fake=fake)
    if form == "checkpointed":
        step = functools.partial(checkpoint, step, use_reentrant=False)
    x, w = randn(8, 3), randn(3, 2).requires_grad_()
    dw = spread(w, mesh, R, grad=True)
    found = (in_form(step, "fullgraph") if fake else step)(spread(x, mesh, S0), dw)
    for out in (found, expected := forces(x, w)):
        out.square().sum().backward()
    assert_same([found, dw.grad], [expected, w.grad])


def test_a_parameter_is_captured_even_if_its_memory_is_an_argument(mesh):
    weight = torch.nn.Parameter(randn(3, device=mesh.device_type))
    wrapped = dr.wrap(lambda x, w: x * weight, "x[m _], w[_] -> [m _]")
    with pytest.raises(dr.ShardingError, match="needs a gradient and is not an argument"):
        wrapped(spread(randn(8, 3), mesh, S0), DTensor.from_local(weight, mesh, [R]))
    weight = weight.detach().requires_grad_()
    wrapped = dr.wrap(lambda x, w: x * weight, "x[m _], w[_] -> [m _]; plain w")
    with pytest.raises(dr.ShardingError, match="needs a gradient and is not an argument"):
        wrapped(spread(randn(8, 3), mesh, S0), weight)


def add_noise(x, generator):
    return x + torch.rand(x.shape, generator=generator, device=x.device)


def test_a_draw_from_an_argument_is_refused_whenever_it_happens(mesh):
    wrapped = dr.wrap(lambda x, g, p: add_noise(x, g) if p else x * 1, "x[m] -> [m]")
    x, generator = spread(randn(8), mesh, S0), torch.Generator(mesh.device_type)
    for _ in range(4):
        assert_same(wrapped(x, generator, 0.0), randn(8))
    with pytest.raises(dr.ShardingError, match=r"drew random numbers.*; random"):
        wrapped(x, generator, 0.5)


@pytest.mark.parametrize("clause", ["", "; random"])
@pytest.mark.parametrize("form", [*FORMS, "fake"])
def test_a_draw_from_a_captured_generator_is_refused(mesh, form, clause):
    kept = torch.Generator(mesh.device_type)
    fake = torch.empty_like if form == "fake" else None
    wrapped = dr.wrap(lambda x: add_noise(x, kept), "x[m] -> [m]" + clause, fake=fake)
    with pytest.raises(dr.ShardingError, match=r"drew random numbers.*; random"):
        in_form(wrapped, form)(spread(randn(8), mesh, S0))


def test_a_generator_that_the_function_makes_gives_fixed_numbers(mesh):
    def kernel(x):
        return x + add_noise(x[0] * 0, torch.Generator(x.device).manual_seed(3))

    x = randn(8, 3, device=mesh.device_type)
    wrapped = dr.wrap(kernel, "x[m _] -> [m _]")
    for _ in range(3):
        assert_same(wrapped(spread(x, mesh, S0)), kernel(x))


def test_an_untagged_op_that_draws_is_refused(mesh):
    op = Kernel("drop(Tensor x, float p) -> Tensor", lambda x, p: F.dropout(x * 1, p)).op
    dr.register(op, "x[m] -> [m]")
    x = spread(randn(8), mesh, S0)
    assert_same(op(x, 0.0), randn(8))
    with pytest.raises(dr.ShardingError, match="drew random numbers"):
        op(x, 0.5)
