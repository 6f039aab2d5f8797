"""The part of the dtensor_rules.testing plugin that pytest loads at start-up.

It lies outside the package because importing the package imports torch, which a run without
distributed tests must not pay for.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from dtensor_rules.testing._world import World

# Set for the ranks that the plugin starts: the folder through which they reach it.
LAUNCH_VARIABLE = "DTENSOR_RULES_TEST_LAUNCH"
BACKENDS = ("auto", "gloo", "nccl", "cuda")
WORLD: pytest.StashKey[World] = pytest.StashKey()


def is_distributed(item: pytest.Item) -> bool:
    """Other projects use a bare `distributed` marker as a label, and those tests are left alone."""
    markers = list(item.iter_markers("distributed"))
    if any(marker.args or marker.kwargs for marker in markers):
        return True
    return bool(markers) and "_distributed_world" in getattr(item, "fixturenames", ())


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dtensor_rules", "tests marked distributed")
    group.addoption(
        "--distributed-timeout",
        type=float,
        default=300.0,
        metavar="SECONDS",
        help="time limit of a distributed test whose marker sets none (default: 300)",
    )
    group.addoption(
        "--distributed-backend",
        choices=BACKENDS,
        default="auto",
        help="for tests whose marker names none: gloo on the CPU; nccl with a GPU for each rank; "
        "cuda, which is nccl or else GPUs shared over gloo; auto, which is nccl or else gloo",
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if folder := os.environ.pop(LAUNCH_VARIABLE, None):
        from dtensor_rules.testing._rank import Rank

        config.pluginmanager.register(Rank(config, Path(folder)), "dtensor_rules.runner")
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "distributed(world_size, mesh_shape=None, mesh_dim_names=None, timeout=None, "
        "backend=None): run the test on world_size ranks under torchrun",
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dtensor_rules.runner") and any(map(is_distributed, session.items)):
        from dtensor_rules.testing._runner import Runner

        plugins.register(Runner(session), "dtensor_rules.runner")


@pytest.fixture
def _distributed_world(request: pytest.FixtureRequest) -> World:
    if not is_distributed(request.node):
        pytest.fail(
            "the fixtures mesh, make_mesh, device and shared_tmp_path need the marker "
            "@pytest.mark.distributed(world_size=N)",
            pytrace=False,
        )
    return request.config.stash[WORLD]


@pytest.fixture
def device(_distributed_world: World) -> torch.device:
    """This rank's GPU if the ranks run on GPUs, and the CPU otherwise."""
    return _distributed_world.device


@pytest.fixture
def make_mesh(_distributed_world: World) -> Callable[..., DeviceMesh]:
    """`make_mesh(shape, names=None)` gives a mesh over all ranks. Tests share equal meshes."""
    return _distributed_world.mesh


@pytest.fixture
def mesh(request: pytest.FixtureRequest, _distributed_world: World) -> DeviceMesh:
    """A mesh over all ranks: 1-D, or as the marker's mesh_shape and mesh_dim_names say."""
    from dtensor_rules.testing._marker import read_marker

    marker = read_marker(request.node)
    return _distributed_world.mesh(marker.mesh_shape, marker.mesh_dim_names)


@pytest.fixture
def shared_tmp_path(tmp_path: Path, _distributed_world: World) -> Generator[Path, None, None]:
    """Rank 0's tmp_path on every rank, for checkpoints. tmp_path differs between ranks."""
    yield _distributed_world.gather(tmp_path)[0]
    _distributed_world.gather(None)  # rank 0 keeps the folder until all ranks have finished
