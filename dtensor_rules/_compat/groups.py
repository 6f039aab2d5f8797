"""Process groups that are no single dim of a mesh."""

from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

_groups: dict[tuple[int, ...], dist.ProcessGroup] = {}


def group_of(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """Only these ranks take part in making it, and only once while the job's groups last."""
    if _groups.get(ranks) not in _world.pg_map:
        made: Any = dist.new_group(list(ranks), use_local_synchronization=True)
        _groups[ranks] = made
    return _groups[ranks]
