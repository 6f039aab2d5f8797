"""PackedColwiseParallel against the same MLP on one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from dtensor_rules import ops
from dtensor_rules.nn import PackedColwiseParallel
from tests.distributed.support import assert_same, collectives, randn

pytestmark = pytest.mark.distributed(world_size=4)


class Mlp(torch.nn.Module):
    def __init__(self, seed=0, bias=True):
        super().__init__()
        torch.manual_seed(seed)
        self.gate_up = torch.nn.Linear(6, 16, bias, dtype=torch.float64)
        self.down = torch.nn.Linear(8, 6, bias, dtype=torch.float64)

    def forward(self, x):
        return self.down(ops.swiglu_packed(self.gate_up(x)))


def parallel(model, mesh, **options):
    plan = {"gate_up": PackedColwiseParallel(**options), "down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def train(model, x):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("local", [False, True])
def test_one_sum_in_each_pass(local, mesh, device):
    whole, model = Mlp().to(device), parallel(Mlp(), mesh, use_local_output=local)
    x = randn(3, 5, 6, device=device).requires_grad_()
    expected = whole(x)
    expected_grads = torch.autograd.grad(expected.square().sum(), [x, *whole.parameters()])
    with collectives("all_reduce"):
        out = model(x)
    with collectives("all_reduce"):
        grads = torch.autograd.grad(out.square().sum(), [x, *model.parameters()])
    torch.testing.assert_close([out, grads[0]], [expected, expected_grads[0]])
    assert_same(grads[1:], expected_grads[1:])


def test_compiled(mesh, device):
    x = randn(3, 5, 6, device=device)
    model = parallel(Mlp(), mesh, use_local_output=False)
    train(torch.compile(model, backend="aot_eager", fullgraph=True), x)
    assert_same(list(model.parameters()), list(train(Mlp().to(device), x).parameters()))


def test_checkpoints_hold_the_halves_in_order(mesh, make_mesh, device, shared_tmp_path):
    x = randn(3, 5, 6, device=device)
    dcp.save(train(parallel(Mlp(), mesh), x).state_dict(), checkpoint_id=shared_tmp_path)
    expected = train(Mlp().to(device), x)(x)
    pairs = make_mesh((2, 2), ("dp", "tp"))["tp"]
    for model in (Mlp(seed=1).to(device), parallel(Mlp(seed=1), pairs)):
        state = model.state_dict()
        dcp.load(state, checkpoint_id=shared_tmp_path)
        model.load_state_dict(state)
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("dim", [0, 1])
def test_under_fsdp(dim, make_mesh, device):
    mesh, x = make_mesh((2, 2), ("dp", "tp")), randn(3, 5, 6, device=device)
    model = parallel(Mlp(bias=False), mesh["tp"])
    fully_shard(model.gate_up, mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(dim))
    train(fully_shard(model, mesh=mesh["dp"]), x)
    whole = train(Mlp(bias=False).to(device), x)
    torch.testing.assert_close(model(x), whole(x))
    if dim == 0:
        with pytest.raises(RuntimeError, match=r"gate_up\.weight again.*Shard\(1\)"):
            model.state_dict()
    else:
        assert_same(model.state_dict()["gate_up.weight"], whole.gate_up.weight)


def test_modules_that_do_not_fit(mesh):
    with pytest.raises(TypeError, match="the module is a Embedding"):
        parallelize_module(torch.nn.Embedding(8, 8), mesh, PackedColwiseParallel())
    with pytest.raises(ValueError, match="multiple of 8"):
        parallelize_module(torch.nn.Linear(8, 12), mesh, PackedColwiseParallel())
