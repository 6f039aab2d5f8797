import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import dtensor_rules as dr
from custom_op import bias_silu


def samples(device="cpu"):
    torch.manual_seed(0)
    shapes = (5, 6), (6,)
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def test_matches_aten():
    x, bias = samples()
    torch.testing.assert_close(bias_silu(x, bias), torch.nn.functional.silu(x + bias))
    torch.autograd.gradcheck(bias_silu, (x, bias))


def test_is_registered_rightly():
    assert dr.diagnose("custom_op::bias_silu", samples()) == []


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("placements", [(Shard(0), Replicate()), (Shard(1), Shard(0))])
def test_sharded(mesh, device, placements):
    whole = samples(device)
    pairs = zip(whole, placements, strict=True)
    sharded = [distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in pairs]
    with CommDebugMode() as collectives:
        result = bias_silu(*sharded)
    assert collectives.get_total_counts() == 0
    expected = torch.nn.functional.silu(whole[0] + whole[1])
    torch.testing.assert_close(result.full_tensor(), expected)

    result.square().sum().backward()
    expected.square().sum().backward()
    for ours, theirs in zip(sharded, whole, strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
