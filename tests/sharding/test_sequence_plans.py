"""What the planner makes of halos and carries, with no ranks running."""

import json
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor_rules as dr
from dtensor_rules import _C
from dtensor_rules.cli import main
from tests import long_kernels as kernels
from tests.distributed.random_sequences import SequenceCase
from tests.distributed.support import randn, spread
from tests.sharding.test_planner import plan_for

WINDOW = "q[s h _], k[s h _], v[s h _] -> [s h _]; halo s({}, 0) of k, v; like q"


@pytest.fixture
def explain(capsys):
    def run(rule, ranks, *arguments):
        assert main(["explain", rule, "--json", f"--mesh={ranks}", *arguments]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["choices"]["0"], [step["kind"] for step in report["steps"]], report["bytes"]

    return run


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_bytes_do_not_grow_with_the_sequence(explain, ranks):
    for length in (16411, 1 << 20):
        conv = explain(kernels.CONV, ranks, f"x=2x16x{length}:S2", "w=16x4")
        assert conv == ("splits s", ["halo", "trim"], 2 * 16 * 3 * 4)
        heads = [f"{name}=1x{length}x2x8:S1" for name in "qkv"]
        for state in ("state=1x2x8x8", "state=None"):
            linear = explain(kernels.DELTA + kernels.LINEAR, ranks, *heads, state)
            assert linear == ("splits s", ["all_gather"], (ranks - 1) * 2 * 8 * 16 * 4)
            assert explain(kernels.DELTA, ranks, *heads, state)[1] == ["shift", "all_reduce"]


def test_the_sequence_is_traded_for_heads_where_that_sends_less(explain):
    heads = [f"{name}=4096x8x64:S0" for name in "qkv"]
    assert explain(WINDOW.format(128), 8, *heads) == ("splits s", ["halo"] * 2, 2 * 128 * 512 * 4)
    assert explain(WINDOW.format("all"), 8, *heads)[:2] == ("splits h", ["all_to_all"] * 4)
    one_head = [f"{name}=4096x1x64:S0" for name in "qkv"]
    assert explain(WINDOW.format("all"), 8, *one_head)[:2] == ("splits s", ["halo"] * 2)
    short = [f"{name}=1x32x8x64:S1" for name in "qkv"]
    assert explain(kernels.DELTA + kernels.LINEAR, 8, *short, "state=None")[0] == "splits h"


def test_explain_says_why_a_linear_carry_runs_in_turn(capsys):
    rule = "x[s c], a[c _], h[c _] -> [s c], last[c _]; carry h along s; linear x+h"
    assert main(["explain", rule, "--mesh=2", "x=999x4:S0", "a=4x2", "h=4x2"]) == 0
    assert (
        "run in turn, as no factor lies in the operands of `linear x+h`" in capsys.readouterr().out
    )


@pytest.mark.parametrize("mesh", [(5,), (2, 3), (3, 2), (2, 2, 2)], ids=str)
def test_every_rank_reports_the_same_and_no_plan_costs_less(mesh):
    pick = random.Random(str(mesh))
    for seed in range(100):
        case = SequenceCase(seed)
        tensors = {}
        for name, shape in case.tensors(list).items():
            if isinstance(shape, list):
                options = [Replicate(), Partial(), *map(Shard, range(len(shape)))]
                tensors[name] = shape, pick.choices(options, k=len(mesh))
        tensors["x"] = tensors["x"][0], [Shard(case.orders["x"].index("s"))] * len(mesh)
        plan = plan_for(case.rule, mesh, tensors, start=0, x_start=0, flag=True)
        reports = {
            tuple((it.tensor, it.kind, it.bytes) for it in _C.Program(plan, at).report_moves())
            for at in ([0] * len(mesh), [n - 1 for n in mesh], [n // 2 for n in mesh])
        }
        assert len(reports) == 1, case.rule
        found = plan.cost
        for choice in ("", "s", "t", "d"):
            assert not plan.force([choice] * len(mesh)) or plan.cost >= found, case.rule


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_a_fake_process_group_runs_them(rank):
    """It makes up what arrives from what a rank sends, and the last rank sends no halo."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
    try:
        mesh = init_device_mesh("cpu", (8,))
        x = spread(randn(2, 3, 64), mesh, Shard(2), grad=True)
        out = dr.wrap(kernels.conv, kernels.CONV)(x, spread(randn(3, 4), mesh, Replicate()))
        scan = dr.wrap(kernels.scan, kernels.SCAN)
        out = scan(out.transpose(1, 2), spread(randn(3, 3), mesh, Replicate()))[0]
        assert torch.autograd.grad(out, x, out)[0].to_local().shape == (2, 3, 8)
    finally:
        dist.destroy_process_group()
