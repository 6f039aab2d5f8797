"""A plain operand of a fused op gets the gradient of one process, as a plain tensor."""

import pytest
import torch
from torch.distributed.tensor import Shard

import dtensor_rules as dr
from tests.distributed.support import assert_same, in_form, spread
from tests.op_comparison import as_list, differentiate, upstream
from tests.op_table import BY_NAME, Sample

pytestmark = pytest.mark.distributed(mesh_shape=(2, 2))
S0, S1, S2 = Shard(0), Shard(1), Shard(2)
ROWS = (3, 5, 8)


@pytest.mark.parametrize(
    ("name", "sample", "placements", "form"),
    [
        ("rms_norm", Sample(ROWS, (8,)), [S0, S1], "eager"),
        ("rms_norm", Sample(ROWS, (8,)), [S0, S2], "fullgraph"),
        ("add_rms_norm", Sample(ROWS, ROWS, (8,)), [S1, S2], "eager"),
        ("rope", Sample(ROWS, (5, 4), (5, 4)), [S0, S1], "eager"),
        ("rope", Sample(ROWS, (5, 4), (5, 4), rotary_dim=4), [S0, S1], "fullgraph"),
    ],
)
def test_gradients(name, sample, placements, form, mesh, device):
    op, tensors = BY_NAME[name], sample.tensors(torch.float64, device)
    expected = differentiate(op.reference, tensors, sample.kwargs, upstream)[-len(tensors) :]
    function = in_form(op.function, form)
    for _ in range(2):
        leaves = [
            spread(t, mesh, *placements, grad=True)
            if t.shape == ROWS
            else t.clone().requires_grad_()
            for t in tensors
        ]
        results = as_list(function(*leaves, **sample.kwargs))
        torch.autograd.backward(results, [spread(upstream(r), mesh, *placements) for r in results])
        for leaf, due in zip(leaves, expected, strict=True):
            if leaf.shape == ROWS:
                assert_same(leaf.grad, due)
            else:
                assert type(leaf.grad) is torch.Tensor
                torch.testing.assert_close(leaf.grad, due)


def test_an_optimizer_steps_the_norm_module(mesh, device):
    x = torch.randn(ROWS, device=device)
    ours, stock = dr.nn.RMSNorm(8, device=device), torch.nn.RMSNorm(8, 1e-6, device=device)
    ours(spread(x, mesh, S0, S1)).full_tensor().square().sum().backward()
    stock(x).square().sum().backward()
    torch.optim.SGD([ours.weight, stock.weight], lr=0.01).step()
    torch.testing.assert_close(ours.weight, stock.weight)
