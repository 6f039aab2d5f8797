"""The command, and the file that it writes: on real ranks, beside one process."""

import importlib.util
import json
import os
import pty
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import dtensor_rules as dr
from dtensor_rules.cli import main
from tests.distributed.support import assert_same, in_form, randn, spread
from tests.survey.support import function_of, op_of, surveyed

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def python(folder, *words):
    command = [sys.executable, *words]
    return subprocess.run(
        command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )


def test_an_inherited_model_runs_on_two_ranks_with_the_file(tmp_path):
    script = str(Path(__file__).with_name("inherited.py"))
    first = python(
        tmp_path, "-m", "dtensor_rules", "survey", script, "--write", "rules.py", "--json"
    )
    assert first.returncode == 0, first.stderr
    kernels = json.loads(first.stdout)["kernels"]
    whole = {it["name"] for it in kernels if it["status"] != "split"}
    assert len(kernels) == 21
    assert [it["name"] for it in kernels if it["on_shards"]] == ["inherited::center"]
    if not torch.accelerator.is_available():  # forks then have autograd, and can vary this float
        assert {it["name"]: it["rule"] for it in kernels}["tests.survey.kernels.Attend"][0] == "x"
    assert whole == {"inherited::rank_of", "tests.survey.kernels.Loss", "aten::index.Tensor"}
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    ranks = python(tmp_path, *launcher, "--nproc-per-node=2", script, "rules.py")
    assert ranks.returncode == 0, ranks.stderr


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
def test_a_detector_of_torchvision_runs_with_the_file_and_not_without():
    done = python(ROOT, "-m", "benchmarks.models", "RetinaNet")
    assert done.returncode == 0, done.stderr
    assert "0 run with stock DTensor\nand 1 with the survey's file" in done.stdout


_SCRIPT = """
    import sys
    import torch

    @torch.library.custom_op("script::accumulate", mutates_args=())
    def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        total.numpy()[...] += x.numpy()
        return x + 1

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kind):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad, None

    print(sys.argv[1:])
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    while True:
        if "--more" in sys.argv:
            accumulate(torch.ones(4), torch.zeros(4))
        Twice.apply(weight, 'a "kind"\\nimport os').sum().backward()
        optimizer.step()
"""


def test_a_second_survey_finds_only_what_is_new_and_keeps_the_file(tmp_path):
    (tmp_path / "my-train.py").write_text(textwrap.dedent(_SCRIPT), encoding="utf-8-sig")
    rules = tmp_path / "rules.py"

    def survey(*words):
        return python(tmp_path, "-m", "dtensor_rules", "survey", "my-train.py", *words)

    first = survey("--lr", "3", "--stop-after=2", "--write", "rules.py", "--", "--json")
    assert first.returncode == 0, first.stderr
    assert "['--lr', '3', '--json']" in first.stdout and "2 x (x=4 float32" in first.stdout
    rules.write_text(reviewed := rules.read_text() + "# Reviewed.\n")
    words = "--more", "--stop-after=1", "--import", "rules", "--json"
    second = survey(*words, "--write", "rules.py")
    found = {it["name"]: it["status"] for it in json.loads(second.stdout)["kernels"]}
    assert found == {"script::accumulate": "split", "__main__.Twice": "known"}
    assert rules.read_text().startswith(reviewed) and 'mutates=["total"]' in rules.read_text()
    third = survey(*words)
    assert third.returncode == 0 and json.loads(third.stdout)["ok"], third.stdout


@pytest.mark.parametrize(
    ("text", "words", "status", "message"),
    [
        ("import torch; torch.ones(2) + 1", [], 0, "Nothing new"),
        ("import torch; torch.ones(2).as_strided_((1,), (1,))", [], 1, "cannot be given a rule"),
        ("import torch; x = torch.ones(2); x[x > 0]", [], 1, "Add --write"),
        ("raise KeyError('lr')", [], 2, "has raised KeyError"),
        ("raise SystemExit(3)", [], 2, "has exited with 3"),
        ("print(1)", ["--write", "train.py"], 2, "left as it is"),
        ("print(1)", ["--write", "nowhere/rules.py"], 2, "no folder"),
        ("print(1)", ["--write", "my-rules.py"], 2, "cannot import"),
        ("print(1)", ["--stop-after", "0"], 2, "1 or more"),
    ],
)
def test_exit_status(tmp_path, monkeypatch, capsys, text, words, status, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("train.py").write_text(text)
    assert main(["survey", "train.py", *words]) == status
    assert message in "".join(capsys.readouterr())
    assert Path("train.py").read_text() == text


def test_a_terminal_shows_progress(monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        op = op_of(torch.sin)
        surveyed(lambda: op(torch.randn(4)))
        shown = screen.read(1 << 16).decode()
    assert "0/1" in shown and op.name() in shown


def test_the_file_reaches_a_class_that_no_import_can(tmp_path):
    cls = function_of(torch.sin)
    surveyed(lambda: cls.apply(torch.randn(4))).write(tmp_path / "rules.py")
    runpy.run_path(str(tmp_path / "rules.py"))
    assert str(dr.rules()[cls]) == "x[...] -> [...]"
    with pytest.raises(dr.RuleError, match="has not defined Later yet"):
        dr.defined_in(__name__, "Later")


@pytest.mark.distributed(world_size=2)
def test_whole_alone_takes_any_shapes_and_a_declared_write_lands(mesh, device):
    def kernel(x, total):
        total += x.sum()
        return x.flatten().sort().values, x.sum()

    op = op_of(kernel, "Tensor x, Tensor total", "(Tensor, Tensor)", "CompositeExplicitAutograd")
    with dr.repair(op, mutates=["total"]):
        dr.register(op, "x[...] -> [...], [...]; whole")
        for shape in (5,), (3, 4, 2):
            x, total = torch.randn(shape, device=device), torch.zeros(3, device=device)
            shards = [distribute_tensor(it, mesh, [Shard(0)]) for it in (x, total)]
            results = [it.full_tensor() for it in (*op(*shards), shards[1])]
            torch.testing.assert_close(results, [*kernel(x, total), total])


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("form", ["eager", "fullgraph"])
def test_a_class_that_is_kept_whole_has_the_gradients_of_one_process(mesh, form):
    class Running(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape = x.shape
            return x.flatten().cumsum(0), x.sum()

        @staticmethod
        def backward(ctx, running, total):
            return (running.flip(0).cumsum(0).flip(0) + total).view(ctx.shape)

    def loss(x):
        running, total = Running.apply(x)
        return running.square().sum() + total

    dr.register(Running, "x[...] -> [...]; whole")
    x = randn(5, 4).requires_grad_()
    shards = spread(x, mesh, Shard(0), grad=True)
    found, expected = in_form(loss, form)(shards), loss(x)
    assert_same(found, expected)
    assert_same(torch.autograd.grad(found, shards), torch.autograd.grad(expected, x))
