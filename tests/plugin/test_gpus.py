"""What the plugin does about GPUs, with pretended ones."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from dtensor_rules.testing import _shared_gpu, _world
from dtensor_rules.testing._launch import gpus_of_worker
from tests.distributed.support import assert_same, randn, spread


@pytest.fixture
def pretend(monkeypatch):
    def pretend(gpus, with_cuda=True):
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
        monkeypatch.setattr("dtensor_rules._C.with_cuda", with_cuda)

    return pretend


@pytest.mark.parametrize(
    ("wanted", "gpus", "with_cuda", "chosen"),
    [
        ("auto", 2, True, "nccl"),
        ("auto", 1, True, "gloo"),
        ("auto", 2, False, "gloo"),
        ("gloo", 2, True, "gloo"),
        ("nccl", 2, False, "nccl"),  # the user's own kernels may be all that runs
        ("cuda", 2, True, "nccl"),
        ("cuda", 1, True, "gloo-cuda"),
    ],
)
def test_the_backend_of_two_ranks(pretend, wanted, gpus, with_cuda, chosen):
    pretend(gpus, with_cuda)
    assert _world.choose_backend(wanted, 2) == chosen


@pytest.mark.parametrize(("wanted", "gpus"), [("nccl", 1), ("cuda", 0)])
def test_too_few_gpus(pretend, wanted, gpus):
    pretend(gpus)
    with pytest.raises(pytest.UsageError, match=f"{wanted} needs a GPU.*found {gpus}"):
        _world.choose_backend(wanted, 2)


@pytest.mark.parametrize(("gpus", "backend", "index"), [(4, "nccl", 3), (2, "gloo", 1)])
def test_a_rank_takes_its_gpu_before_it_joins_the_group(pretend, monkeypatch, gpus, backend, index):
    pretend(gpus)
    calls = mock.Mock()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(dist, "rendezvous", lambda url: iter([(dist.HashStore(), 3, 4)]))
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", calls.join)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    world = _world.World(SimpleNamespace(getoption=lambda name: "cuda", pluginmanager=mock.Mock()))
    world.prepare_test()
    gather = "_c10d_functional::all_gather_into_tensor"
    through_host = torch._C._dispatch_has_kernel_for_dispatch_key(gather, "CUDA")
    world.close()
    assert through_host == (backend == "gloo")
    assert calls.mock_calls == [
        mock.call.set_device(torch.device("cuda", index)),
        mock.call.join(backend, store=mock.ANY, rank=3, world_size=4),
    ]


@pytest.mark.parametrize(
    ("worker", "visible", "order"),
    [("gw0", None, None), ("gw1", None, "2,3,0,1"), ("gw3", "4,5,GPU-a,7", "GPU-a,7,4,5")],
)
def test_xdist_workers_start_at_different_gpus(pretend, monkeypatch, worker, visible, order):
    pretend(4)
    monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus_of_worker(2).get("CUDA_VISIBLE_DEVICES") == order


@pytest.mark.distributed(world_size=2, backend="gloo")
def test_gathers_through_the_host(mesh):
    functional, group = torch.ops._c10d_functional, mesh.get_group().group_name
    whole = randn(4, 3)
    mine = whole.chunk(2)[mesh.get_rank()]
    with mock.patch.object(_shared_gpu, "_on_host", wraps=_shared_gpu._on_host) as on_host:
        additions = _shared_gpu.gather_through_host("CPU")
        try:
            assert_same(spread(whole, mesh, Shard(1)), whole)
            found = functional.all_gather_into_tensor_coalesced([mine, 2 * mine], 2, group)
            found.append(torch.zeros_like(whole))
            functional.all_gather_into_tensor_out(mine, 2, group, out=found[-1])
        finally:
            additions.remove()
    assert on_host.call_count == 3
    torch.testing.assert_close(found, [whole, 2 * whole, whole])


@pytest.mark.distributed(world_size=2, backend="gloo")
def test_gloo_has_the_all_to_all_that_dtensor_uses_on_gpus(mesh):
    whole = randn(4, 6)
    rows, group = whole.chunk(2)[mesh.get_rank()], mesh.get_group().group_name
    columns = torch.ops._dtensor.shard_dim_alltoall(rows, 0, 1, group)
    torch.testing.assert_close(columns, whole.chunk(2, 1)[mesh.get_rank()])
