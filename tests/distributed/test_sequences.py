"""halo, carry, bounds and index on real ranks, against one process."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests import long_kernels as kernels
from tests.distributed.support import (
    Kernel,
    Traffic,
    assert_same,
    collectives,
    give_autograd,
    randn,
    spread,
    strided,
)

R = Replicate()
SEGMENTS = [[0, 13], [0, 0, 4, 4, 5, 13, 13], [0, 1, 12, 13], [0, 8, 12, 13]]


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


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("length", [16, 13, 7, 5])
def test_a_halo_is_all_that_is_sent(mesh, length):
    """With 7 positions a halo comes from two ranks, and with 5 the last rank has none."""
    conv = dr.wrap(kernels.conv, kernels.CONV)
    conv.callee.forced_choices = ["s"]  # for so few positions, the channels are as cheap
    arguments = conv_arguments(length, Shard(2))
    for _ in range(2):
        with dr.strict():
            found = compare(
                conv,
                kernels.conv,
                mesh,
                *arguments,
                forward=["all_to_all"],
                backward=["all_to_all"],
            )
        assert found.placements == (Shard(2),)
    shards = lay_out(mesh, arguments)[1]
    with Traffic() as traffic:
        conv(*shards)
    busiest = torch.tensor(traffic.bytes, device=mesh.device_type)
    dist.all_reduce(busiest, dist.ReduceOp.MAX)
    assert busiest == dr.explain(conv, shards).bytes == 2 * 3 * 3 * 8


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
def test_two_halos_bring_their_corners_and_widths_count_in_steps(make_mesh):
    mesh = make_mesh((2, 2))

    def conv(x, w):
        return F.conv2d(x, w, stride=(2, 1), padding=(2, 1)).tanh()

    wrapped = dr.wrap(conv, "x[_ _ (h 2) w], _1[_ _ _ _] -> [_ _ h w]; halo h(1, 1); halo w(1, 1)")
    for height in (16, 15):
        x, w = (randn(1, 2, height, 9), Shard(2), Shard(3)), (randn(3, 2, 5, 3), R, R)
        sent = ["all_to_all"] * 2
        compare(wrapped, conv, mesh, x, w, forward=sent, backward=sent)


@pytest.mark.distributed(world_size=4)
def test_a_replica_holds_its_halo_and_integers_travel_too(mesh):
    def masked(x, mask, ids, start=0, length=0):
        assert length == x.shape[0]
        same = (ids == F.pad(ids, (1, 0))[:-1]) & mask
        return x + F.pad(x, (1, 0))[:-1] * same * (start + torch.arange(length, device=x.device))

    rule = "x[s], mask[s], ids[s] -> [s]; halo s(1, 0); start += offset(s); length = size(s)"
    ids = torch.arange(22, dtype=torch.int16) // 3
    arguments = (randn(22), Shard(0)), (randn(22, seed=1) > -1, R), (ids, Shard(0)), 2, 22
    compare(dr.wrap(masked, rule), masked, mesh, *arguments, forward=["all_to_all"] * 2)


@pytest.mark.distributed(world_size=4)
def test_a_kernel_with_a_halo_may_write_its_result(mesh):
    def into(x, w, out):
        out.copy_(kernels.conv(x, w))

    rule = "x[b c s], w[c _], out[b c s] ->; halo s(3, 0)"
    op = Kernel("f(Tensor x, Tensor w, Tensor(a!) out) -> ()", into).op
    dr.register(op, rule)
    wholes, shards = lay_out(mesh, conv_arguments(30, Shard(2)), grad=False)
    for function in (op, dr.wrap(into, rule, mutates="out"), dr.wrap(into, rule)):
        out = torch.zeros_like(shards[0])
        function(*shards, out)
        assert_same(out, kernels.conv(*wholes))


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


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("bounds", SEGMENTS)
def test_packed_convolution_and_attention(mesh, bounds):
    cu = torch.tensor(bounds, dtype=torch.int32)
    conv = dr.wrap(kernels.packed_conv, f"{kernels.PACKED_CONV}; whole b, c")
    compare(
        conv, kernels.packed_conv, mesh, *conv_arguments(13, Shard(2)), cu, forward=["all_to_all"]
    )
    q, k, v = ((randn(13, 1, 2, seed=i), Shard(0)) for i in range(3))
    for window, width in ((1 << 30, "all"), (2, "2")):
        attention = dr.wrap(kernels.attention, kernels.ATTENTION.replace("all", width))
        sent = ["all_to_all"] * 2
        arguments = q, k, v, cu, cu, window
        compare(attention, kernels.attention, mesh, *arguments, forward=sent, backward=sent)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("given", [True, False])
def test_any_recurrence_runs_in_turn(mesh, given):
    scan = dr.wrap(kernels.scan, kernels.SCAN)
    arguments = (randn(1, 30, 2), Shard(1)), (randn(3, 3), R), (randn(1, 3), R) if given else None
    for _ in range(2):
        with dr.strict():
            sent = ["all_to_all"] * 3 + ["all_reduce"]
            out, last = compare(scan, kernels.scan, mesh, *arguments, forward=sent)
        assert (out.placements, last.placements) == ((Shard(1),), (R,))


@pytest.mark.distributed(world_size=4)
def test_several_states_and_one_that_broadcasts(mesh):
    def lstm(x, h, c):
        outputs = []
        for step in x.unbind(1):
            c = c * (step + h).sigmoid() + step.tanh()
            outputs.append(h := c.tanh())
        return torch.stack(outputs, 1), h, c

    rule = "x[b s _], h[b _], c[b _] -> [b s _], last[b _], last[b _]; carry h, c along s; whole b"
    arguments = (randn(2, 30, 3), Shard(1)), (randn(2, 3), R), (randn(1, 3), R)
    with dr.strict():
        compare(dr.wrap(lstm, rule), lstm, mesh, *arguments)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("given", [True, False])
def test_a_linear_recurrence_takes_one_collective_and_little_more_work(mesh, given):
    columns = []

    def delta(q, k, v, state):
        assert v.is_contiguous() and v.shape[1] <= 8
        columns.append(v.shape[-1])
        return kernels.delta(q, k, v, state)

    wrapped = dr.wrap(delta, kernels.DELTA + kernels.LINEAR)
    arguments = delta_arguments(mesh, state=given)
    with dr.strict():
        _, last = compare(
            wrapped,
            kernels.delta,
            mesh,
            *arguments,
            forward=["all_gather"],
            backward=["reduce_scatter"],
        )
    assert columns == ([3 + 2] if given else [3, 2]) and last.placements == (R,)
    assert dr.explain(wrapped, lay_out(mesh, arguments)[1]).bytes == 3 * 2 * (3 + 2) * 8


@pytest.mark.distributed(world_size=4)
def test_linear_forms_with_merged_heads_and_with_no_columns(mesh):
    def merged(q, k, v, state):
        out, state = kernels.delta(q, k, v.unflatten(-1, (2, -1)), state.movedim(1, 3))
        return out.flatten(2), state.movedim(3, 1)

    def gated(x, gate, h):
        outputs = []
        for step, keep in zip(x.unbind(1), gate.sigmoid().unbind(1), strict=True):
            outputs.append(h := keep * h + step)
        return torch.stack(outputs, 1), h

    rule = "q[b s h _], k[b s h _], v[b s (h d)], state[b d h _] -> [b s (h d)], last[b d h _]"
    q, k = ((randn(2, 90, 2, 2, seed=i), Shard(1)) for i in range(2))
    arguments = q, k, (randn(2, 90, 6), Shard(1)), (randn(2, 3, 2, 2), R)
    wrapped = dr.wrap(merged, f"{rule}; carry state along s; linear v+state")
    compare(wrapped, merged, mesh, *arguments, forward=["all_gather"])
    rule = "x[b s c], gate[b s c], h[b c] -> [b s c], last[b c]; carry h along s; linear x+h"
    arguments = (
        (randn(2, 50, 3), Shard(1)),
        (randn(2, 50, 3, seed=1) + 3, Shard(1)),
        (randn(2, 3), R),
    )
    compare(dr.wrap(gated, rule), gated, mesh, *arguments, forward=["all_gather"])


@pytest.mark.distributed(world_size=4)
def test_a_linear_carry_folds_in_float32(mesh):
    def delta(q, k, v, state):
        out, state = kernels.delta(q.float(), k.float(), v.float(), state)
        return out.to(v.dtype), state

    *arguments, (state, _) = delta_arguments(mesh, 64)
    arguments = [*((t.bfloat16(), place) for t, place in arguments), (state.float(), R)]
    wholes, shards = lay_out(mesh, arguments, grad=False)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        out, last = dr.wrap(delta, kernels.DELTA + kernels.LINEAR)(*shards)
    exact = kernels.delta(*(t.double() for t in wholes))
    assert (out.dtype, last.dtype) == (torch.bfloat16, torch.float32)
    assert (out.full_tensor() - exact[0]).norm() < 2 * (delta(*wholes)[0] - exact[0]).norm()
    assert_same(last, exact[1].float())


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("linear", ["", kernels.LINEAR])
def test_a_state_that_is_returned_on_request(mesh, linear):
    def terse(q, k, v, state=None, final=False):
        out, state = kernels.delta(q, k, v, state)
        return (out, state) if final else out

    rule = f"{kernels.DELTA} last if final"
    q, k, v, _ = delta_arguments(mesh)
    for kernel, tail in ((kernels.delta_on_request, ""), (terse, " else nothing")):
        wrapped = dr.wrap(kernel, rule + tail + linear)
        for function in (wrapped, compiled(wrapped)):
            compare(function, kernel, mesh, q, k, v)
        compare(wrapped, kernel, mesh, q, k, v, None, True)
        compare(wrapped, kernel, mesh, *((t, R) for t, _ in (q, k, v)), forward=[])
    with pytest.raises(dr.ShardingError, match="last if flag"):
        dr.wrap(kernels.delta_on_request, kernels.DELTA + linear)(*lay_out(mesh, (q, k, v))[1])


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("linear", ["", kernels.LINEAR])
@pytest.mark.parametrize("per", ["", " per cu"])
def test_packed_recurrences(mesh, per, linear):
    wrapped = dr.wrap(kernels.packed_delta, kernels.PACKED_DELTA + per + linear)
    wrapped.callee.forced_choices = ["s"]
    q, k, v = ((randn(13, 1, size, seed=i), Shard(0)) for i, size in enumerate((2, 2, 3)))
    sizes = set()
    for bounds in SEGMENTS:
        for state in ((randn(len(bounds) - 1, 1, 2, 3), R), None):
            arguments = q, k, v, state, torch.tensor(bounds)
            with dr.strict():
                compare(wrapped, kernels.packed_delta, mesh, *arguments)
        with Traffic() as traffic:
            wrapped(*lay_out(mesh, arguments)[1])
        sizes.add(traffic.bytes)
    assert (len(sizes) == 1) == bool(per)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("other", ["size", "-1"])
@pytest.mark.parametrize("count", [8, 7, 3])
def test_experts(mesh, count, other):
    wrapped = dr.wrap(kernels.experts, kernels.EXPERTS.replace("else size", f"else {other}"))
    x, gate, w = (randn(9, 4), R), (randn(9, 2), R), (randn(count, 4, 5), Shard(0))
    spread_out = torch.arange(18).view(9, 2) * 5 % (count + 2) - 1  # -1 and `count` name nobody
    for ids in (spread_out, torch.zeros(9, 2, dtype=torch.int32)):
        found = compare(
            wrapped, kernels.experts, mesh, x, (ids, R), gate, w, forward=[] if count > 3 else None
        )
        assert found.placements == (Partial(),) or count == 3


@pytest.mark.distributed(world_size=2)
def test_what_a_kernel_gets_for_bounds_and_indices(mesh):
    seen = []

    def note(x, cu, ids):
        seen.append((cu.tolist(), ids.tolist(), cu.dtype))
        return x * 2

    rule = "x[s] -> [s]; cu = bounds(s); ids = index(s) else size; plain cu, ids"
    cu, ids = torch.tensor([0, 2, 6, 7], dtype=torch.int32), torch.tensor([0, 3, 4, 6, 7, 9, -1])
    dr.wrap(note, rule)(spread(randn(7), mesh, Shard(0)), cu, ids)
    due = [([0, 2, 4, 4], [0, 3, 4, 4, 4, 9, -1]), ([0, 0, 2, 3], [3, 3, 0, 2, 3, 9, -1])]
    assert seen == [(*due[dist.get_rank()], torch.int32)]
    assert cu.tolist() == [0, 2, 6, 7]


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


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_shard_knows_its_place_and_reaches_its_neighbours(make_mesh, shape):
    mesh = make_mesh(shape)

    def kernel(x):
        shifted = [F.pad(x, (0, 0, 2 * by, -2 * by)) for by in (1, -3, 0, 4)]
        return sum(shifted).sin() + x.view(4, 2, 4).transpose(0, 2).reshape(8, 4)

    def split(shard, x):
        assert (shard.index("s"), shard.count("s")) == (dist.get_rank(), 4)
        assert (shard.index("..."), shard.count("...")) == (0, 1)
        groups = shard.group("s"), shard.group("...")
        assert [(group.rank(), group.size()) for group in groups] == [(dist.get_rank(), 4), (0, 1)]
        shifted = [shard.shift(x, "s", by) for by in (1, -3, 0, 4)]
        return sum(shifted).sin() + shard.all_to_all(x.T, "s").T

    wrapped = dr.wrap(kernel, "x[s _] -> [s _]; collective s", collective=split)
    for function in (wrapped, compiled(wrapped)):
        compare(function, kernel, mesh, (randn(8, 4), *[Shard(0)] * mesh.ndim))


@pytest.mark.distributed(world_size=2)
def test_all_to_all_of_unequal_blocks(mesh):
    def split(shard, x):
        with pytest.raises(dr.ShardingError, match="send all the rows"):
            shard.all_to_all(x, "s", [1, 1], [1, 1])
        lengths = [[1, 2], [2, 1]][shard.index("s")]
        return shard.all_to_all(x, "s", lengths, lengths)

    def kernel(x):
        return x[[0, 3, 4, 1, 2, 5]]

    wrapped = dr.wrap(kernel, "x[s] -> [s]; collective s", collective=split)
    compare(wrapped, kernel, mesh, (randn(6), Shard(0)), forward=["all_to_all"])
