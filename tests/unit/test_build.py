"""How the build chooses its CUDA toolkit and architectures."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from build_support import BuildError
from build_support.cuda import Toolkit, choose_toolkit, gencode_flags
from build_support.target import Torch, require_torch

CUDA_12 = {"75", "80", "86", "90"}
CUDA_13 = {*CUDA_12, "100", "120"}


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in ("DTENSOR_RULES_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)


def targets(flags):
    return " ".join(flag.rpartition("code=")[2] for flag in flags)


@pytest.mark.parametrize(
    ("wanted", "supported", "expected"),
    [
        ("", CUDA_13, "sm_80 sm_90 sm_100 compute_100"),
        ("", CUDA_12, "sm_80 sm_90 compute_90"),
        ("8.0;9.0a 12.0+PTX", CUDA_13, "sm_80 sm_90a sm_120 compute_120"),
        ("Ampere,8.6", CUDA_12, "sm_80 sm_86 compute_86"),
    ],
)
def test_architectures(wanted, supported, expected):
    assert targets(gencode_flags(wanted, supported)) == expected


@pytest.mark.parametrize("wanted", ["10.0", "sm_90"])
def test_an_unknown_architecture_is_named_beside_the_known_ones(wanted):
    with pytest.raises(BuildError, match=rf"holds '{wanted}', but .* for 7\.5 8\.0 8\.6 9\.0"):
        gencode_flags(wanted, CUDA_12)


def test_without_a_toolkit_the_build_says_why_and_fails_only_if_asked(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    cuda_build = Torch(Path(), "2.14.1+cu130", "13.0")
    assert "is not a CUDA build" in choose_toolkit(Torch(Path(), "2.13.0+cpu", None))
    assert "nvcc was not found" in choose_toolkit(cuda_build)
    monkeypatch.setenv("DTENSOR_RULES_CUDA", "1")
    with pytest.raises(BuildError, match="asks for the CUDA kernels, but nvcc was not found"):
        choose_toolkit(cuda_build)


def test_the_running_torch_is_the_target():
    target = require_torch()
    assert (target.version, target.cuda) == (torch.__version__, torch.version.cuda)


def test_nvcc_builds_for_the_default_architectures(tmp_path):
    toolkit = choose_toolkit(require_torch())
    if not isinstance(toolkit, Toolkit):
        pytest.skip(toolkit)
    (tmp_path / "kernel.cu").write_text("__global__ void kernel(int* out) { *out = 1; }")
    command = [toolkit.nvcc, *toolkit.gencode, "--resource-usage", "--fatbin", "kernel.cu"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"sm_80", "sm_90"} <= set(re.findall(r"sm_\d+", run.stderr))
