"""bounds and index on real ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Shard

import dtensor_rules as dr
from tests import long_kernels as kernels
from tests.distributed.sequences import R, compare, conv_arguments, lay_out
from tests.distributed.support import Traffic, randn, spread

SEGMENTS = [[0, 13], [0, 0, 4, 4, 5, 13, 13], [0, 1, 12, 13], [0, 8, 12, 13]]


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("bounds", SEGMENTS)
def test_packed_convolution_and_attention(mesh, bounds):
    cu = torch.tensor(bounds, dtype=torch.int32)
    conv = dr.wrap(kernels.packed_conv, f"{kernels.PACKED_CONV}; whole b, c")
    compare(
        conv, kernels.packed_conv, mesh, *conv_arguments(13, Shard(2)), cu, forward=["all_to_all"]
    )
    q, k, v = ((randn(13, 1, 2, seed=i), Shard(0)) for i in range(3))
    for window, width in ((1 << 30, "all"), (2, "2")):
        attention = dr.wrap(kernels.attention, kernels.ATTENTION.replace("all", width))
        sent = ["all_to_all"] * 2
        arguments = q, k, v, cu, cu, window
        compare(attention, kernels.attention, mesh, *arguments, forward=sent, backward=sent)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("linear", ["", kernels.LINEAR])
@pytest.mark.parametrize("per", ["", " per cu"])
def test_packed_recurrences(mesh, per, linear):
    wrapped = dr.wrap(kernels.packed_delta, kernels.PACKED_DELTA + per + linear)
    wrapped.callee.forced_choices = ["s"]
    q, k, v = ((randn(13, 1, size, seed=i), Shard(0)) for i, size in enumerate((2, 2, 3)))
    sizes = set()
    for bounds in SEGMENTS:
        for state in ((randn(len(bounds) - 1, 1, 2, 3), R), None):
            arguments = q, k, v, state, torch.tensor(bounds)
            with dr.strict():
                compare(wrapped, kernels.packed_delta, mesh, *arguments)
        with Traffic() as traffic:
            wrapped(*lay_out(mesh, arguments)[1])
        sizes.add(traffic.bytes)
    assert (len(sizes) == 1) == bool(per)


@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("other", ["size", "-1"])
@pytest.mark.parametrize("count", [8, 7, 3])
def test_experts(mesh, count, other):
    wrapped = dr.wrap(kernels.experts, kernels.EXPERTS.replace("else size", f"else {other}"))
    x, gate, w = (randn(9, 4), R), (randn(9, 2), R), (randn(count, 4, 5), Shard(0))
    spread_out = torch.arange(18).view(9, 2) * 5 % (count + 2) - 1  # -1 and `count` name nobody
    for ids in (spread_out, torch.zeros(9, 2, dtype=torch.int32)):
        found = compare(
            wrapped, kernels.experts, mesh, x, (ids, R), gate, w, forward=[] if count > 3 else None
        )
        assert found.placements == (Partial(),) or count == 3


@pytest.mark.distributed(world_size=2)
def test_what_a_kernel_gets_for_bounds_and_indices(mesh):
    seen = []

    def note(x, cu, ids):
        seen.append((cu.tolist(), ids.tolist(), cu.dtype))
        return x * 2

    rule = "x[s] -> [s]; cu = bounds(s); ids = index(s) else size; plain cu, ids"
    cu, ids = torch.tensor([0, 2, 6, 7], dtype=torch.int32), torch.tensor([0, 3, 4, 6, 7, 9, -1])
    dr.wrap(note, rule)(spread(randn(7), mesh, Shard(0)), cu, ids)
    due = [([0, 2, 4, 4], [0, 3, 4, 4, 4, 9, -1]), ([0, 0, 2, 3], [3, 3, 0, 2, 3, 9, -1])]
    assert seen == [(*due[dist.get_rank()], torch.int32)]
    assert cu.tolist() == [0, 2, 6, 7]
