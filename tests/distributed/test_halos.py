"""halo on real ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dtensor_rules as dr
from tests import long_kernels as kernels
from tests.distributed.sequences import R, compare, conv_arguments, lay_out
from tests.distributed.support import Kernel, Traffic, assert_same, randn


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("length", [16, 13, 7, 5])
def test_a_halo_is_all_that_is_sent(mesh, length):
    """With 7 positions a halo comes from two ranks, and with 5 the last rank has none."""
    conv = dr.wrap(kernels.conv, kernels.CONV)
    conv.callee.forced_choices = ["s"]  # for so few positions, the channels are as cheap
    arguments = conv_arguments(length, Shard(2))
    for _ in range(2):
        with dr.strict():
            found = compare(
                conv,
                kernels.conv,
                mesh,
                *arguments,
                forward=["all_to_all"],
                backward=["all_to_all"],
            )
        assert found.placements == (Shard(2),)
    shards = lay_out(mesh, arguments)[1]
    with Traffic() as traffic:
        conv(*shards)
    busiest = torch.tensor(traffic.bytes, device=mesh.device_type)
    dist.all_reduce(busiest, dist.ReduceOp.MAX)
    assert busiest == dr.explain(conv, shards).bytes == 2 * 3 * 3 * 8


@pytest.mark.distributed(world_size=4)
def test_two_halos_bring_their_corners_and_widths_count_in_steps(make_mesh):
    mesh = make_mesh((2, 2))

    def conv(x, w):
        return F.conv2d(x, w, stride=(2, 1), padding=(2, 1)).tanh()

    wrapped = dr.wrap(conv, "x[_ _ (h 2) w], _1[_ _ _ _] -> [_ _ h w]; halo h(1, 1); halo w(1, 1)")
    for height in (16, 15):
        x, w = (randn(1, 2, height, 9), Shard(2), Shard(3)), (randn(3, 2, 5, 3), R, R)
        sent = ["all_to_all"] * 2
        compare(wrapped, conv, mesh, x, w, forward=sent, backward=sent)


@pytest.mark.distributed(world_size=4)
def test_a_replica_holds_its_halo_and_integers_travel_too(mesh):
    def masked(x, mask, ids, start=0, length=0):
        assert length == x.shape[0]
        same = (ids == F.pad(ids, (1, 0))[:-1]) & mask
        return x + F.pad(x, (1, 0))[:-1] * same * (start + torch.arange(length, device=x.device))

    rule = "x[s], mask[s], ids[s] -> [s]; halo s(1, 0); start += offset(s); length = size(s)"
    ids = torch.arange(22, dtype=torch.int16) // 3
    arguments = (randn(22), Shard(0)), (randn(22, seed=1) > -1, R), (ids, Shard(0)), 2, 22
    compare(dr.wrap(masked, rule), masked, mesh, *arguments, forward=["all_to_all"] * 2)


@pytest.mark.distributed(world_size=4)
def test_a_kernel_with_a_halo_may_write_its_result(mesh):
    def into(x, w, out):
        out.copy_(kernels.conv(x, w))

    rule = "x[b c s], w[c _], out[b c s] ->; halo s(3, 0)"
    op = Kernel("f(Tensor x, Tensor w, Tensor(a!) out) -> ()", into).op
    dr.register(op, rule)
    wholes, shards = lay_out(mesh, conv_arguments(30, Shard(2)), grad=False)
    for function in (op, dr.wrap(into, rule, mutates="out"), dr.wrap(into, rule)):
        out = torch.zeros_like(shards[0])
        function(*shards, out)
        assert_same(out, kernels.conv(*wholes))


@pytest.mark.distributed(world_size=2)
def test_a_position_is_drawn_for_once(mesh):
    def dropped(x):
        y = F.dropout(x)
        return y, F.pad(y, (0, 0, 1, 0))[:-1]

    wrapped = dr.wrap(dropped, "x[s _] -> [s _], [s _]; halo s(1, 0); random")
    own, shifted = wrapped(*lay_out(mesh, [(randn(10, 64), Shard(0))])[1])
    assert torch.equal(own.full_tensor()[:-1], shifted.full_tensor()[1:])


@pytest.mark.distributed(world_size=4)
def test_a_mesh_whose_ranks_do_not_rise_is_refused(mesh):
    falling = DeviceMesh(mesh.device_type, [3, 1, 2, 0])
    x = DTensor.from_local(randn(20, device=mesh.device_type), falling, [Shard(0)])
    with pytest.raises(dr.ShardingError, match=r"lambda.*ranks rise"):
        dr.wrap(lambda x: F.pad(x, (1, 0))[:-1], "x[s] -> [s]; halo s(1, 0)")(x)
