"""Runs the example's `train` on ranks that the tests share."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode

import train_llama
from common.data import Batches
from common.job import UsageError

SMALL = "--dim 32 --heads 4 --seq-len 16 --batch-size 4 --steps 3 --sample-tokens 4"


def train(device, flags, *more):
    return train_llama.train(train_llama.parse([*f"{SMALL} {flags}".split(), *more]), device)


def replace_ops(monkeypatch, **ops):
    monkeypatch.setattr(train_llama, "FUSED", dataclasses.replace(train_llama.FUSED, **ops))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(flags, marks=pytest.mark.distributed(world_size=size), id=f"{size} {flags}")
        for size, flags in [
            (2, "--tp 2"),
            (2, "--tp 1"),
            (2, "--tp 2 --stock"),
            (2, "--tp 2 --compile --layers 1"),
            (4, "--tp 2 --batch-size 3 --seq-len 15"),
            (4, "--tp 4 --seq-len 5"),
        ]
    ],
)
def test_training_matches_one_process(device, flags, capsys):
    history = train(device, f"--check {flags}")
    assert len(history) == 3
    assert ("check passed: over 3 steps" in capsys.readouterr().out) == (dist.get_rank() == 0)


@pytest.mark.distributed(world_size=2)
def test_check_fails_on_a_gradient_that_is_one_percent_off(device, monkeypatch):
    def softmax(x, dim):
        y = torch.softmax(x, dim)
        return y * 1.01 - y.detach() * 0.01

    def swiglu(gate, up):
        y = torch.nn.functional.silu(gate) * up
        return y * 1.01 - y.detach() * 0.01

    replace_ops(monkeypatch, softmax=softmax, swiglu=swiglu)
    with pytest.raises(UsageError, match="check failed at step 1: grad_norm"):
        train(device, "--check --dim 256")


@pytest.mark.distributed(world_size=2)
def test_ops_run_on_shards_and_only_the_loss_communicates(device, monkeypatch):
    seen = set()

    def spy(name):
        op = getattr(train_llama.FUSED, name)

        def call(*args, **kwargs):
            if not torch.is_grad_enabled():  # the sample comes from an unsharded copy
                return op(*args, **kwargs)
            with CommDebugMode() as communication:
                result = op(*args, **kwargs)
            split = args[1] if name == "linear_cross_entropy" else args[0]
            seen.add(
                (name, getattr(split, "placements", split.shape), communication.get_total_counts())
            )
            return result

        return call

    expected = {
        ("rms_norm", (Shard(1),), 0),
        ("add_rms_norm", (Shard(1),), 0),
        ("rope", (2, 4, 16, 8), 0),  # half of the heads, as plain tensors
        ("add", (2, 4, 16, 16), 0),
        ("softmax", (2, 4, 16, 16), 0),
        ("swiglu", (4, 16, 48), 0),
        ("linear_cross_entropy", (Shard(0),), 1),
    }
    replace_ops(monkeypatch, **{name: spy(name) for name, *_ in expected})
    train(device, "--steps 1")
    assert seen == expected


@pytest.mark.distributed(world_size=4)
def test_resuming_on_other_meshes_continues_the_same_curve(device, shared_tmp_path):
    unbroken = train(device, "--tp 2 --steps 6 --lr 0.1")
    resumed = []
    for tp, steps in [(2, 2), (4, 4), (1, 6)]:
        flags = f"--tp {tp} --steps {steps} --lr 0.1 --checkpoint"
        resumed += train(device, flags, str(shared_tmp_path))
    torch.testing.assert_close(torch.tensor(resumed), torch.tensor(unbroken), rtol=1e-4, atol=0)
    assert sorted(path.name for path in shared_tmp_path.iterdir()) == ["step-4", "step-6"]


@pytest.mark.distributed(world_size=2)
def test_a_checkpoint_of_the_first_release_resumes(device, shared_tmp_path, monkeypatch):
    stored = Path(__file__).with_name("checkpoint_v1")
    if dist.get_rank() == 0:
        shutil.copytree(stored / "step-5", shared_tmp_path / "step-5")
    dist.barrier()
    # The default text differs among Python versions, so the batches of that run are stored too.
    rows = json.loads((stored / "batches.json").read_text())
    monkeypatch.setattr(
        Batches,
        "at",
        lambda _, step: torch.tensor([list(bytes.fromhex(row)) for row in rows[str(step)]]),
    )
    flags = "--dim 16 --layers 1 --heads 2 --steps 8 --sample-tokens 4 --checkpoint"
    history = train_llama.train(train_llama.parse([*flags.split(), str(shared_tmp_path)]), device)
    assert len(history) == 3
    assert [history[0].loss, history[2].loss] == pytest.approx([5.5250, 5.5056], abs=1e-4)


@pytest.mark.distributed(world_size=2)
def test_unusable_checkpoints_are_named_and_left_alone(device, shared_tmp_path):
    checkpoint = ("--checkpoint", str(shared_tmp_path))
    (shared_tmp_path / "step-9").mkdir(exist_ok=True)  # an interrupted save
    assert len(train(device, "--steps 1", *checkpoint)) == 1
    assert train(device, "--steps 1", *checkpoint) == []
    with pytest.raises(UsageError, match=r"holds another model\. Pass --dim 32"):
        train(device, "--dim 64", *checkpoint)
    (shared_tmp_path / "step-1" / f"__{dist.get_rank()}_0.distcp").write_bytes(b"damaged")
    with pytest.raises(UsageError, match="step-1 is damaged"):
        train(device, "", *checkpoint)
    assert (shared_tmp_path / "step-1/config.json").exists()


@pytest.mark.distributed(world_size=2)
def test_learns_the_given_text(device, tmp_path, capsys):
    (tmp_path / "my text.txt").write_text("abcd" * 50, "utf-16")
    flags = "--steps 30 --lr 0.03 --layers 1 --prompt abcda --encoding utf-16 --data"
    history = train(device, flags, str(tmp_path / "my text.txt"))
    assert history[-1].loss < 0.05
    assert dist.get_rank() != 0 or "sample:\nabcdabcda" in capsys.readouterr().out


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize(
    ("flags", "texts", "message"),
    [
        ("--tp 3", ["x" * 99] * 2, "Use --tp 1 or 2"),
        ("--tp 1 --batch-size 1", ["x" * 99] * 2, "Use --batch-size 2 or more"),
        ("--lr 1e30", ["x" * 99] * 2, "training diverged"),
        ("", ["short"] * 2, "only 5 tokens, but --seq-len 16"),
        ("", [""] * 2, "is empty"),
        ("", ["x" * 99, None], r"No such file or directory \(on rank 1\)"),
        ("", ["x" * 99, "y" * 99], "the ranks read different text"),
    ],
)
def test_bad_input_stops_every_rank(device, tmp_path, flags, texts, message):
    if (text := texts[dist.get_rank()]) is not None:
        (tmp_path / "text").write_text(text)
    with pytest.raises(UsageError, match=message):
        train(device, flags, "--data", str(tmp_path / "text"))
