"""Watches the first call of a function for what a schema would have declared."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dtensor_rules.sharding._gradients import is_entry


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


class Snapshot:
    """Copies of shards. A kernel that writes through a pointer leaves no other trace."""

    def __init__(self, shards: Sequence[torch.Tensor]) -> None:
        self._shards = [shard.detach() for shard in shards]
        self._copies = [shard.clone() for shard in self._shards]

    def differs(self, i: int) -> bool:
        shard = self._shards[i]
        if type(shard) is not torch.Tensor or shard.is_meta or shard.layout != torch.strided:
            return False
        return not torch.equal(_bits(shard), _bits(self._copies[i]))

    def restore(self) -> None:
        for i, (shard, copy) in enumerate(zip(self._shards, self._copies, strict=True)):
            if self.differs(i):
                shard.data.copy_(copy)


def random_state(device: torch.device) -> bytes:
    """Calls no op, so dispatch modes and traces see nothing of it."""
    states = [torch.get_rng_state()]
    own = getattr(getattr(torch, device.type, None), "get_rng_state", None)
    if own and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        states.append(own(device).cpu())
    return b"".join(ctypes.string_at(state.data_ptr(), state.nbytes) for state in states)


def captured_parameter(results: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """A leaf that gradients of `results` reach without passing through an argument."""
    stack: list[Any] = [result.grad_fn for result in results]
    seen = set()
    while stack:
        node = stack.pop()
        if node is None or node in seen or is_entry(node):
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            return leaf
        stack.extend(following for following, _ in node.next_functions)
    return None
