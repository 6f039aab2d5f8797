"""The fused ops on DTensors: values and gradients against one process, and what ranks send."""

import math

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

import dtensor_rules as dr
from dtensor_rules import ops
from tests.distributed.fused import S0, S1, S2, R, distribute, run, spread_like
from tests.distributed.support import assert_same, in_form, spread, strided
from tests.op_comparison import (
    as_list,
    assert_matches_float64,
    differentiate,
    is_floating,
    upstream,
)
from tests.op_table import BY_NAME, OPS, Sample, Target, extreme_calls

pytestmark = pytest.mark.distributed(world_size=4)


@pytest.fixture
def grid(make_mesh):
    return make_mesh((2, 2))


def test_every_op_has_a_rule():
    names = torch._C._dispatch_get_all_op_names()
    assert {name for name in names if name.startswith("dtensor_rules::")} <= set(dr.rules())


@pytest.mark.parametrize("op", OPS, ids=str)
def test_any_placement(op, grid):
    generator = torch.Generator().manual_seed(0)
    tensors = op.typical.tensors(torch.float64)

    def draw(tensor):
        options = [R, *map(Shard, range(tensor.dim())), *([Partial()] * is_floating(tensor))]
        return [options[i] for i in torch.randint(len(options), (2,), generator=generator)]

    for options in op.options if op.widens else [{}] * 4:
        placements = [draw(t) for t in tensors]
        (expected, *_), *_ = run(op.name, grid, tensors, placements, **options)
        with torch.inference_mode():
            args = [spread(t, grid, *p) for t, p in zip(tensors, placements, strict=True)]
            found = as_list(op.function(*args, **options))[0]
        assert found.placements == expected.placements
        torch.testing.assert_close(found.to_local(), expected.to_local())


def test_elementwise_ops_send_nothing(mesh, grid):
    pair = Sample((7, 10), (7, 10))
    for name in ("add", "swiglu"):
        assert run(name, mesh, pair, [[S1], [S1]])[1:] == ([], [])
        assert run(name, grid, pair, [[S0, S1], [S0, S1]])[1:] == ([], [])
    (total,), *traffic = run("add", mesh, pair, [[Partial()], [Partial()]])
    assert (total.placements, traffic) == ((Partial(),), [[], []])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_sends_statistics(name, mesh, grid):
    x = Sample((6, 11, 4))
    assert run(name, mesh, x, [[S1]])[1:] == ([], [])
    gather, reduce = "all_gather", "all_reduce"
    (out,), *traffic = run(name, mesh, x, [[S1]], dim=1)
    assert (out.placements, traffic) == ((S1,), [[(gather, 2 * 24)], [(reduce, 24)]])
    assert run(name, grid, x, [[S0, S2]])[1:] == ([(gather, 2 * 33)], [(reduce, 33)])
    assert run(name, grid, x, [[S1, S1]], dim=-2)[1:] == (
        [(gather, 2 * 24), (gather, 2 * 2 * 24)],
        [(reduce, 24), (reduce, 24)],
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy", "token_log_probs"])
def test_a_shard_of_minus_infinity(name, mesh):
    logits, target = Sample((6, 8), Target((6,), 4)).tensors(torch.float64)
    logits[0, 4:] = logits[1] = logits[2, :6] = -math.inf
    logits[4, 7], logits[5, 3] = math.nan, math.inf
    if name == "cross_entropy":
        run(name, mesh, [logits, target], [[S1], [R]], reduction="none")
    elif name == "token_log_probs":
        (_, entropy, _), *_ = run(name, mesh, [logits, target], [[S1], [R]])
        assert entropy.to_local()[[0, 2]].isfinite().all()
    else:
        run(name, mesh, [logits], [[S1]])


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])
def test_norm_sends_statistics(name, mesh, grid):
    rows = 1 if name == "rms_norm" else 2
    sample = Sample(*[(2, 7, 10)] * rows, (10,))
    assert run(name, mesh, sample, [*[[S1]] * rows, [R]])[1:] == ([], [])
    for weight in (S0, R):
        results, *traffic = run(name, mesh, sample, [*[[S2]] * rows, [weight]])
        assert all(result.placements == (S2,) for result in results)
        assert traffic == [[("all_reduce", 14)], [("all_reduce", 2 * 14)]]
    traffic = run(name, grid, sample, [*[[S0, S2]] * rows, [R, S0]], eps=0.5)[1:]
    assert traffic == ([("all_reduce", 7)], [("all_reduce", 2 * 7)])


def test_packed_halves_send_nothing_when_strided(mesh, grid):
    x = Sample((5, 16))
    (out,), *traffic = run("swiglu_packed", mesh, x, [[strided(1, 2)]])
    assert (out.placements, traffic) == ((S1,), [[], []])
    assert run("swiglu_packed", grid, x, [[S0, strided(1, 2)]])[1:] == ([], [])
    assert run("swiglu_packed", mesh, x, [[S1]])[1] != []


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_sends_nothing(interleaved, mesh, grid):
    sample = Sample((4, 7, 10, 6), (10, 3), (10, 3))
    for where, placements in [*((mesh, [p]) for p in (S0, S1, S2)), (grid, [S2, S1])]:
        (out,), *traffic = run(
            "rope", where, sample, [placements, None, None], interleaved=interleaved
        )
        assert (list(out.placements), traffic) == (placements, [[], []])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("positions", [4, 5])
def test_rope_trains_full_tables(positions, interleaved, grid):
    tensors = Sample((2, positions, 8), (positions, 8), (positions, 8)).tensors(torch.float64)
    options = {"interleaved": interleaved}
    expected = differentiate(BY_NAME["rope"].reference, tensors, options, upstream)
    for placements in ([S0, S1], [S1, S1], [S1, S2], [S2, S0]):
        args = distribute(grid, tensors, [placements, [R, R], [R, S0]])
        assert_same(differentiate(ops.rope, args, options, spread_like), expected)


def test_rope_of_a_part_of_each_head(grid):
    tensors, options = (
        Sample((3, 10, 8), (10, 2), (10, 2)).tensors(torch.float64),
        {"rotary_dim": 4},
    )
    (out,), *traffic = run("rope", grid, tensors, [[S0, S1], None, None], **options)
    assert (out.placements, traffic) == ((S0, S1), [[], []])
    run("rope", grid, tensors, [[S2, Partial()], [R, S0], [R, R]], **options)
    args = distribute(grid, tensors, [[S0, S1], [R, R], [R, S0]])
    found = differentiate(in_form(ops.rope, "fullgraph"), args, options, spread_like)
    assert_same(found, differentiate(BY_NAME["rope"].reference, tensors, options, upstream))


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])
def test_a_plain_norm_weight(name, grid):
    rows = 1 if name == "rms_norm" else 2
    sample = Sample(*[(2, 7, 10)] * rows, (10,))
    assert run(name, grid, sample, [*[[S0, S1]] * rows, None])[1:] == ([], [])
    traffic = run(name, grid, sample, [*[[S0, S2]] * rows, None])[1:]
    assert traffic == ([("all_reduce", 7)], [("all_reduce", 2 * 7)])


def test_the_norm_module_takes_a_dtensor(mesh, device):
    norm, x = dr.nn.RMSNorm(10, device=device), torch.randn(7, 10, device=device)
    torch.nn.init.normal_(norm.weight)
    for placement in (R, S0, S1):
        assert_same(norm(spread(x, mesh, placement)), torch.rms_norm(x, [10], norm.weight, 1e-6))


def test_shapes_that_fit_on_some_ranks_only_are_refused_on_all(mesh):
    gate, up = distribute(mesh, Sample((7, 3), (1, 3)).tensors(), [[S0], [R]])
    with pytest.raises(RuntimeError, match=r"up has shape \[1, 3\] but gate has shape \[7, 3\]"):
        ops.swiglu(gate, up)


@pytest.mark.parametrize(
    "name",
    ["softmax", "log_softmax", "rms_norm", "add_rms_norm", *(op.name for op in OPS if op.widens)],
)
def test_split_rows_round_as_whole_ones_do(name, grid):
    def on_shards(function, tensors, kwargs, _grad):
        placements = [[R, Shard(t.dim() - 1) if is_floating(t) else R] for t in tensors]
        if op.multiplies:
            placements[:2] = [R, R], [R, S0]
        found = differentiate(function, distribute(grid, tensors, placements), kwargs, spread_like)
        return [t.full_tensor() for t in found]

    op = BY_NAME[name]
    # The terms of a Partial gradient are rounded before they are summed.
    for dtype in (torch.float32,) if op.multiplies else (torch.bfloat16, torch.float32):
        assert_matches_float64(op, op.typical.tensors(dtype, grid.device_type), {}, run=on_shards)
        for tensors, options in extreme_calls(op, dtype, grid.device_type):
            assert_matches_float64(op, tensors, options, run=on_shards)


def every_op(x, weight, projection, table, target):
    normed, total = ops.add_rms_norm(ops.rms_norm(x, weight), x, weight)
    mixed = ops.log_softmax(ops.add(ops.swiglu(normed, total), ops.softmax(x)))
    hidden = ops.swiglu_packed(ops.rope(mixed, table, table))
    loss = ops.linear_cross_entropy(hidden, projection, target, label_smoothing=0.1)
    scored = ops.token_log_probs(mixed, target, temperature=0.5)
    projected = ops.linear_token_log_probs(hidden, projection, target, bias=projection[:, 0])
    by_token = scored.entropy * projected.log_probs + projected.logsumexp
    return loss + ops.cross_entropy(mixed, target, z_loss=0.5) + by_token


def test_compiled(grid):
    tensors = Sample((6, 4, 12), (12,), (14, 6), (4, 6), Target((6, 4), 12)).tensors(torch.float64)
    placements = [[S0, S2], [R, S0], [R, S0], [R, R], [S0, R]]
    compiled = torch.compile(every_op, backend="aot_eager", fullgraph=True)
    found = differentiate(compiled, distribute(grid, tensors, placements), {}, spread_like)
    assert_same(found, differentiate(every_op, tensors, {}, upstream))


def test_one_compiled_graph_serves_any_number_of_tokens(mesh):
    def loss(x, target):
        return ops.cross_entropy(ops.log_softmax(ops.rms_norm(x, None)), target)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for stance, tokens in (("default", 5), ("fail_on_recompile", 9)):
        tensors = Sample((tokens, 11), Target((tokens,), 11)).tensors(torch.float64)
        x, target = distribute(mesh, tensors, [[S1], None])
        for tensor in (x, target):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.compiler.set_stance(stance):
            found = compiled(x, target)
        found = [found, *torch.autograd.grad(found, x, spread_like(found))]
        assert_same(found, differentiate(loss, tensors, {}, upstream))
