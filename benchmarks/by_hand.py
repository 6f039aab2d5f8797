"""What a rule adds to the same work written by hand. Tensors are tiny, and ranks are faked."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor_rules as dr
from benchmarks.harness import Figure, Row, Settings, assert_close, race
from benchmarks.mlp import RULE, Gather, Scatter, gather, mlp, placed, shards, weights


def _step(function: Callable[..., Any], tensors: list[Any], seed: torch.Tensor) -> list[Any]:
    return list(torch.autograd.grad(function(*tensors), tensors, seed))


def _frames(call: Callable[[], object]) -> int:
    folder, count = str(Path(dr.__file__).parent), 0

    def note(frame: Any, event: str, _: object) -> None:
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(folder)

    call()
    sys.setprofile(note)
    call()
    sys.setprofile(None)
    return count


def _mlps(settings: Settings, mesh: DeviceMesh) -> Iterator[Row]:
    wrapped, like = (dr.wrap(mlp, RULE + clause) for clause in ("", "; like x"))
    parameters = weights(16, 32, mesh)
    whole, split = ([placed((8, 16), mesh, p), *parameters] for p in (Replicate(), Shard(0)))
    seeds = [tensors[0].detach() for tensors in (whole, split)]

    def by_hand(x: torch.Tensor, *rest: torch.Tensor) -> Any:
        return Scatter.apply(mlp(Gather.apply(x), *rest))

    plain = shards(split)
    cases: dict[str, tuple[float | None, Callable[[], Any], Callable[[], Any]]] = {
        "MLP, forward and backward": (
            1.3,
            functools.partial(_step, wrapped, whole, seeds[0]),
            functools.partial(_step, mlp, shards(whole), seeds[0].to_local()),
        ),
        "MLP, forward and backward, sequence-parallel": (
            None,
            functools.partial(_step, like, split, seeds[1]),
            functools.partial(_step, by_hand, plain, seeds[1].to_local()),
        ),
        "MLP without gradients, gathering its input": (
            2.0,
            lambda: [wrapped(*split)],
            lambda: [mlp(gather(plain[0]), *plain[1:])],
        ),
    }
    for case, (most, ours, theirs) in cases.items():
        if settings.wants(case):
            with torch.set_grad_enabled("without" not in case):
                # What a fake group gathers is arbitrary. The suite `blocks` compares real results.
                if case == "MLP, forward and backward":
                    assert_close([t.to_local() for t in ours()], theirs(), case)
                figures = race(settings, {"ours": ours, "by hand": theirs}, rounds=45)
                frames = _frames(ours)
            times = figures["ours"].value / figures["by hand"].value
            note = f"{times:.2f}x the time by hand, with {frames} Python frame of ours"
            yield Row(case, figures, most and round(1 / most, 3), note)


def _rewriting(mesh: DeviceMesh) -> Row:
    shift = dr.wrap(lambda x, start: x + start, "x[m] -> [m]; start += offset(m)")
    x = distribute_tensor(torch.ones(8), mesh, [Shard(0)], src_data_rank=None)
    frames = Figure(_frames(lambda: shift(x, 0)), "frames")
    return Row("Python frames of ours in a call that rewrites an argument", {"ours": frames})


def run(settings: Settings) -> Iterator[Row]:
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh(settings.device, (2,))
    yield from _mlps(settings, mesh)
    if settings.wants("Python frames"):
        yield _rewriting(mesh)
    dist.destroy_process_group()
