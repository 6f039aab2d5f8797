"""The hybrid example: its kernels against naive ones, and its `train` on ranks that tests share."""

import itertools
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import train_hybrid
from common.job import UsageError
from tests.distributed.support import Traffic, randn
from tiny_hybrid import kernels
from tiny_hybrid.model import Config, Hybrid, document_bounds
from tiny_hybrid.parallelize import RULES

SMALL = "--dim 16 --heads 2 --experts 4 --window 20 --seq-len 61 --steps 2 --sample-tokens 2"
# Empty documents, short ones, and one of several chunks.
BOUNDS = [0, 0, 1, 4, 4, 150, 157, 157]
CU = torch.tensor(BOUNDS, dtype=torch.int32)


def start_of(position):
    return max(bound for bound in BOUNDS if bound <= position)


def leaves(*shapes):
    return [randn(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]


def assert_same_with_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    seeds = [randn(*tensor.shape, seed=9) for tensor in expected]
    gradients = [
        torch.autograd.grad(r, inputs, seeds, retain_graph=True) for r in (found, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_convolution():
    x, weight = inputs = leaves((157, 3), (3, 4))
    sums = [
        sum(x[j] * weight[:, 3 - (t - j)] for j in range(max(t - 3, start_of(t)), t + 1))
        for t in range(157)
    ]
    found = kernels.causal_conv(x, weight, CU)
    assert_same_with_gradients([found], [F.silu(torch.stack(sums))], inputs)


def test_delta_rule():
    inputs = leaves((157, 2, 3), (157, 2, 3), (157, 2, 4), (157, 2), (157, 2), (7, 2, 3, 4))
    q, k, v, g, beta, initial = inputs
    g, beta = -g.sigmoid() / 10, beta.sigmoid()
    outs, finals = [], []
    for state, (start, end) in zip(initial, itertools.pairwise(BOUNDS), strict=True):
        for t in range(start, end):
            query, key = (F.normalize(x[t], dim=-1)[..., None] for x in (q, k))
            state = state * g[t, :, None, None].exp()
            state = state + key * (beta[t, :, None] * (v[t] - (key * state).sum(1)))[:, None]
            outs.append((query * state).sum(1))
        finals.append(state)
    delta = kernels.chunk_gated_delta_rule
    found = delta(q, k, v, g, beta, initial, True, cu_seqlens=CU)
    assert_same_with_gradients(found, [torch.stack(outs), torch.stack(finals)], inputs)
    from_zeros = delta(q, k, v, g, beta, initial * 0, cu_seqlens=CU)[0]
    torch.testing.assert_close(delta(q, k, v, g, beta, cu_seqlens=CU), (from_zeros, None))


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("first_query", [0, 100])
def test_attention(window, first_query):
    q, k, v = inputs = leaves(*[(157, 2, 4)] * 3)
    outs = []
    for t in range(first_query, 157):
        seen = slice(max(start_of(t), t - window if window else 0), t + 1)
        weights = ((q[t] * k[seen]).sum(-1, keepdim=True) / 2).softmax(0)
        outs.append((weights * v[seen]).sum(0))
    cu_q = (CU - first_query).clamp(min=0)
    found = kernels.varlen_attention(q[first_query:], k, v, cu_q, CU, window)
    assert_same_with_gradients([found], [torch.stack(outs)], inputs)


def test_experts():
    x, weights, up, down = inputs = leaves((4, 5), (4, 2), (3, 12, 5), (3, 5, 6))
    ids = torch.tensor([[2, 0], [3, 0], [3, 3], [2, 3]])  # none goes to expert 1, and 3 is skipped
    expected = torch.zeros_like(x)
    for t, slot in (ids < 3).nonzero().tolist():
        gate, hidden = (up[ids[t, slot]] @ x[t]).chunk(2)
        expected[t] += weights[t, slot] * down[ids[t, slot]] @ (F.silu(gate) * hidden)
    assert_same_with_gradients(
        [kernels.routed_experts(x, ids, weights, up, down)], [expected], inputs
    )
    assert not kernels.routed_experts(x, torch.full_like(ids, 3), weights, up, down).any()


def test_routing_does_not_jump_at_a_tie():
    logits = torch.tensor([[0, 1e-9, 2, -1], [1e-9, 0, 2, -1]], dtype=torch.float64)
    ids, weights = kernels.route(logits.requires_grad_(), 2)
    assert ids.tolist() == [[2, 1], [2, 0]]
    assert (weights[:, 0] > 0.5).all() and (weights[:, 1] < 1e-8).all()
    torch.testing.assert_close(*torch.autograd.grad(weights.sum(), logits)[0])


def test_nothing_crosses_from_one_document_to_the_next():
    documents = [b"one\nline\n\n\n", b"two\n\n", b"cut o", b"ff\n\n", b"the last document"]
    rows = torch.tensor(list(b"".join(documents))).view(2, -1)
    assert document_bounds(rows).diff().tolist() == [len(document) for document in documents]
    model = Hybrid(Config(dim=16, layers=3, heads=2, experts=4, window=3)).double()
    alone = [model(torch.tensor([list(document)])) for document in documents]
    torch.testing.assert_close(model(rows), torch.cat(alone))


@pytest.fixture
def parse(tmp_path):
    """A row of this text has several documents, and the longest reach over three of four ranks."""
    text = tmp_path / "text"
    sentence = "the quick brown fox jumps over the lazy dog"
    text.write_text("\n\n".join(sentence[:length] for length in (43, 1, 9, 38, 4) * 5))
    return lambda flags: train_hybrid.parse([*f"{SMALL} {flags} --data".split(), str(text)])


@pytest.fixture
def train(parse, device):
    return lambda flags: train_hybrid.train(parse(flags), device)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(flags, marks=pytest.mark.distributed(world_size=size), id=f"{size} {flags}")
        for size, flags in [
            (4, "--cp 4"),
            (4, "--cp 2 --ep 2"),
            (4, "--cp 2"),
            (4, "--ep 2 --batch-size 3"),
            (4, "--ep 4 --seq-len 5"),  # the last rank has no token
        ]
    ],
)
def test_training_matches_one_process(train, flags, capsys):
    assert len(train(f"--check {flags}")) == 2
    assert ("check passed: over 2 steps" in capsys.readouterr().out) == (dist.get_rank() == 0)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("conv", "3, 0", "2, 0"),
        ("attention", "20, 0", "10, 0"),
        ("attention", "all, 0", "20, 0"),
        ("delta", r"last(\[.*)carry.*linear [^;]*", r"same\1whole d"),  # each rank starts afresh
        ("experts", "else size", "else 0"),
    ],
)
def test_the_check_fails_under_a_wrong_rule(train, monkeypatch, kernel, right, wrong):
    rule = RULES[kernel]
    changed = {
        "conv": lambda weight: re.sub(right, wrong, rule(weight)),
        "attention": lambda window: re.sub(right, wrong, rule(window)),
    }
    monkeypatch.setitem(RULES, kernel, changed.get(kernel) or re.sub(right, wrong, rule))
    with pytest.raises(UsageError, match="check failed at step"):
        train("--check --cp 2 --ep 2")


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize(("cp", "ep"), [(4, 1), (2, 2)])
def test_the_default_model_keeps_tokens_and_experts_split(device, cp, ep):
    options = train_hybrid.parse(f"--cp {cp} --ep {ep}".split())
    trainer, batches = train_hybrid.prepare(options, device)
    model, batch = trainer.model, batches.at(1).to(device)
    sent = {}

    def spy(name, kernel):
        def call(*args, **kwargs):
            with Traffic() as traffic:
                result = kernel(*args, **kwargs)
            sent.setdefault(name, []).append(traffic)
            return result

        return call

    for name in RULES:
        setattr(model.kernels, name, spy(name, getattr(model.kernels, name)))
    with Traffic() as everything:
        model(batch[:, :-1], batch[:, 1:])

    dims = (cp > 1) + (ep > 1)
    assert {name: [call.kinds for call in calls] for name, calls in sent.items()} == {
        "conv": [["all_to_all"] * dims],
        "delta": [["all_gather"] * dims],
        "attention": [["all_to_all"] * 2 * dims] * 2,
        "route": [[]] * 3,
        "experts": [(["all_gather"] * 3 + ["reduce_scatter"]) * (ep > 1)] * 3,
    }
    assert len(everything.kinds) == sum(len(c.kinds) for calls in sent.values() for c in calls)
    assert max(sent["conv"][0].sizes) <= 3 * 384  # three tokens
    assert max(sent["attention"][0].sizes) <= 32 * 128  # one window
    assert sent["delta"][0].sizes[0] < 2 * 4 * 32 * 64 * 2  # states, whatever the length
    assert all(size <= 256 * 128 for size in sent["experts"][0].sizes)  # tokens, and no weights
    assert len(model.blocks[0].experts.up.to_local()) == 8 // ep


@pytest.mark.distributed(world_size=4)
def test_resuming_on_another_mesh_continues_the_same_curve(train, shared_tmp_path):
    flags = "--layers 1 --batch-size 2 --lr 0.1"
    unbroken = train(f"{flags} --cp 4 --steps 3")
    resumed = train(f"{flags} --ep 2 --steps 1 --checkpoint {shared_tmp_path}")
    resumed += train(f"{flags} --cp 4 --steps 3 --checkpoint {shared_tmp_path}")
    torch.testing.assert_close(torch.tensor(resumed), torch.tensor(unbroken), rtol=1e-4, atol=0)
    assert unbroken[-1].loss < unbroken[0].loss


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cp 3", r"--cp 3 times --ep 1 must divide the number of ranks \(4\)"),
        ("--cp 4 --ep 2", "start a multiple of 8 ranks"),
        ("--ep 4 --experts 6", "--experts 6 must be a multiple of --ep 4"),
        ("--cp 2 --ep 2 --seq-len 3", "--seq-len 3 must be at least"),
        ("--cp 2 --batch-size 1", "Use --batch-size 2 or more"),
    ],
)
def test_bad_layouts_stop_every_rank(train, flags, message):
    with pytest.raises(UsageError, match=message):
        train(flags)
