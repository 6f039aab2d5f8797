"""What the tests of halo, carry, bounds and index share."""

import contextlib

import torch
from torch.distributed.tensor import Replicate, Shard

from tests.distributed.support import (
    assert_same,
    collectives,
    randn,
    spread,
)

R = Replicate()


def lay_out(mesh, arguments, grad=True):
    """A tuple is a tensor and its placements. Anything else is passed as it is."""
    wholes, shards = [], []
    for argument in arguments:
        if isinstance(argument, tuple):
            whole, *placements = argument
            needs = grad and whole.is_floating_point()
            wholes.append(whole.to(mesh.device_type, copy=True).requires_grad_(needs))
            shards.append(spread(whole, mesh, *placements, grad=needs))
        else:
            wholes.append(argument)
            shards.append(argument)
    return wholes, shards


def compare(sharded, kernel, mesh, *arguments, forward=None, backward=None, **tolerances):
    """Values and gradients. `forward` and `backward` are the collectives that must run."""
    wholes, shards = lay_out(mesh, arguments)
    with contextlib.nullcontext() if forward is None else collectives(*forward):
        found = sharded(*shards)
    expected = kernel(*wholes)
    assert isinstance(found, tuple) == isinstance(expected, tuple)
    assert_same(found, expected, gather=False, **tolerances)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    ends = [(a, b, randn(*b.shape, seed=5).to(b)) for a, b in pairs if b is not None]
    seeds = [
        spread(seed, mesh, *(R if p.is_partial() else p for p in a.placements))
        for a, _, seed in ends
    ]
    leaves = [i for i, t in enumerate(wholes) if getattr(t, "requires_grad", False)]
    with contextlib.nullcontext() if backward is None else collectives(*backward):
        gradients = torch.autograd.grad([a for a, *_ in ends], [shards[i] for i in leaves], seeds)
    due = torch.autograd.grad(
        [e[1] for e in ends], [wholes[i] for i in leaves], [e[2] for e in ends]
    )
    assert_same(gradients, due, gather=False, **tolerances)
    return found


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(lambda *args: function(*args), backend=backend, fullgraph=True, **options)


def conv_arguments(length, *placements):
    return (randn(2, 3, length), *placements), (randn(3, 4), *[R] * len(placements))


def delta_arguments(mesh, length=29, state=True, heads=1):
    """One head and one row, so that nothing but the sequence can be split."""
    tensors = [randn(1, length, heads, size, seed=i) for i, size in enumerate((2, 2, 3))]
    given = (randn(1, heads, 2, 3), *[R] * mesh.ndim) if state else None
    return [*((t, *[Shard(1)] * mesh.ndim) for t in tensors), given]
