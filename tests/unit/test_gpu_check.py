"""What `make gpu-check` would run, on pretended GPUs."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from build_support.units import ROOT
from tests import gpu_check


@pytest.fixture
def check(monkeypatch):
    """Gives the exit status and the commands. Those that hold the word `failing` fail."""

    def check(gpus, *argv, failing=None):
        commands = []

        def run(command, env, check):
            assert env["DTENSOR_RULES_CUDA"] == "1"
            commands.append(command)
            return SimpleNamespace(returncode=int(failing in command))

        monkeypatch.chdir(ROOT)
        monkeypatch.setattr("torch.cuda.is_available", lambda: True)
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        monkeypatch.setattr(gpu_check, "subprocess", SimpleNamespace(run=run))
        return gpu_check.main(argv), commands

    return check


@pytest.mark.parametrize(("gpus", "said"), [(1, "share it over gloo"), (4, "4 ranks run on NCCL")])
def test_every_distributed_test_runs_once_on_gpus(check, capsys, gpus, said):
    status, commands = check(gpus)
    on_gpus = [word for it in commands if "--distributed-backend=cuda" in it for word in it]
    files = sorted(word for word in on_gpus if word.endswith(".py"))
    assert files == sorted(map(str, Path("tests/distributed").glob("test_*.py")))
    assert all(map(gpu_check.distributed_files, gpu_check.DISTRIBUTED))
    assert status == 0 and said in capsys.readouterr().out


def test_a_stage_alone_follows_the_build(check):
    status, (build, memcheck) = check(1, "memcheck", failing="--tool=memcheck")
    assert status == 1 and "build_ext" in build and "--tool=memcheck" in memcheck


def test_only_a_failed_build_stops_the_rest(check):
    assert len(check(1, failing="build_ext")[1]) == 1
    assert len(check(1, failing="--check")[1]) == len(gpu_check.STAGES)
