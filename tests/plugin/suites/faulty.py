"""Each fault costs a launch. Every process of every launch leaves its id in ./pids."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.distributed(world_size=2)


@pytest.fixture(autouse=True)
def record_processes():
    daemon = subprocess.Popen(
        ["sleep", "600"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with Path("pids").open("a") as file:
        print(os.getpid(), os.getppid(), daemon.pid, file=file)
    dist.barrier()


def test_fails_while_the_other_waits():
    if dist.get_rank() == 1:
        print("last words before failing")
        raise ValueError("bad shard")
    dist.barrier()


def test_crashes():
    if dist.get_rank() == 1:
        print("last words before crashing")
        ctypes.string_at(0)
    dist.barrier()


@pytest.mark.distributed(timeout=3)
def test_hangs():
    if dist.get_rank() == 1:
        print("last words before hanging")
        ctypes.PyDLL(None).system(b"sleep 600")  # holds the GIL


def test_a_kernel_faults_later():
    """Plays a GPU whose kernel fails after the test has returned."""

    def synchronize(device=None):
        raise RuntimeError("CUDA error: device-side assert triggered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize


def test_runs_after_faults():
    dist.barrier()


def test_waits_to_be_stopped():
    Path("waiting").touch()
    time.sleep(600)
