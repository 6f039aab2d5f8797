"""Runs a fused op on DTensors beside its reference, and records what ranks send."""

import torch
from torch.distributed.tensor import Replicate, Shard

from tests.distributed.support import Traffic, assert_same, spread
from tests.op_comparison import as_list, differentiate, is_floating, upstream, upstreams
from tests.op_table import BY_NAME, Sample

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)


def sent(traffic):
    return list(zip(traffic.kinds, traffic.sizes, strict=True))


def spread_like(result):
    """The upstream gradient, placed as the result is."""
    placements = [R if p.is_partial() else p for p in result.placements]
    return spread(upstream(result), result.device_mesh, *placements)


def distribute(mesh, tensors, placements):
    """A placement of None leaves the tensor plain."""
    return [
        t.to(mesh.device_type) if p is None else spread(t, mesh, *p, grad=is_floating(t))
        for t, p in zip(tensors, placements, strict=True)
    ]


def run(name, mesh, tensors, placements, function=None, **kwargs):
    """Checks the op against its reference. Gives its results, and what each pass sent."""
    op = BY_NAME[name]
    if isinstance(tensors, Sample):
        tensors = tensors.tensors(torch.float64)
    args = distribute(mesh, tensors, placements)
    trained = [i for i, arg in enumerate(args) if arg.requires_grad]
    with Traffic() as forward:
        results = as_list((function or op.function)(*args, **kwargs))
    given = upstreams(results, spread_like)
    with Traffic() as backward:
        grads = torch.autograd.grad(results, [args[i] for i in trained], given)
    expected = differentiate(op.reference, tensors, kwargs, upstream)
    floating = [i for i, tensor in enumerate(tensors) if is_floating(tensor)]
    gradients = dict(zip(floating, expected[len(results) :], strict=True))
    due = [*expected[: len(results)], *(gradients[i] for i in trained)]
    assert_same([*results, *grads], due, gather=False, equal_nan=True)
    return results, sent(forward), sent(backward)
