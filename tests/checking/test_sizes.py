"""`verify` on the splits that uneven sizes need: empty shards, short blocks and (h g)."""

import functools

import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from tests.checking.ops import attend
from tests.distributed.support import randn


def test_it_tries_empty_shards():
    coverage = dr.verify(lambda p, g: p.sub_(g), (randn(5), randn(5)), rule="p[m], g[m] ->")
    assert coverage.empty_shards == ["m"]
    assert "empty shards  m" in str(coverage)


def test_a_kernel_that_refuses_stand_ins_is_told_its_cure():
    def logit(p):
        if (p == 1).any():
            raise ValueError("p must be below 1")
        return (p / (1 - p)).log()

    with pytest.raises(dr.RuleViolation, match=r"(?s)not all with a part.*gives it ones"):
        dr.verify(logit, (torch.linspace(0.1, 0.9, 5),), rule="p[m] -> [m]")


def test_it_splits_more_ranks_than_groups():
    args = randn(1, 4, 2, 2), randn(1, 2, 2, 2), randn(1, 2, 2, 2, seed=1)
    rule = "q[_ (h g) _ _], k[_ h _ _], v[_ h _ _] -> [_ (h g) _ _]"
    assert "split (h g)  on 4 ranks" in str(dr.verify(attend, args, rule=rule))


def test_a_group_whose_members_interact_cannot_be_split():
    def normalize(x, w):
        return (x.view(len(w), -1).softmax(1) * w[:, None]).flatten()

    dr.verify(normalize, (randn(8), randn(2)), rule="x[(h _)], w[h] -> [(h _)]")
    with pytest.raises(dr.RuleViolation, match="g is split"):
        dr.verify(normalize, (randn(8), randn(2)), rule="x[(h g)], w[h] -> [(h g)]")


BLOCKS = "x[(m 4)], s[m] -> [(m 4)]"


def test_it_tries_a_short_last_block_on_a_sample_without_one():
    def from_the_start(x, s):
        return x * s.repeat_interleave(4)[: len(x)]

    def from_the_end(x, s):
        return x * s.repeat_interleave(4)[-len(x) :]

    for length in (14, 16):
        dr.verify(from_the_start, (randn(length), randn(4)), rule=BLOCKS)
    with pytest.raises(dr.RuleViolation, match=r"(?s)short last block.*whole m"):
        dr.verify(from_the_end, (randn(16), randn(4)), rule=BLOCKS)


def test_infer_splits_no_blocks_that_are_wrong_when_short():
    def from_the_end(x, s):
        return x * s.repeat_interleave(4)[-len(x) :]

    rule = dr.infer(from_the_end, (randn(16), randn(4)), quiet=True)
    assert "whole m" in str(rule)
    for length in (14, 16):
        dr.verify(from_the_end, (randn(length), randn(4)), rule=rule)


@pytest.mark.parametrize("length", [8, 16])  # at 8, the kernel refuses the last rank's shard
def test_a_rule_for_whole_blocks_alone_passes_and_says_so(length):
    def pool(x):
        return F.avg_pool1d(x[None], 4)[0]

    coverage = dr.verify(pool, (randn(length),), rule="x[(m 4)] -> [m]")
    assert any("short last block of m" in text for text in coverage.untested)


def test_it_tries_a_shard_of_one_row():
    with pytest.raises(dr.RuleViolation, match="over 14 ranks"):
        dr.verify(lambda x: x.squeeze().sum(-1), (randn(14, 4),), rule="x[m _] -> [m]")


@pytest.mark.parametrize(
    ("flag", "word"),
    [
        (lambda x: x.isnan().all(), "min"),
        (lambda x: x.isfinite().any(), "max"),
        (lambda x: (x > -500).any(), "max"),
    ],
)
def test_a_flag_that_only_whole_shards_change(flag, word):
    assert dr.infer(flag, (randn(6),), quiet=True) == dr.Rule(f"x[...] -> {word}[]")


def test_a_max_that_skips_nans_is_no_max_over_ranks():
    def top(x):
        return functools.reduce(torch.fmax, x.unbind()).clone()

    with pytest.raises(dr.RuleViolation, match="NaN"):
        dr.verify(top, (randn(8, 4),), rule="x[m n] -> max[n]", gradients=False)
