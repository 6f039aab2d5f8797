"""The planner's search against brute force, with no ranks running."""

import itertools
import random

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from dtensor_rules import _C
from dtensor_rules.sharding.internals import (
    CheckedRule,
    KernelFacts,
    Operand,
    Signature,
    layout_of,
    make_plan,
)
from tests.distributed.random_rules import Case

ANY = Signature("f", [], more_keywords=True)


def plan_for(rule, mesh, tensors, **numbers):
    operands = [
        Operand(name, -1, 0, shape, torch.float32, layout_of(placements, mesh))
        for name, (shape, placements) in tensors.items()
    ]
    return make_plan(
        "f",
        CheckedRule(rule, ANY, True),
        KernelFacts(frozenset(["out"])),
        mesh,
        operands,
        (),
        numbers,
    )


@pytest.mark.parametrize("mesh", [(2,), (3,), (4,), (2, 2), (2, 3), (4, 2), (2, 2, 2)], ids=str)
def test_no_choice_of_splits_costs_less_than_the_plan(mesh):
    pick = random.Random(str(mesh))
    for seed in range(250):
        case = Case(seed)
        case.keep = None  # it outweighs any number of bytes
        tensors = {}
        for name, pattern in case.tensors.items():
            shape = case.shape(pattern)
            options = [Replicate(), Partial(), *map(Shard, range(len(shape)))]
            tensors[name] = shape, pick.choices(options, k=len(mesh))
        plan = plan_for(
            case.rule,
            mesh,
            tensors,
            **dict(zip(("groups", "start", "ints"), case.numbers, strict=True)),
        )
        found = plan.cost
        # A mesh dim that holds only replicas stays so, and a sum waits only where one is pending.
        per_dim = [
            [
                choice
                for choice in plan.possible_choices(0)
                if not choice
                or any(
                    placements[dim] == Partial() and name in choice.split()[1].split("+")
                    if choice.startswith("linear")
                    else placements[dim] != Replicate()
                    for name, (_, placements) in tensors.items()
                )
            ]
            for dim in range(len(mesh))
        ]
        least = min(plan.cost for picked in itertools.product(*per_dim) if plan.force(picked))
        assert found == pytest.approx(least), (case.rule, tensors)


def test_inputs_that_fit_move_nowhere_on_a_large_mesh():
    mesh = (2,) * 12
    pairs = [(Shard(0), Replicate()), (Replicate(), Shard(1)), (Shard(1), Shard(0))]
    a, b = zip(*[*pairs, (Partial(), Replicate())] * 3, strict=True)
    rule = "a[m k], b[k n] -> sum[m n]; linear a, b"
    plan = plan_for(rule, mesh, {"a": ((64, 64), a), "b": ((64, 64), b)})
    assert plan.choices(0) == ["m", "n", "k", "linear a"] * 3
    assert not _C.Program(plan, [0] * 12).report_moves()


@pytest.mark.parametrize("mesh", [(4,), (8,), (2, 4), (4, 2), (3, 2, 2)], ids=str)
def test_nothing_is_sent_exactly_where_the_shards_line_up(mesh):
    def parts(length):
        chunks = [range(length)]
        for ranks in mesh:
            chunks = [
                chunk[i * step : (i + 1) * step]
                for chunk in chunks
                for step in [-(-len(chunk) // ranks)]
                for i in range(ranks)
            ]
        return chunks

    def is_free(rule, length, other, placement):
        tensors = {
            "a": ((length,), [Shard(0)] * len(mesh)),
            "b": ((other,), [placement] * len(mesh)),
        }
        return plan_for(rule, mesh, tensors).cost == 0

    for length in range(1, 70):
        assert is_free("a[m], b[m] -> [m]", length, length, Shard(0))
        blocks = -(-length // 4)
        owners = [sorted({i // 4 for i in part}) for part in parts(length)]
        lined_up = length > 1 and owners == list(map(list, parts(blocks)))
        assert is_free("a[(m 4)], b[m] -> [(m 4)]", length, blocks, Shard(0)) == lined_up, length
    ranks = len(parts(1))
    for heads, group in itertools.product((1, 2, 3, 4, 6, 8, 12, 24), range(1, 13)):
        if heads * group % ranks == 0 and is_free(
            "a[(h g)], b[h] -> [(h g)]", heads * group, heads, Replicate()
        ):
            each = heads * group // ranks
            assert each % group == 0 or group % each == 0, (heads, group)
        elif heads * group % ranks == 0 and len(mesh) == 1:
            assert heads % ranks and ranks % heads, (heads, group)
