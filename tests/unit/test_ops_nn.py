import pytest
import torch

from dtensor_rules.nn import RMSNorm
from tests.op_comparison import upstream


@pytest.mark.parametrize("shape", [6, [6], (5, 6), torch.Size([3, 5, 6])], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_stands_in_for_torchs_module(shape, affine):
    ours = RMSNorm(shape, elementwise_affine=affine, dtype=torch.float64)
    stock = torch.nn.RMSNorm(shape, 1e-6, affine, dtype=torch.float64)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(3, 5, 6, dtype=torch.float64, requires_grad=True)

    def run(module):
        out = module(x)
        return out, torch.autograd.grad(out, [x, *module.parameters()], upstream(out))

    torch.testing.assert_close(run(ours), run(stock))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_eps_none_is_torchs_default(dtype):
    x = torch.randn(3, 8, dtype=dtype) * 1e-4
    torch.testing.assert_close(
        RMSNorm(8, None, dtype=dtype)(x), torch.nn.RMSNorm(8, dtype=dtype)(x)
    )


def test_initialises_after_construction_on_the_meta_device():
    module = RMSNorm(4, device="meta").to_empty(device="cpu")
    module.reset_parameters()
    assert torch.equal(module.weight, torch.ones(4))


def test_wrong_shapes():
    with pytest.raises(RuntimeError, match=r"x has shape \[3, 2\].*normalized_shape, \[2, 3\]"):
        RMSNorm((2, 3), elementwise_affine=False)(torch.ones(3, 2))
    with pytest.raises(ValueError, match="normalized_shape is empty"):
        RMSNorm(())
