"""Installs a copy of the checkout in each supported way, beside the torch that runs the tests."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
GENERATED = shutil.ignore_patterns(
    ".*", "build", "dist", "checkpoints", "_lib", "*.egg-info", "__pycache__"
)
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    "GLOO_SOCKET_IFNAME": "lo",
}
USE = """
import sys, torch, dtensor_rules as dr
assert dr.__file__.startswith(sys.prefix), dr.__file__
x = torch.randn(3, 33)
torch.testing.assert_close(dr.ops.softmax(x), x.softmax(-1))
assert dr.rules()
assert "catch-all" not in [finding.code for finding in dr.diagnose("aten::selu", (x,))]
print(torch.__version__)
"""


def run(*command, cwd, succeeds=True):
    process = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=3000
    )
    assert (process.returncode == 0) == succeeds, process.stdout + process.stderr
    return process.stdout if succeeds else process.stderr


class Environment:
    """A venv with links to all packages of the running one, except dtensor_rules."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "dtensor_rules" not in entry.name and entry.name != "__pycache__":
                (self.packages / entry.name).symlink_to(entry)

    def python(self, *arguments, cwd=None, succeeds=True):
        program = self.folder / "bin/python"
        return run(program, *arguments, cwd=cwd or self.folder, succeeds=succeeds)

    def install(self, source, cwd=None):
        self.python("-m", "pip", "install", "--no-cache-dir", source, cwd=cwd)
        assert self.python("-c", USE).strip() == torch.__version__


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "a checkout", ignore=GENERATED)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    source = shutil.copytree(ROOT, folder / "source", ignore=GENERATED)
    run(os.path.relpath(sys.executable, source), "-m", "build", "--outdir", folder, cwd=source)
    shutil.rmtree(source)
    return folder


def test_from_a_git_url_and_train_outside_the_checkout(environment, source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=source)
    repository = source.rename(tmp_path / "repository")
    environment.install(f"git+{repository.as_uri()}")
    examples = (repository / "examples").rename(tmp_path / "examples")
    shutil.rmtree(repository)

    output = environment.python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *("--nproc-per-node=2", examples / "train_llama.py", "--steps=20", "--check"),
    )
    losses = [float(loss) for loss in re.findall(r"^step +\d+  loss (\S+)", output, re.MULTILINE)]
    assert losses[-1] < losses[0] - 1
    assert "check passed" in output


def test_from_the_checkout_and_another_torch_names_the_rebuild(environment, source):
    environment.install(".", cwd=source)
    assert environment.python("-c", "import dtensor_rules", cwd=source) == ""

    other_torch = "import torch; torch.__version__ = '2.99.0'; import dtensor_rules"
    error = environment.python("-c", other_torch, succeeds=False)
    assert f"not built for torch 2.99.0, only for torch {torch.__version__}" in error
    assert f"pip install --force-reinstall --no-deps --no-cache-dir {source.as_uri()}" in error


def test_from_an_sdist(environment, dist):
    (sdist,) = dist.glob("*.tar.gz")
    environment.install(sdist)


def test_from_a_wheel_with_its_types_and_pytest_plugin(environment, dist):
    (wheel,) = dist.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"dtensor_rules/py.typed", "dtensor_rules/_C.pyi"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    assert not [name for name in names if name.startswith(("build_support", "csrc", "tests"))]

    environment.install(wheel)
    assert "distributed(world_size" in environment.python("-m", "pytest", "--markers")
