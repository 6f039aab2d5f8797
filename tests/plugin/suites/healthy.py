"""Tests that keep the ranks in step, so one launch for each world size serves them all."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.distributed(world_size=2)


@pytest.fixture(scope="module", autouse=True)
def record_process():
    yield
    with Path("module_teardowns").open("a") as file:
        print(os.environ.get("WORLD_SIZE", "parent"), file=file)


@pytest.mark.parametrize("value", [1, 5])
def test_sum(mesh, device, value):
    total = torch.tensor(value, device=device)
    dist.all_reduce(total, group=mesh.get_group())
    assert total == 2 * value


@pytest.mark.distributed(world_size=1)
def test_other_size(mesh):
    assert mesh.size() == dist.get_world_size() == 1


@pytest.mark.distributed(mesh_shape=(1, 2), mesh_dim_names=("dp", "tp"))
def test_mesh_shape(mesh, make_mesh):
    assert (mesh["dp"].size(), mesh["tp"].size()) == (1, 2)
    assert make_mesh([1, 2], ["dp", "tp"]) is mesh
    with pytest.raises(ValueError, match="holds 3 ranks"):
        make_mesh((3,))


@pytest.mark.distributed(backend="gloo")
def test_asks_for_gloo(mesh, device):
    assert (dist.get_backend(), mesh.device_type, device.type) == ("gloo", "cpu", "cpu")


@pytest.mark.distributed(world_size=512, backend="nccl")
def test_asks_for_missing_gpus():
    raise AssertionError


def test_folders_and_seeds(tmp_path, shared_tmp_path):
    seen = [None, None]
    dist.all_gather_object(seen, (tmp_path, shared_tmp_path, torch.rand(()).item()))
    assert seen[0][0] != seen[1][0]
    assert seen[0][1:] == seen[1][1:]


def test_fails_everywhere():
    print("said by", dist.get_rank())
    assert [1, 2] == [1, 3]


def test_destroys_the_group():
    dist.barrier()
    dist.destroy_process_group()


def test_skips_itself():
    dist.barrier()
    pytest.skip("not today")


@pytest.mark.skip(reason="too large")
@pytest.mark.distributed(world_size=512)
def test_skipped_by_marker():
    raise AssertionError


@pytest.mark.xfail(strict=True)
def test_expected_failure():
    raise ValueError


@pytest.mark.xfail(strict=True)
def test_unexpected_pass():
    pass


@pytest.fixture
def broken():
    raise RuntimeError("no such fixture today")


def test_setup_error(broken):
    pass


@pytest.mark.distributed(world_size=4, mesh_shape=(3,))
def test_bad_marker():
    pass


def test_deselected():
    raise AssertionError


def test_fails_on_one_rank():
    assert dist.get_rank() == 0, "only here"
