"""Cures two faults that DTensor has before torch 2.13, so that it can use our results.

Each makes a call work that would raise, and changes no value.
"""

from typing import Any

import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.torch_version import TorchVersion


def _move_packed_shards() -> None:
    """`redistribute` refuses a _StridedShard that stands for no order of plain shards."""
    normalize = DTensorSpec._normalize_placements_into_shard_order

    def either_reading(
        placements: Any, mesh: Any, use_strided_shard_as_shard_order: bool = True
    ) -> Any:
        as_order = use_strided_shard_as_shard_order and (
            DTensorSpec._maybe_convert_StridedShard_to_shard_order(placements, mesh) is not None
        )
        return normalize(placements, mesh, as_order)

    setattr(DTensorSpec, normalize.__name__, staticmethod(either_reading))


def _gather_contiguously() -> None:
    """A gather of uneven shards leaves its padding as gaps, and the next `view` fails."""
    unpad = Shard._maybe_unpad_tensor

    def without_gaps(*args: Any, **kwargs: Any) -> torch.Tensor:
        return unpad(*args, **kwargs).contiguous()

    setattr(Shard, unpad.__name__, without_gaps)


def apply() -> None:
    if TorchVersion(torch.__version__) < "2.13":
        _move_packed_shards()
        _gather_contiguously()
