import inspect

import pytest
import torch
from torch.distributed.tensor import Replicate

import dtensor_rules as dr
from tests.distributed.support import Kernel, assert_same, collectives, randn, spread


@pytest.fixture(params=["op", "wrap"])
def check(request):
    """Compares a call with one process, and returns its result and what the kernel was given.

    A tensor is given as a tuple of itself and its placements. Wrapped, gradients are compared too.
    """

    def run(schema, function, rule, mesh, *arguments, moves=(), collective=None):
        kernel = Kernel(schema, function)
        wrapped = request.param == "wrap"
        if wrapped:
            names = [argument.name for argument in kernel.op._schema.arguments]
            op = dr.wrap(with_parameters(kernel.run, names), rule, collective=collective)
        else:
            dr.register(op := kernel.op, rule, collective=collective)
        wholes, shards = [], []
        for argument in arguments:
            if isinstance(argument, tuple):
                whole, *placements = argument
                grad = wrapped and whole.is_floating_point()
                wholes.append(whole.to(mesh.device_type, copy=True).requires_grad_(grad))
                shards.append(spread(whole, mesh, *placements, grad=grad))
            else:
                wholes.append(argument)
                shards.append(argument)
        with collectives(*moves):
            result = op(*shards)
        expected = function(*wholes)
        gather = mesh.ndim == 1
        assert_same(result, expected, gather)
        if expected.requires_grad:
            seed = randn(*expected.shape, device=mesh.device_type)
            leaves = [i for i, t in enumerate(wholes) if getattr(t, "requires_grad", False)]
            dseed = spread(seed, mesh, *[Replicate()] * mesh.ndim)
            found = torch.autograd.grad(result, [shards[i] for i in leaves], dseed)
            assert_same(
                found, torch.autograd.grad(expected, [wholes[i] for i in leaves], seed), gather
            )
        return result, kernel.calls[-1] if kernel.calls else None

    return run


def with_parameters(function, names):
    def named(*args):
        return function(*args)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return named
