"""Halos and a linear carry on two ranks, forward plus backward."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.harness import Figure, Row, Settings, assert_close, peak_memory, race
from benchmarks.sequence_kernels import CASES, bytes_sent, step_of


def _most(value: float, device: str) -> Figure:
    largest = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return Figure(largest.item(), "B")


def _on_first_rank(step: Callable[[], object]) -> None:
    if dist.get_rank() == 0:
        step()


def run(settings: Settings) -> Iterator[Row]:
    device, length = settings.device, 256 if settings.quick else 16384
    mesh = init_device_mesh(device, (2,))
    for case in (case for case in CASES if settings.wants(case.name)):
        tensors = case.tensors(length, device)
        shards, alone = case.shard(tensors, mesh), step_of(case.kernel, tensors)
        steps = {name: step_of(function, shards) for name, function in case.sides().items()}
        expected = alone()
        for name, step in steps.items():
            assert_close([t.full_tensor() for t in step()], expected, f"{case.name}, {name}")
        times = race(settings, {**steps, "one rank": functools.partial(_on_first_rank, alone)})
        against_one = {"ours": times["ours"], "one rank": times.pop("one rank")}
        yield Row(f"{case.name}: time", times)
        yield Row(f"{case.name}: beside one rank", against_one, 1.7 if case is CASES[0] else None)
        sent = {name: _most(bytes_sent(step, mesh), device) for name, step in steps.items()}
        yield Row(f"{case.name}: sent by a rank", sent)
        held = {
            name: _most(peak_memory(settings, step).value, device) for name, step in steps.items()
        }
        yield Row(f"{case.name}: memory of a rank", held)
