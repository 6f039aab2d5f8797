"""The losses and log-probs over split tokens and a split vocabulary."""

import math

import pytest
import torch
from torch.distributed.tensor import Partial

from dtensor_rules import ops
from tests.distributed.fused import S0, S1, S2, R, distribute, run, spread_like
from tests.distributed.support import assert_same, in_form, spread
from tests.op_comparison import differentiate, upstream
from tests.op_table import (
    BY_NAME,
    LOG_PROB_OPTIONS,
    LOSS_OPTIONS,
    MORE_LOSS_OPTIONS,
    Sample,
    Target,
)

pytestmark = pytest.mark.distributed(world_size=4)
LOSSES = pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
LOG_PROBS = pytest.mark.parametrize("name", ["token_log_probs", "linear_token_log_probs"])


@pytest.fixture
def grid(make_mesh):
    return make_mesh((2, 2))


def loss_case(name, tokens, classes):
    """A sample of 6 x 2 tokens and 11 classes, and the placements that split them so."""
    rows = [S0 if split else R for split in tokens]
    if not name.startswith("linear"):
        logits = [S2 if split else row for row, split in zip(rows, classes, strict=True)]
        return Sample((6, 2, 11), Target((6, 2), 11)), [logits, rows]
    weight = [S0 if split else R for split in classes]
    return Sample((6, 2, 5), (11, 5), Target((6, 2), 11)), [rows, weight, rows]


@LOSSES
@pytest.mark.parametrize("options", LOSS_OPTIONS, ids=str)
def test_losses_send_statistics(name, options, mesh, grid):
    mean = [("all_reduce", 2)] * (options["reduction"] == "mean")
    for where, tokens, classes, forward in [
        (mesh, [False], [True], [("all_gather", 5 * 12)]),
        (grid, [True, False], [False, False], mean),
        (grid, [True, False], [False, True], [("all_gather", 5 * 6), *mean]),
    ]:
        assert run(name, where, *loss_case(name, tokens, classes), **options)[1:] == (forward, [])


@LOG_PROBS
@pytest.mark.parametrize("options", LOG_PROB_OPTIONS[1:3], ids=str)
def test_log_probs_send_statistics(name, options, mesh, grid):
    for where, tokens, classes, forward in [
        (mesh, [False], [True], [("all_gather", 7 * 12)]),
        (grid, [True, False], [False, False], []),
        (grid, [True, False], [False, True], [("all_gather", 7 * 6)]),
    ]:
        results, *traffic = run(name, where, *loss_case(name, tokens, classes), **options)
        assert traffic == [forward, []]
        assert {r.placements for r in results} == {tuple(S0 if split else R for split in tokens)}


@pytest.mark.parametrize(
    ("name", "options", "statistics"),
    [
        ("linear_token_log_probs", {"temperature": 0.7}, 7),
        ("linear_cross_entropy", {"reduction": "none", "z_loss": 0.125}, 5),
        ("linear_cross_entropy", {"reduction": "sum", "softcap": 2.5}, 5),
    ],
)
def test_a_bias_that_masks_a_whole_shard(name, options, statistics, grid):
    sample, placements = loss_case(name, [True, False], [False, True])
    tensors = Sample(*sample.shapes[:2], Target((6, 2), 5), (11,)).tensors(torch.float64)
    tensors[3][5:] = -math.inf
    for bias in ([R, S0], [R, R], None):
        results, forward, _ = run(name, grid, tensors, [*placements, bias], **options)
        assert forward == [("all_gather", statistics * 6)]
        assert all(result.to_local().isfinite().all() for result in results)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_token_log_probs"])
def test_a_bias_in_any_placement(name, grid):
    op = BY_NAME[name]
    tensors = Sample(*op.typical.shapes, (7,)).tensors(torch.float64)
    options = MORE_LOSS_OPTIONS[2] if op.is_loss else {}
    expected = differentiate(op.reference, tensors, options, upstream)
    for rows, weight, bias in [
        ([S0, R], [R, R], [R, R]),
        ([S0, R], [R, R], [S0, Partial()]),
        ([R, R], [S0, S0], [R, S0]),
        ([S1, R], [R, S0], None),
    ]:
        args = distribute(grid, tensors, [rows, weight, rows, bias])
        *found, by_bias = differentiate(op.function, args, options, spread_like)
        assert_same(found, expected[:-1])
        torch.testing.assert_close(
            by_bias.full_tensor() if bias else by_bias, expected[-1], check_device=False
        )


@pytest.mark.parametrize("name", ["cross_entropy", "token_log_probs", "linear_token_log_probs"])
def test_fewer_classes_than_ranks(name, mesh):
    if name.startswith("linear"):
        run(name, mesh, Sample((6, 5), (3, 5), Target((6,), 3)), [[R], [S0], [R]])
    else:
        run(name, mesh, Sample((6, 3), Target((6,), 3)), [[S1], [R]])


@pytest.mark.parametrize(
    ("reduction", "tokens", "classes", "again"),
    [
        ("mean", False, False, False),
        ("sum", True, False, False),
        ("mean", True, False, True),
        ("sum", False, True, True),
    ],
)
def test_logits_are_recomputed_only_around_a_collective(reduction, tokens, classes, again, mesh):
    sample, placements = loss_case("linear_cross_entropy", [tokens], [classes])
    loss = ops.linear_cross_entropy(
        *distribute(mesh, sample.tensors(), placements), reduction=reduction
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert ("aten::mm" in {event.name for event in profile.events()}) == again


@pytest.mark.parametrize(("reduction", "tokens"), [("mean", False), ("sum", True)])
def test_early_gradients_take_a_partial_upstream(reduction, tokens, mesh):
    sample, placements = loss_case("linear_cross_entropy", [tokens], [False])
    tensors, options = sample.tensors(torch.float64), {"reduction": reduction}
    found = differentiate(
        ops.linear_cross_entropy,
        distribute(mesh, tensors, placements),
        options,
        lambda loss: spread(upstream(loss), mesh, Partial()),
    )
    reference = BY_NAME["linear_cross_entropy"].reference
    assert_same(found, differentiate(reference, tensors, options, upstream))


@LOSSES
def test_ranks_whose_tokens_are_all_ignored(name, grid):
    sample, placements = loss_case(name, [True, False], [False, True])
    tensors = sample.tensors(torch.float64)
    for ignored in (3, 6):
        tensors[-1][:ignored] = -100
        run(name, grid, tensors, placements, label_smoothing=0.1)


@LOSSES
def test_a_plain_target(name, grid):
    sample, placements = loss_case(name, [True, False], [False, True])
    run(name, grid, sample, [*placements[:-1], None])


@pytest.fixture
def on_cpu(mesh):
    if mesh.device_type != "cpu":
        pytest.skip("on CUDA it is a device assertion")


@LOSSES
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("reduction", "target", "form"),
    [
        ("mean", [S0, R], "eager"),
        ("sum", None, "eager"),
        ("none", [R, R], "eager"),
        ("sum", [R, R], "fullgraph"),
    ],
)
def test_a_target_out_of_range_raises_on_every_rank(name, reduction, target, form, grid):
    sample, placements = loss_case(name, [True, False], [False, True])
    tensors, placements[-1] = sample.tensors(), target
    tensors[-1][5, 0] = 11
    loss = in_form(BY_NAME[name].function, form)
    with pytest.raises(IndexError, match=f"::{name}: .* out of range for 11 classes"):
        loss(*distribute(grid, tensors, placements), reduction=reduction)
    run(name, grid, sample, placements, reduction=reduction)


@LOSSES
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("reduction", "tokens", "plain", "form"),
    [
        ("mean", True, True, "eager"),
        ("sum", False, False, "eager"),
        ("none", False, True, "eager"),
        ("mean", True, True, "fullgraph"),
    ],
)
def test_a_target_that_differs_is_refused_on_every_rank(name, reduction, tokens, plain, form, grid):
    sample, placements = loss_case(name, [tokens, False], [not tokens, True])
    placements[-1] = None if plain else placements[-1]
    loss = in_form(BY_NAME[name].function, form)
    # The next class, which the same rank holds, one of another rank, none, and one out of range.
    for other in (1, 10, -100, 11):
        tensors = sample.tensors()
        tensors[-1][5, 1] = other if torch.distributed.get_rank() == 3 else 0
        with pytest.raises(RuntimeError, match=f"::{name}: target differs among the ranks"):
            loss(*distribute(grid, tensors, placements), reduction=reduction)
    run(name, grid, sample, placements, reduction=reduction)


@LOG_PROBS
@pytest.mark.usefixtures("on_cpu")
def test_log_probs_refuse_a_bad_target_on_every_rank(name, grid):
    function = BY_NAME[name].function
    sample, placements = loss_case(name, [True, False], [False, True])
    tensors, placements[-1] = sample.tensors(), None
    tensors[-1][5, 0] = 11
    with pytest.raises(IndexError, match=f"::{name}: .* out of range for 11 classes"):
        function(*distribute(grid, tensors, placements))
    sample, placements = loss_case(name, [False, False], [True, True])
    tensors[-1][5, 0] = torch.distributed.get_rank() // 3
    with pytest.raises(RuntimeError, match=f"::{name}: target differs among the ranks"):
        function(*distribute(grid, tensors, [*placements[:-1], None]))
    with pytest.raises(ValueError, match=f"::{name}: temperature is 0"):
        function(*distribute(grid, sample.tensors(), placements), temperature=0)
    run(name, grid, sample, placements)


def test_the_weight_stays_though_it_is_the_smaller_operand(mesh):
    sample = Sample((64, 4), (8, 4), Target((64,), 8))
    _, forward, _ = run("linear_cross_entropy", mesh, sample, [[S0], [S0], [R]])
    assert forward == [("all_gather", 16 * 4), ("all_gather", 5 * 64)]
