"""Kernels along a sequence, each with three rules: its clause, a gather, and a trade for heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_rules as dr
from dtensor_rules.sharding.internals import callee_of

_CHUNK = 64


def convolution(x: Tensor, w: Tensor) -> Tensor:
    return F.conv1d(F.pad(x, (w.shape[2] - 1, 0)), w, groups=x.shape[1] // w.shape[1])


def window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each query sees itself and the _CHUNK keys before it. The last one meets the last key."""
    back = torch.arange(_CHUNK, 2 * _CHUNK)[:, None] - torch.arange(2 * _CHUNK)
    missing = q.shape[1] + _CHUNK - k.shape[1]
    there = (torch.arange(q.shape[1] + _CHUNK) >= missing).unfold(0, 2 * _CHUNK, _CHUNK)
    seen = ((back >= 0) & (back <= _CHUNK) & there[:, None]).to(q.device)
    k, v = (F.pad(t, (0, 0, missing, 0)).unfold(1, 2 * _CHUNK, _CHUNK).mT for t in (k, v))
    out = F.scaled_dot_product_attention(q.unflatten(1, (-1, _CHUNK)), k, v, seen)
    return out.flatten(1, 2)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = (t.unflatten(1, (-1, _CHUNK)) for t in (q, F.normalize(k, dim=-1) / 2, v))
    system = (k @ k.mT).tril(-1)
    w, u = (
        torch.linalg.solve_triangular(system, t, upper=False, unitriangular=True) for t in (k, v)
    )
    outs = []
    for parts in zip(*(t.unbind(1) for t in (q, k, w, u, (q @ k.mT).tril())), strict=True):
        queries, keys, erased, written, scores = parts
        new = written - erased @ state
        outs.append(queries @ state + scores @ new)
        state = state + keys.mT @ new
    return torch.cat(outs, 1), state


@dataclass(frozen=True)
class Case:
    """`h` is the factor that the sequence can be traded for. A shape has None for the length."""

    name: str
    kernel: Callable[..., Any]
    patterns: str
    clause: str
    shapes: tuple[tuple[int | None, ...], ...]

    def sides(self) -> dict[str, Callable[..., Any]]:
        whole = f"{self.patterns.replace('last[', '[')}; like {self.patterns[0]}; whole s"
        rules = {
            "ours": f"{self.patterns}; {self.clause}",
            "gathered": f"{whole}, h",
            "traded": whole,
        }
        sides = {side: dr.wrap(self.kernel, rule, mutates=()) for side, rule in rules.items()}
        # On two ranks a gather can cost as few bytes, and the planner would take it.
        callee_of(sides["traded"]).forced_choices = ["h"]
        return sides

    def tensors(self, length: int, device: str) -> list[Tensor]:
        shapes = ([size or length for size in shape] for shape in self.shapes)
        return [torch.randn(shape, device=device) / 4 for shape in shapes]

    def shard(self, tensors: list[Tensor], mesh: DeviceMesh) -> list[DTensor]:
        made = []
        for tensor, shape in zip(tensors, self.shapes, strict=True):
            placement = Shard(shape.index(None)) if None in shape else Replicate()
            if None in shape:
                tensor = tensor.chunk(mesh.size(), shape.index(None))[mesh.get_local_rank()]
            made.append(DTensor.from_local(tensor.contiguous(), mesh, [placement]))
        return made


def step_of(function: Callable[..., Any], tensors: list[Any]) -> Callable[[], list[Any]]:
    """Forward and backward. It gives the first result, and the first argument's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]

    def run() -> list[Any]:
        out = function(*leaves)
        out = out[0] if isinstance(out, tuple) else out
        return [out, torch.autograd.grad(out, leaves, tensors[0])[0]]

    return run


_HEADS = (4, None, 64)
CASES = [
    Case(
        "convolution, 2 groups of 256 channels, width 7",
        convolution,
        "x[_ (h 256) s], w[(h 256) _ _] -> [_ (h 256) s]",
        "halo s(6, 0)",
        ((1, 512, None), (512, 256, 7)),
    ),
    Case(
        "depthwise convolution, 512 channels, width 4",
        convolution,
        "x[_ h s], w[h _ _] -> [_ h s]",
        "halo s(3, 0)",
        ((1, 512, None), (512, 1, 4)),
    ),
    Case(
        "attention, 4 heads of 64, window 64",
        window_attention,
        "q[h s _], k[h s _], v[h s _] -> [h s _]",
        f"halo s({_CHUNK}, 0) of k, v",
        (_HEADS,) * 3,
    ),
    Case(
        "delta rule, 4 heads of 64",
        delta_rule,
        "q[h s _], k[h s _], v[h s d], state[h _ d] -> [h s d], last[h _ d]",
        "carry state along s; linear v+state",
        (*(_HEADS,) * 3, (4, 64, 64)),
    ),
]


class _Sent(TorchDispatchMode):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.bytes, self._ranks, self._rank = 0.0, mesh.size(), mesh.get_local_rank()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        name, others = op.name().removeprefix("_c10d_functional::"), self._ranks - 1
        shares = {
            "all_gather_into_tensor": others,
            "reduce_scatter_tensor": others / self._ranks,
            "all_reduce": 2 * others / self._ranks,
        }
        if name == "all_to_all_single":
            shares[name] = 1 - args[2][self._rank] / max(sum(args[2]), 1)
        self.bytes += shares[name] * args[0].nbytes if name in shares else 0
        return op(*args, **(kwargs or {}))


def bytes_sent(step: Callable[[], object], mesh: DeviceMesh) -> float:
    """By this rank, with ring algorithms."""
    sent = _Sent(mesh)
    with sent:
        step()
    return sent.bytes
