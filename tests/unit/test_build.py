"""How the build chooses its torch, its CUDA toolkit and its architectures."""

import re
import subprocess
import venv
from pathlib import Path

import pytest
import torch

from build_support import BuildError
from build_support.cuda import Toolkit, choose_toolkit, default_architectures, gencode_flags
from build_support.target import Torch, require_torch
from build_support.units import ROOT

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
        ("8.0;9.0a 12.0+PTX", CUDA_13, "sm_80 sm_90a sm_120 compute_120"),
        ("Ampere,8.6", CUDA_12, "sm_80 sm_86 compute_86"),
    ],
)
def test_architectures(wanted, supported, expected):
    assert targets(gencode_flags(wanted, supported)) == expected


@pytest.mark.parametrize(
    ("present", "supported", "expected"),
    [
        (["75"], CUDA_13, "sm_75 compute_75"),
        (["100", "86", "86"], CUDA_13, "sm_86 sm_100 compute_100"),
        (["120"], CUDA_12, "sm_90 compute_90"),
        ([], CUDA_13, "sm_75 sm_90 sm_120 compute_120"),
        (["61"], CUDA_12, "sm_75 sm_90 compute_90"),
    ],
)
def test_the_default_is_the_gpus_present_or_else_torchs_list(present, supported, expected):
    wanted = default_architectures(present, ["70", "75", "90", "120"], supported)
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
        pytest.skip(f"needs nvcc: {toolkit}")
    (tmp_path / "kernel.cu").write_text("__global__ void kernel(int* out) { *out = 1; }")
    command = [toolkit.nvcc, *toolkit.gencode, "--resource-usage", "--fatbin", "kernel.cu"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    built = set(re.findall(r"sm_\d+", run.stderr))
    if torch.cuda.is_available():
        assert "sm_{}{}".format(*torch.cuda.get_device_capability()) in built
    else:
        assert built == set(re.findall(r"sm_\d+", torch._C._cuda_getArchFlags()))


def environment(folder, torch_version=None):
    """The python of a new venv, with as much of a torch as the build reads."""
    venv.create(folder, symlinks=True)
    if torch_version:
        package = next(folder.glob("lib/python*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").touch()
        (package / "version.py").write_text(f"__version__, cuda = {torch_version!r}, None")
    return folder / "bin/python"


def decision(python, **variables):
    """What a build under `python` fetches and which torch it finds, or its refusal."""
    code = "from build_support.target import *; t = find_torch()"
    code += "; print(*torch_to_fetch(), t and t.version)"
    done = subprocess.run(
        [python, "-c", code], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    return done.stdout.strip() or done.stderr


def build_environment(tmp_path, creator):
    """As `python -m build` makes one, started by a relative path."""
    command = [creator.relative_to(tmp_path), "-m", "venv", "--without-pip", "build-env-1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    return tmp_path / "build-env-1/bin/python"


def test_a_wheel_is_for_the_torch_of_the_python_that_was_started(tmp_path):
    python = build_environment(tmp_path, environment(tmp_path / "my venv", "2.13.0+cpu"))
    environment(tmp_path / "active", "2.14.0")
    assert decision(python) == "2.13.0+cpu"
    assert decision(python, VIRTUAL_ENV=str(tmp_path / "active")) == "2.13.0+cpu"


def test_a_wheel_is_not_built_for_a_torch_that_nobody_chose(tmp_path):
    python = build_environment(tmp_path, environment(tmp_path / "bare"))
    assert re.search("bare/bin/python has no torch.*--no-isolation", decision(python))


def test_an_installer_that_hides_the_environment_needs_an_active_one(tmp_path):
    python, active = environment(tmp_path / "temporary"), tmp_path / "active"
    environment(active, "2.13.0+cpu")
    assert re.search("hides your environment.*--no-isolation", decision(python))
    assert decision(python, VIRTUAL_ENV=str(active)) == "2.13.0+cpu"
    assert decision(python, DTENSOR_RULES_PYTHON=str(active / "bin/python")) == "2.13.0+cpu"


def test_pip_fetches_torch_for_an_environment_without_one_whichever_is_active(tmp_path):
    environment(tmp_path / "active", "2.14.0")
    variables = {"PYTHONPATH": "pip-build-env-1/site", "VIRTUAL_ENV": str(tmp_path / "active")}
    assert decision(environment(tmp_path / "bare"), **variables) == "torch>=2.11 None"
