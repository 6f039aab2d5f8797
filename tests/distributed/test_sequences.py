"""halo, carry, bounds and index together with the rest: meshes, compiling, ops and checks."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from dtensor_rules.testing import assert_matches_one_process
from tests import long_kernels as kernels
from tests.distributed.sequences import (
    R,
    compare,
    compiled,
    conv_arguments,
    delta_arguments,
    lay_out,
)
from tests.distributed.support import Kernel, assert_same, give_autograd, randn, strided


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("length", [24, 13, 6])
def test_one_factor_on_two_mesh_dims(make_mesh, length):
    mesh = make_mesh((2, 2))

    def smooth(x):
        return F.avg_pool1d(F.pad(x, (3, 2)), 6, 1).sin()

    wrapped = dr.wrap(smooth, "x[_ _ s] -> [_ _ s]; halo s(3, 2)")
    orders = [(Shard(2), Shard(2))] + [(strided(2, 2), Shard(2))] * (length % 4 == 0)
    for order in orders:
        compare(wrapped, smooth, mesh, (randn(2, 3, length), *order))
    for rule in (kernels.DELTA, kernels.DELTA + kernels.LINEAR):
        for state in (True, False):
            with dr.strict():
                arguments = delta_arguments(mesh, length + 40, state)
                compare(dr.wrap(kernels.delta, rule), kernels.delta, mesh, *arguments)


@pytest.mark.distributed(world_size=4)
def test_second_derivatives(mesh):
    cases = [
        (kernels.conv, kernels.CONV, conv_arguments(30, Shard(2))),
        (lambda *a: kernels.delta(*a)[0], kernels.DELTA, delta_arguments(mesh)),
        (lambda *a: kernels.delta(*a)[0], kernels.DELTA + kernels.LINEAR, delta_arguments(mesh)),
    ]
    for kernel, rule, arguments in cases:
        wrapped = dr.wrap(kernels.conv if kernel is kernels.conv else kernels.delta, rule)
        found = []
        for function, inputs in zip((kernel, wrapped), lay_out(mesh, arguments), strict=True):
            out = function(*inputs)
            out = out[0] if isinstance(out, tuple) else out
            (first,) = torch.autograd.grad(out.square().sum(), inputs[0], create_graph=True)
            found.append(torch.autograd.grad(first.square().sum(), inputs))
        assert_same(found[1], found[0])


@pytest.mark.distributed(world_size=2)
def test_bad_calls_name_their_cure(mesh):
    x, w = lay_out(mesh, conv_arguments(30, Shard(2)))[1]
    conv = dr.wrap(kernels.packed_conv, kernels.PACKED_CONV)
    with pytest.raises(dr.ShardingError, match=r"packed_conv: cu is a list.*Pass a tensor"):
        conv(x, w, [0, 30])
    with pytest.raises(dr.ShardingError, match="cu holds floats"):
        conv(x, w, torch.tensor([0.0, 30]))
    lookup = dr.wrap(lambda x, ids: x, "x[_ _ s] -> [_ _ s]; ids = index(s) else -1; plain ids")
    with pytest.raises(dr.ShardingError, match="ids cannot hold -1"):
        lookup(x, torch.zeros(2, dtype=torch.uint8))

    def overwrite(q, k, v, state):
        return kernels.delta(q, k, v, state)[0], state.mul_(2)

    shards = lay_out(mesh, delta_arguments(mesh), grad=False)[1]
    with pytest.raises(dr.ShardingError, match="wrote to state"):
        dr.wrap(overwrite, kernels.DELTA + kernels.LINEAR)(*shards)


@pytest.mark.distributed(world_size=4)
def test_beside_tensor_parallelism(make_mesh):
    mesh = make_mesh((2, 2))
    x, w = (randn(1, 4, 31), Shard(2), Shard(1)), (randn(4, 4), R, Shard(0))
    compare(dr.wrap(kernels.conv, kernels.CONV), kernels.conv, mesh, x, w, forward=["all_to_all"])
    q, k, v = ((t, Shard(1), Shard(2)) for t, *_ in delta_arguments(mesh, heads=3)[:3])
    delta = dr.wrap(kernels.delta, kernels.DELTA + kernels.LINEAR)
    compare(delta, kernels.delta, mesh, q, k, v, None, forward=["all_gather"])
    q, k, v, state = delta_arguments(mesh)
    by_columns = (q[0], Shard(1), R), (k[0], Shard(1), R), (v[0], Shard(1), Shard(3)), state
    compare(delta, kernels.delta, mesh, *by_columns, forward=["all_gather"])


def traceable_cases(mesh):
    cu = torch.tensor([0, 0, 5, 27, 29], device=mesh.device_type)
    heads = [(randn(29, 1, 2, seed=i), Shard(0)) for i in range(3)]
    routes = (torch.arange(18).view(9, 2) % 3, R), (randn(9, 2), R), (randn(8, 4, 5), Shard(0))
    return {
        "conv": (kernels.conv, kernels.CONV, conv_arguments(29, Shard(2))),
        "attention": (kernels.attention, kernels.ATTENTION, (*heads, cu, cu)),
        "in turn": (kernels.delta, kernels.DELTA, delta_arguments(mesh, 11, False)),
        "at once": (kernels.delta, kernels.DELTA + kernels.LINEAR, delta_arguments(mesh, 11)),
        "twice": (kernels.delta, kernels.DELTA + kernels.LINEAR, delta_arguments(mesh, 11, False)),
        "experts": (kernels.experts, kernels.EXPERTS, ((randn(9, 4), R), *routes)),
    }


CASES = ["conv", "attention", "in turn", "at once", "twice", "experts"]


@pytest.mark.distributed(world_size=3, timeout=300)
@pytest.mark.parametrize("case", CASES)
def test_compiled_and_checkpointed(mesh, case):
    kernel, rule, arguments = traceable_cases(mesh)[case]
    wrapped, opaque = dr.wrap(kernel, rule), dr.wrap(kernel, rule, fake=kernel)
    checkpointed = functools.partial(checkpoint, wrapped, use_reentrant=False)
    for function in (checkpointed, compiled(wrapped), compiled(opaque), compiled(checkpointed)):
        compare(function, kernel, mesh, *arguments)


@pytest.mark.distributed(world_size=3, timeout=600)
def test_inductor_keeps_the_collectives_that_a_rank_gets_nothing_from(mesh):
    """Two layers are equal but for their inputs, and the last states go unused."""

    def running(x, h):
        total = x.cumsum(-1) + h[..., None]
        return total.tanh(), total[..., -1]

    def model(conv, scan, x, w, h):
        for _ in range(2):
            x = scan(conv(x, w), h)[0]
        return x

    conv = dr.wrap(kernels.conv, kernels.CONV)
    scan = dr.wrap(running, "x[b c s], h[b c] -> [b c s], last[b c]; carry h along s")
    sharded = compiled(functools.partial(model, conv, scan), "inductor")
    arguments = *conv_arguments(29, Shard(2)), (randn(2, 3), R)
    compare(sharded, functools.partial(model, kernels.conv, running), mesh, *arguments)


@pytest.mark.distributed(world_size=3, timeout=300)
def test_dynamic_lengths(mesh):
    def running(x, h):
        total = x.cumsum(-1) + h[..., None]
        return total, total[..., -1]

    conv = dr.wrap(kernels.conv, kernels.CONV)
    rule = "x[b c s], h[b c] -> [b c s], last[b c]; carry h along s; linear x+h"
    scan = dr.wrap(running, rule)
    sharded = compiled(lambda x, w, h: scan(conv(x, w), h), dynamic=True)
    for length in (30, 44, 7):
        arguments = *conv_arguments(length, Shard(2)), (randn(2, 3), R)
        compare(sharded, lambda x, w, h: running(kernels.conv(x, w), h), mesh, *arguments)


@pytest.mark.distributed(world_size=3, timeout=300)
@pytest.mark.parametrize("as_function", [False, True])
def test_registered_ops_need_no_backward_rule(mesh, as_function):
    schemas = {
        "conv": "f(Tensor x, Tensor w) -> Tensor",
        "in turn": "f(Tensor q, Tensor k, Tensor v, Tensor? state=None) -> (Tensor, Tensor)",
        "at once": "f(Tensor q, Tensor k, Tensor v, Tensor? state=None) -> (Tensor, Tensor)",
        "experts": "f(Tensor x, Tensor ids, Tensor gate, Tensor w) -> Tensor",
    }
    for case, schema in schemas.items():
        kernel, rule, arguments = traceable_cases(mesh)[case]
        op = give_autograd(Kernel(schema, kernel))
        dr.register(op, (lambda rule=rule: rule) if as_function else rule)
        for function in [op, op] + [compiled(op)] * (not as_function):
            compare(function, kernel, mesh, *arguments)
            wholes, shards = lay_out(mesh, arguments, grad=False)
            assert_same(function(*shards), kernel(*wholes))


@pytest.mark.distributed(world_size=2)
def test_checks_on_real_ranks_find_a_narrow_halo(mesh, monkeypatch):
    op = give_autograd(Kernel("f(Tensor x, Tensor w) -> Tensor", kernels.conv))
    wholes, shards = lay_out(mesh, conv_arguments(30, Shard(2)))
    dr.register(op, kernels.CONV)
    assert_matches_one_process(op, wholes, mesh=mesh)
    delta = dr.wrap(kernels.delta_on_request, f"{kernels.DELTA} last if final{kernels.LINEAR}")
    assert_matches_one_process(delta, lay_out(mesh, delta_arguments(mesh, state=False))[0])
    monkeypatch.setenv("DTENSOR_RULES_CHECK", "1")
    compare(delta, kernels.delta_on_request, mesh, *delta_arguments(mesh, state=False))
    compare(op, kernels.conv, mesh, *conv_arguments(31, Shard(2)))
    dr.register(op, kernels.CONV.replace("3", "2"))
    with pytest.raises(dr.RuleViolation, match="result 0 is wrong"):
        op(*shards)


@pytest.mark.distributed(world_size=3)
def test_ranks_outside_the_mesh(mesh):
    inner = DeviceMesh(mesh.device_type, [0, 1])
    delta = dr.wrap(kernels.delta_on_request, f"{kernels.DELTA} last if final")
    q, k, v = (distribute_tensor(randn(1, 30, 1, 2), inner, [Shard(1)]) for _ in range(3))
    out, last = delta(q, k, v)
    assert (out.shape, out.placements, last) == (v.shape, (Shard(1),), None)
    x = distribute_tensor(randn(2, 3, 30), inner, [Shard(2)])
    smooth = dr.wrap(lambda x: F.avg_pool1d(x, 3, 1, 1), "x[_ _ s] -> [_ _ s]; halo s(1, 1)")
    assert smooth(x).shape == x.shape


@pytest.mark.distributed(world_size=3)
def test_no_value_is_read_on_the_host(mesh):
    for kernel, rule, arguments in traceable_cases(mesh).values():
        shards = lay_out(mesh, arguments)[1]
        on_meta = [t.detach().to("meta") if torch.is_tensor(t) else t for t in shards]
        found, expected = dr.wrap(kernel, rule)(*on_meta), dr.wrap(kernel, rule)(*shards)
        for a, b in zip(*map(tree_leaves, (found, expected)), strict=True):
            assert a.is_meta and (a.shape, a.placements) == (b.shape, b.placements)
