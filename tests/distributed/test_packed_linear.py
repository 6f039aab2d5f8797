"""PackedColwiseParallel against the same MLP on one process."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_rules import ops
from dtensor_rules.nn import PackedColwiseParallel
from tests.distributed.packed import Mlp, adamw, parallel, step, trained
from tests.distributed.support import assert_same, collectives, randn, spread

pytestmark = pytest.mark.distributed(world_size=4)


def output_and_gradients(model, x):
    out = model(x)
    return out, *torch.autograd.grad(out.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    ("tokens", "exchanged"),
    [((), [6]), ((0,), [0]), ((2, 2), [4 * 6]), ((3, 5), [6, 6 * 6])],
    ids=["one token", "no token", "the output moves", "bias and weight move"],
)
def test_each_pass_exchanges_the_smaller_tensor(local, tokens, exchanged, mesh, device):
    model = parallel(Mlp(), mesh, use_local_output=local)
    x = randn(*tokens, 6, device=device).requires_grad_()
    kinds = ["all_to_all"] * len(exchanged) + ["all_reduce"]
    with collectives(*kinds) as forward:
        out = model(x) + 0
    with collectives(*kinds) as backward:
        grads = torch.autograd.grad(out.square().sum(), [x, *model.parameters()])
    assert sorted(forward.sizes) == sorted(backward.sizes) == sorted([*exchanged, x.numel()])
    expected = output_and_gradients(Mlp().to(device), x)
    torch.testing.assert_close((out, grads[0]), expected[:2])
    assert_same(grads[1:], expected[2:])


@pytest.mark.parametrize("ranks", [[2], [1, 3], [0, 1, 3]], ids=str)
def test_meshes_of_other_sizes(ranks, device):
    mesh = DeviceMesh(device.type, ranks)
    if mesh.get_coordinate() is not None:
        for tokens in (2, 9):
            x = randn(tokens, 6, device=device).requires_grad_()
            found = output_and_gradients(parallel(Mlp(), mesh), x)
            expected = output_and_gradients(Mlp().to(device), x)
            torch.testing.assert_close(found[:2], expected[:2])
            assert_same(found[2:], expected[2:])


@pytest.mark.parametrize("tokens", [4, 8])
def test_the_output_is_a_true_dtensor_on_which_swiglu_sends_nothing(tokens, mesh, device):
    whole = Mlp().to(device).gate_up
    linear = parallel(Mlp(), mesh, input_layouts=Shard(0), use_local_output=False).gate_up
    x = randn(tokens, 6, device=device).requires_grad_()
    rows = spread(x, mesh, Shard(0), grad=True)
    out = linear(rows.to_local())
    with collectives():
        ops.swiglu_packed(out)
    assert_same(out, whole(x))
    found = torch.autograd.grad(out.full_tensor().sin().sum(), [rows, *linear.parameters()])
    assert_same(found, torch.autograd.grad(whole(x).sin().sum(), [x, *whole.parameters()]))


def test_compiled(mesh, device):
    torch.compiler.reset()
    whole, model = Mlp().to(device), parallel(Mlp(), mesh, use_local_output=False)
    for each in (whole, torch.compile(model, backend="aot_eager", fullgraph=True)):
        optimizer = adamw(each)
        for tokens in [(15,), (4,), (5,)]:
            step(each, optimizer, tokens)
    assert_same(list(model.parameters()), list(whole.parameters()))


@pytest.mark.parametrize(("dim", "bias"), [(0, True), (1, False)])
def test_under_fsdp(dim, bias, make_mesh, device):
    mesh = make_mesh((2, 2), ("dp", "tp"))
    model = parallel(Mlp(bias=bias), mesh["tp"])
    fully_shard(model.gate_up, mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(dim))
    trained(fully_shard(model, mesh=mesh["dp"]))
    whole, _ = trained(Mlp(bias=bias).to(device))
    assert_same(list(model.parameters()), list(whole.parameters()))


def test_a_copy_uses_its_own_weights_in_whatever_placement(mesh, device):
    model, other = copy.deepcopy(parallel(Mlp(), mesh)), Mlp(seed=1).to(device)
    state = {name: spread(t, mesh, Replicate()) for name, t in other.gate_up.state_dict().items()}
    model.gate_up.load_state_dict(state, assign=True)
    other.down = Mlp().down.to(device)
    x = randn(3, 6, device=device)
    torch.testing.assert_close(model(x), other(x))


def test_modules_that_do_not_fit(mesh):
    with pytest.raises(TypeError, match="the module is a Embedding"):
        parallelize_module(torch.nn.Embedding(8, 8), mesh, PackedColwiseParallel())
    with pytest.raises(ValueError, match="multiple of 8"):
        parallelize_module(torch.nn.Linear(8, 12), mesh, PackedColwiseParallel())
