"""carry on real ranks, against one process."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Shard

import dtensor_rules as dr
from tests import long_kernels as kernels
from tests.distributed.sequences import R, compare, compiled, delta_arguments, lay_out
from tests.distributed.support import assert_same, randn, spread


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
def test_autocast_spares_the_gradient_of_the_fold(mesh):
    wrapped = dr.wrap(kernels.delta, kernels.DELTA + kernels.LINEAR)
    arguments = [(t.float(), place) for t, place in delta_arguments(mesh)]
    for function in (wrapped, compiled(wrapped)):
        with torch.autocast(mesh.device_type, torch.bfloat16):
            compare(function, kernels.delta, mesh, *arguments)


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


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("linear", ["", "; linear x+h"])
def test_a_recurrence_may_draw_random_numbers(mesh, linear):
    def noisy(x, h):
        keep = torch.rand_like(x)
        outs, h = [], torch.zeros_like(x[0]) if h is None else h
        for step, gate in zip(x, keep, strict=True):
            outs.append(h := gate * h + step)
        return torch.stack(outs), h, (x * 0 + keep).detach()

    def replay(x, keep):
        return torch.stack([*itertools.accumulate(zip(x, keep, strict=True), fold, initial=0)][1:])

    def fold(h, pair):
        return pair[1] * h + pair[0]

    x = randn(40, 2, device=mesh.device_type)
    rule = "x[s c], h[c] -> [s c], last[c], [s c]; carry h along s; random" + linear
    out, _, keep = dr.wrap(noisy, rule)(spread(x, mesh, Shard(0)), None)
    assert_same(out, replay(x, keep.full_tensor()))
    assert len(keep.full_tensor().unique()) == x.numel()


def rotating(x, angle, h):
    """The state is complex, and the result real."""
    outs, h = [], 0 if h is None else h
    for step in x:
        h = torch.polar(torch.full_like(angle, 0.95), angle) * h + step
        outs.append(h.real)
    return torch.stack(outs), h


ROTATING = "x[s c], angle[c], h[c] -> [s c], last[c]; carry h along s"


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("linear", ["", "; linear x+h"])
def test_a_complex_state(mesh, linear):
    wrapped = dr.wrap(rotating, ROTATING + linear)
    wrapped.callee.forced_choices = ["s"]
    arguments = (randn(14, 2), Shard(0)), (randn(2), R)
    for function in (wrapped, wrapped, compiled(wrapped)):
        compare(function, rotating, mesh, *arguments, None)
    compare(wrapped, rotating, mesh, *arguments, (randn(2) * (1 + 2j), R))
    with pytest.raises(dr.ShardingError, match="took h as float64, and returned it as complex128"):
        wrapped(*lay_out(mesh, (*arguments, (randn(2), R)))[1])
    compare(wrapped, rotating, mesh, *arguments, None)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("linear", ["", kernels.LINEAR])
def test_an_overflow_stays_in_its_document(mesh, linear):
    """The first document reaches the second rank, where one begins that reaches the last."""
    q, k, v = (randn(32, 1, 2, seed=i) for i in range(3))
    v[1] = torch.inf
    cu = torch.tensor([0, 11, 29, 32], device=mesh.device_type)
    wholes, shards = lay_out(mesh, [*((t, Shard(0)) for t in (q, k, v)), None, cu])
    wrapped = dr.wrap(kernels.packed_delta, f"{kernels.PACKED_DELTA} per cu{linear}")
    wrapped.callee.forced_choices = ["s"]
    out, last = (t.full_tensor() for t in wrapped(*shards))
    due_out, due_last = kernels.packed_delta(*wholes)
    assert not out[1:11].isfinite().any() and not last[0].isfinite().any()
    torch.testing.assert_close((out[11:], last[1:]), (due_out[11:], due_last[1:]))
    found = torch.autograd.grad(out[11:].sum(), shards[:3])
    due = torch.autograd.grad(due_out[11:].sum(), wholes[:3])
    torch.testing.assert_close([t.full_tensor()[11:] for t in found], [t[11:] for t in due])
