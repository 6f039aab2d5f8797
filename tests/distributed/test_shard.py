"""What a collective function can do with `shard` beyond reducing and gathering."""

import pytest
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import dtensor_rules as dr
from tests.distributed.sequences import compare, compiled
from tests.distributed.support import randn


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_shard_knows_its_place_and_reaches_its_neighbours(make_mesh, shape):
    mesh = make_mesh(shape)

    def kernel(x):
        shifted = [F.pad(x, (0, 0, 2 * by, -2 * by)) for by in (1, -3, 0, 4)]
        return sum(shifted).sin() + x.view(4, 2, 4).transpose(0, 2).reshape(8, 4)

    def split(shard, x):
        assert (shard.index("s"), shard.count("s")) == (dist.get_rank(), 4)
        assert (shard.index("..."), shard.count("...")) == (0, 1)
        groups = shard.group("s"), shard.group("...")
        assert [(group.rank(), group.size()) for group in groups] == [(dist.get_rank(), 4), (0, 1)]
        shifted = [shard.shift(x, "s", by) for by in (1, -3, 0, 4)]
        return sum(shifted).sin() + shard.all_to_all(x.T, "s").T

    wrapped = dr.wrap(kernel, "x[s _] -> [s _]; collective s", collective=split)
    for function in (wrapped, compiled(wrapped)):
        compare(function, kernel, mesh, (randn(8, 4), *[Shard(0)] * mesh.ndim))


@pytest.mark.distributed(world_size=2)
def test_all_to_all_of_unequal_blocks(mesh):
    def split(shard, x):
        with pytest.raises(dr.ShardingError, match="send all the rows"):
            shard.all_to_all(x, "s", [1, 1], [1, 1])
        lengths = [[1, 2], [2, 1]][shard.index("s")]
        return shard.all_to_all(x, "s", lengths, lengths)

    def kernel(x):
        return x[[0, 3, 4, 1, 2, 5]]

    wrapped = dr.wrap(kernel, "x[s] -> [s]; collective s", collective=split)
    compare(wrapped, kernel, mesh, (randn(6), Shard(0)), forward=["all_to_all"])
