"""verify and infer on kernels that need a halo, a carry, bounds or indices."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from tests import long_kernels as kernels
from tests.distributed.support import Kernel, give_autograd, randn

CU = torch.tensor([0, 3, 4, 10, 14])
CONV = randn(2, 3, 14), randn(3, 4)
HEADS = [randn(14, 2, 3, seed=i) for i in range(3)]
DELTA = randn(2, 10, 3, 4), randn(2, 10, 3, 4, seed=1), randn(2, 10, 3, 5), randn(2, 3, 4, 5)
PACKED = *HEADS[:2], randn(14, 2, 5), randn(4, 2, 3, 5), CU
ROUTES = randn(7, 4), torch.arange(14).view(7, 2) % 3, randn(7, 2), randn(6, 4, 5)


def ring(x):
    return x + x.roll(1, -1) * x.roll(2, -1)


def squashed(q, k, v, state):
    outs = []
    for step in zip(q.split(1, 1), k.split(1, 1), v.split(1, 1), strict=True):
        out, state = kernels.delta(*step, state.tanh())
        outs.append(out)
    return torch.cat(outs, 1), state


def wrapping_experts(x, ids, gate, w):
    table = torch.cat([w, torch.zeros_like(w[:1]), w[:1]])
    return torch.einsum("ti,tk,tkio->to", x, gate, table[ids])


def grouped(x, w, offs):
    groups = (torch.arange(len(x))[:, None] >= offs).sum(1)
    return torch.einsum("ti,tio->to", x, w[groups])


def no_empty_segments(x, w, cu):
    assert cu.diff().all()
    return kernels.packed_conv(x, w, cu)


def from_one(x, h=None):
    out = x.cumsum(0) + (1 if h is None else h)
    return out, out[-1]


def one_state(x, h, cu):
    outs = []
    for position, step in enumerate(x):
        outs.append(h := (0 if position and position in cu else 0.5) * h + step)
    return torch.stack(outs), h


@pytest.mark.parametrize(
    ("kernel", "rule", "sample"),
    [
        (kernels.packed_conv, kernels.PACKED_CONV, (*CONV, CU)),
        (kernels.attention, kernels.ATTENTION, (*HEADS, CU, CU)),
        (kernels.scan, kernels.SCAN, (randn(2, 10, 2), randn(3, 3), None)),
        (kernels.delta_on_request, f"{kernels.DELTA} last if final{kernels.LINEAR}", DELTA[:3]),
        (kernels.packed_delta, f"{kernels.PACKED_DELTA} per cu{kernels.LINEAR}", PACKED),
        (kernels.experts, kernels.EXPERTS, ROUTES),
    ],
)
def test_right_rules_pass(kernel, rule, sample):
    coverage = dr.verify(kernel, sample, rule=rule, gradients=True)
    split = {trial.choices for trial in coverage.trials}
    assert {("s",), ("s", "s")} <= split or ("e",) in split
    assert coverage.gradients
    assert ("empty, short and long segments" in coverage.samples) == ("bounds" in rule)


def edit(rule, old, new):
    assert old in rule
    return rule.replace(old, new)


@pytest.mark.parametrize(
    ("kernel", "rule", "sample", "cure"),
    [
        (
            kernels.conv,
            edit(kernels.CONV, "(3, 0)", "(2, 0)"),
            CONV,
            r"too narrow.*`halo s\(3, 0\)`",
        ),
        (
            kernels.conv,
            edit(kernels.CONV, "(3, 0)", "(0, 3)"),
            CONV,
            r"wrong side.*`halo s\(3, 0\)`",
        ),
        (kernels.conv, "x[b c s], w[c _] -> [b c s]", CONV, r"add `halo s\(3, 0\)`"),
        (ring, "x[... s] -> [... s]; halo s(2, 0)", CONV[:1], "wraps around.*`whole s`"),
        (kernels.packed_conv, kernels.CONV, (*CONV, CU), r"global.*add `cu = bounds\(s\)`"),
        # The sample's segments are too short to show it.
        (
            kernels.packed_conv,
            edit(kernels.PACKED_CONV, "(3, 0)", "(1, 0)"),
            (*CONV, torch.arange(0, 15, 2)),
            r"(?s)`halo s\(3, 0\)`.*one segment across all ranks",
        ),
        (no_empty_segments, kernels.PACKED_CONV, (*CONV, CU), "segments that are empty"),
        (
            kernels.attention,
            edit(kernels.ATTENTION, "all", "4"),
            (*HEADS, CU, CU),
            r"`halo s\(all, 0\) of k, v`",
        ),
        (
            kernels.attention,
            edit(kernels.ATTENTION, "s of k", "s"),
            (*HEADS, CU, CU),
            r"\A(?!(?s:.*)in cu_q go)(?s:.*)`cu_k = bounds\(s of k\)`",
        ),
        (
            grouped,
            "x[(s 2) _] -> [(s 2) _]; offs = bounds(s)",
            (randn(14, 3), randn(4, 3, 5), CU[1:]),
            "steps of s, which has 7, but offs reaches 14",
        ),
        (
            from_one,
            "x[s c], h[c] -> [s c], last[c]; carry h along s; linear x+h",
            (randn(14, 2), randn(2)),
            "h=None gives other results than zeros",
        ),
        (squashed, kernels.DELTA + kernels.LINEAR, DELTA, r"not linear in v\+state.*in turn"),
        (
            kernels.scan,
            "x[b s c], w[_ _], h[b _] -> [b s c], same[b _]",
            (randn(2, 10, 1), randn(3, 3), randn(2, 3)),
            r"`last\[b _\]`.*`carry h along s`",
        ),
        (
            one_state,
            "x[s c], h[c] -> [s c], last[c]; carry h along s; cu = bounds(s)",
            (randn(14, 2), randn(2), torch.tensor([0, 3, 14])),
            "a row for each segment",
        ),
        (
            kernels.experts,
            edit(kernels.EXPERTS, "; ids = index(e) else size", ""),
            ROUTES,
            r"global.*add `ids = index\(e\) else size`",
        ),
        (
            wrapping_experts,
            edit(kernels.EXPERTS, "else size", "else -1"),
            ROUTES,
            r"write `ids = index\(e\) else size`",
        ),
    ],
)
def test_wrong_rules_get_their_cure(kernel, rule, sample, cure):
    with pytest.raises(dr.RuleViolation, match=cure):
        dr.verify(kernel, sample, rule=rule)


def test_a_rank_without_tokens_is_tried():
    def fragile(x, ids, gate, w):
        return kernels.experts(x, ids, gate, w) * ((ids < len(w)).sum() / (ids < len(w)).sum())

    sample = ROUTES[0], torch.arange(14).view(7, 2) % 6, *ROUTES[2:]
    with pytest.raises(dr.RuleViolation, match=r"ids that leave all ranks but the \w+ idle"):
        dr.verify(fragile, sample, rule=edit(kernels.EXPERTS, "[t ", "[_ "))


def test_a_sample_that_cannot_show_a_fault_says_so():
    sample = CONV[0][..., :4], CONV[1], torch.tensor([0, 4])
    untested = "\n".join(dr.verify(kernels.packed_conv, sample, rule=kernels.PACKED_CONV).untested)
    assert "halo of s is wide enough" in untested and "several segments" in untested


def test_an_op_needs_no_rule_for_its_backward_pass():
    op = give_autograd(Kernel("f(Tensor x, Tensor w) -> Tensor", kernels.conv))
    dr.register(op, kernels.CONV)
    assert dr.verify(op, CONV, gradients=True).gradients == ["x", "w"]


def terse(q, k, v, state=None, final=False):
    out, state = kernels.delta(q, k, v, state)
    return (out, state) if final else out


@pytest.mark.parametrize(
    ("kernel", "sample", "clauses"),
    [
        (kernels.conv, CONV, ["halo s(3, 0)"]),
        (lambda x: F.avg_pool1d(x, 4, 2, 1), [randn(2, 3, 20)], ["(s 2)", "halo s(1, 1)"]),
        (lambda x: F.max_pool2d(x, 3, 1, 1), [randn(2, 7, 7)], ["halo s(1, 1)", "halo e(1, 1)"]),
        (kernels.packed_conv, (*CONV, CU), ["halo s(3, 0)", "cu = bounds(s)"]),
        (kernels.attention, (*HEADS, CU, CU), ["halo s(all, 0) of k, v", "cu_k = bounds(s of k)"]),
        (kernels.scan, (randn(2, 10, 4), randn(5, 5), randn(2, 5)), ["carry h along s"]),
        (kernels.delta_on_request, DELTA[:3], ["linear v+state", "along s last if final"]),
        (terse, (*DELTA, True), ["last if final else nothing"]),
        (kernels.packed_delta, PACKED, ["linear v+state", "carry state along s per cu"]),
        (kernels.experts, ROUTES, ["sum[", "ids = index(s) else size"]),
        (grouped, (randn(14, 3), randn(4, 3, 5), CU[1:]), ["offs = bounds(s)"]),
        (
            torch.ops.aten.index_fill.int_Scalar,
            (randn(3, 7, 2), 1, torch.tensor([5, 0, 2, 6, 3]), 2.0),
            ["_@dim", "carry self along s"],
        ),
    ],
)
def test_infer_finds_the_clauses(kernel, sample, clauses):
    rule = str(dr.infer(kernel, sample, quiet=True))
    assert [clause for clause in clauses if clause not in rule] == [], rule


@pytest.mark.parametrize("kernel", [ring, lambda x: x.cumsum(-1), lambda x: x.softmax(-1)])
def test_infer_gives_no_halo_that_would_be_the_whole_sequence(kernel):
    assert "halo" not in str(dr.infer(kernel, CONV[:1], quiet=True))
