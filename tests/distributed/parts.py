"""What the tests of `local` share: cutting tensors into parts, and comparing with one process."""

import contextlib

import torch
import torch.distributed as dist

from tests.distributed.support import collectives, randn


def part(whole, dim, lengths, mesh, mesh_dim=0):
    """This rank's part, as a tensor of its own."""
    own = whole.detach().split(list(lengths), dim)[mesh.get_local_rank(mesh_dim)]
    return own.to(mesh.device_type, copy=True)


def summed(tensor, mesh, mesh_dims=(0,)):
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    for mesh_dim in mesh_dims:
        if total.numel():
            dist.all_reduce(total, group=mesh.get_group(mesh_dim))
    return total


def compare(sharded, kernel, mesh, lengths, arguments, dims, forward=None, backward=None):
    """On a mesh of one dim, with sum_gradients=[]. A tuple is a tensor and the dim that is split.

    `dims` has that dim for each result, or None. `forward` and `backward` are the collectives.
    """

    def cut(tensor, dim):
        if dim is None:
            return tensor.detach().to(mesh.device_type, copy=True)
        block = tensor.shape[dim] // sum(lengths)
        return part(tensor, dim, [length * block for length in lengths], mesh)

    def counted(kinds):
        return contextlib.nullcontext() if kinds is None else collectives(*kinds)

    wholes, parts, leaves = [], [], []
    for argument in arguments:
        value, dim = argument if isinstance(argument, tuple) else (argument, None)
        if torch.is_tensor(value):
            needs = value.is_floating_point()
            wholes.append(cut(value, None).requires_grad_(needs))
            parts.append(cut(value, dim).requires_grad_(needs))
            leaves += [(wholes[-1], parts[-1], dim)] * needs
        else:
            wholes.append(value)
            parts.append(value)
    with counted(forward):
        found = sharded(*parts)
    expected = kernel(*wholes)
    results = [it if isinstance(it, tuple) else (it,) for it in (found, expected)]
    ends = [row for row in zip(*results, dims, strict=True) if row[1] is not None]
    for own, whole, dim in ends:
        assert type(own) is torch.Tensor
        torch.testing.assert_close(own, cut(whole, dim))
    seeds = [randn(*whole.shape, seed=5).to(whole) for _, whole, _ in ends]
    with counted(backward):
        gradients = torch.autograd.grad(
            [own for own, *_ in ends],
            [own for _, own, _ in leaves],
            [cut(seed, dim) for seed, (*_, dim) in zip(seeds, ends, strict=True)],
        )
    due = torch.autograd.grad([whole for _, whole, _ in ends], [it[0] for it in leaves], seeds)
    for gradient, whole, (*_, dim) in zip(gradients, due, leaves, strict=True):
        torch.testing.assert_close(summed(gradient, mesh, [0] * (dim is None)), cut(whole, dim))
    return found
