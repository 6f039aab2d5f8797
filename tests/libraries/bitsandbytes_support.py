"""What the tests of bitsandbytes share."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from tests.distributed.support import randn

OPS = torch.ops.bitsandbytes
R, S0, S1 = Replicate(), Shard(0), Shard(1)
EXACT = {"rtol": 0, "atol": 0}
two = pytest.mark.distributed(world_size=2)
four = pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))


def floats(*shape, seed=0, dtype=torch.float32, device=None):
    """Of a scale that varies within a block's reach, so that a neighbour's scale is wrong."""
    values = randn(*shape, seed=seed)
    scales = 1 + torch.arange(values.numel()).view(shape) // 50 % 7
    return (values * scales / 4).to(device, dtype)
