"""Softmax and the losses with the reduced dim split over two ranks, forward plus backward."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

from benchmarks import projection
from benchmarks.harness import Figure, Row, Settings, assert_close, peak_memory, race
from dtensor_rules import ops
from tests.distributed.support import Traffic

Step = Callable[[], list[DTensor]]


def _bytes_sent(step: Step) -> Figure:
    with Traffic() as traffic:
        step()
    return Figure(traffic.bytes, "B")


def _compare(settings: Settings, case: str, steps: dict[str, Step]) -> Iterator[Row]:
    ours, stock = ([t.full_tensor() for t in step()] for step in steps.values())
    assert_close(ours, stock, case)
    yield Row(f"{case} time", race(settings, steps), 2.0)
    yield Row(f"{case} sent by a rank", {name: _bytes_sent(step) for name, step in steps.items()})


def run(settings: Settings) -> Iterator[Row]:
    mesh = init_device_mesh(settings.device, (2,))
    tokens, classes = (16, 100) if settings.quick else (512, 32000)
    x, grad = (distribute_tensor(torch.randn(tokens, classes), mesh, [Shard(1)]) for _ in range(2))
    x.requires_grad_()
    target = torch.randint(classes, (tokens,), device=settings.device)

    def softmax(function: Callable[..., DTensor]) -> list[DTensor]:
        # The result and the gradient end as the shards that the layers around them take.
        out = function(x, -1).redistribute(placements=[Shard(1)])
        return [out, torch.autograd.grad(out, x, grad)[0].redistribute(placements=[Shard(1)])]

    def loss(function: Callable[..., DTensor]) -> list[DTensor]:
        out = function(x, target)
        return [out, *torch.autograd.grad(out, x)]

    def stock_loss() -> list[DTensor]:
        with loss_parallel():
            return loss(F.cross_entropy)

    for name, ours, stock in [
        ("softmax", lambda: softmax(ops.softmax), lambda: softmax(torch.softmax)),
        ("cross_entropy", lambda: loss(ops.cross_entropy), stock_loss),
    ]:
        if settings.wants(case := f"{name} {tokens}x{classes}"):
            yield from _compare(settings, case, {"ours": ours, "torch": stock})

    sizes, (hidden, weight, labels) = projection.operands(settings)
    if settings.wants(case := f"linear_cross_entropy {sizes} memory of a rank"):
        leaves = [
            distribute_tensor(t, mesh, [placement]).requires_grad_()
            for t, placement in ((hidden, Replicate()), (weight, Shard(0)))
        ]

        def step() -> object:
            return torch.autograd.grad(ops.linear_cross_entropy(*leaves, labels), leaves)

        yield Row(case, {"ours": peak_memory(settings, step)})
