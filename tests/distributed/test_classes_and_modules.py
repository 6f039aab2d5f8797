"""Rules on autograd.Function classes and on modules."""

import contextlib
import copy
import inspect
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed import parts
from tests.distributed.sequences import compare
from tests.distributed.support import FORMS, assert_same, collectives, in_form, randn, spread

pytestmark = pytest.mark.distributed(mesh_shape=(2,), mesh_dim_names=("tp",))
SCALE = "x[m n], w[n] -> [m n]"
MLP_RULE = "x[... _], up.weight[f _], down.weight[_ f] -> sum[... _]; keep up.weight, down.weight"


def new_scale():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            assert not isinstance(x, DTensor)
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad * w, (grad * x).sum(0)

    return Scale


@pytest.mark.parametrize("form", FORMS)
def test_call_sites_of_a_class_need_no_edit(mesh, form, monkeypatch):
    library = types.ModuleType("their_library")
    library.Scale = new_scale()
    library.scale = library.Scale.apply
    monkeypatch.setitem(sys.modules, library.__name__, library)
    dr.register(library.Scale, SCALE)
    arguments = (randn(5, 3), Shard(0)), (randn(3), Replicate())
    for call in (lambda x, w: library.Scale.apply(x, w), lambda x, w: library.scale(x, w)):
        sharded = in_form(call, form)
        counts = {"forward": [], "backward": []} if form == "eager" else {}
        for _ in range(2):
            compare(sharded, torch.mul, mesh, *arguments, **counts)
    x = randn(2, 3).requires_grad_()
    assert type(library.scale(x, randn(3)).grad_fn).__name__ == "ScaleBackward"


def test_a_class_with_setup_context_a_write_and_a_subclass(mesh):
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(x, seen, start=0):
            seen.add_(torch.arange(len(x), device=x.device) + start)
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos(), None, None

    class Other(Count):
        pass

    dr.register(Count, "x[m], seen[m] -> [m]; start += offset(m)", mutates=["seen"])
    seen = spread(torch.zeros(5), mesh, Replicate())
    compare(lambda x: Count.apply(x, seen), torch.sin, mesh, (randn(5), Shard(0)))
    assert_same(seen, torch.arange(5.0))
    assert Count in dr.rules() and Other not in dr.rules()
    assert (
        type(Other.apply(randn(2).requires_grad_(), randn(2)).grad_fn).__name__ == "OtherBackward"
    )


def test_a_new_rule_replaces_the_old_in_compiled_code_too(mesh):
    scale = new_scale()
    step = in_form(lambda x, w: scale.apply(x, w), "fullgraph")
    x, w = spread(randn(4, 4), mesh, Shard(0)), spread(randn(4), mesh, Replicate())
    for rule, placement in ((SCALE, Shard(0)), ("x[_ _], w[_] -> [_ _]", Replicate())):
        dr.register(scale, rule)
        assert step(x, w).placements == (placement,)


def test_a_class_under_local(mesh):
    scale = new_scale()
    dr.register(scale, SCALE)
    for subject in (scale, scale.apply):
        sharded = dr.local(subject, mesh, {"tp": "m"}, sum_gradients=[])
        parts.compare(sharded, torch.mul, mesh, (1, 4), [(randn(5, 3), 0), randn(3)], [0])


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=False)
        self.gain = nn.Parameter(torch.rand(4))
        self.register_buffer("shift", torch.rand(4))

    def forward(self, x):
        return self.down(self.up(x * self.gain + self.shift).tanh())


def sharded_mlp(mesh):
    reference = Mlp().to(mesh.device_type, torch.float64)
    module = copy.deepcopy(reference)
    module.up.weight = nn.Parameter(spread(reference.up.weight, mesh, Shard(0)))
    module.down.weight = nn.Parameter(spread(reference.down.weight, mesh, Shard(1)))
    return module, reference


def assert_same_gradients(module, reference, times=1):
    for found, due in zip(module.parameters(), reference.parameters(), strict=True):
        whole = found.grad.full_tensor() if isinstance(found.grad, DTensor) else found.grad
        torch.testing.assert_close(whole, due.grad * times)


@pytest.mark.parametrize("form", [*FORMS, "checkpointed"])
def test_a_module_takes_its_parameters_as_operands(mesh, form):
    module, reference = sharded_mlp(mesh)
    keys, seen = list(module.state_dict()), []
    assert dr.wrap(module, MLP_RULE) is module
    if form == "eager":
        module.register_forward_hook(lambda _, args, result: seen.append(result.placements))
    x = randn(5, 4).to(mesh.device_type)
    reference(x).sum().backward()
    step = (
        in_form(module, form)
        if form in FORMS
        else lambda x: checkpoint(module, x, use_reentrant=False)
    )
    for _ in range(2):
        with collectives() if form == "eager" else contextlib.nullcontext():
            result = step(spread(x, mesh, Replicate()))
        assert_same(result, reference(x))
        result.full_tensor().sum().backward()
    assert_same_gradients(module, reference, 2)
    assert seen == [(Partial(),)] * 2 * (form == "eager")
    assert list(module.state_dict()) == keys and type(module) is Mlp
    assert isinstance(module.up.weight, DTensor) and isinstance(module.gain, nn.Parameter)
    assert list(inspect.signature(module.forward).parameters) == ["x"]
    assert dr.explain(module, (spread(x, mesh, Shard(0)),)).choices == {"tp": "splits f"}


@pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
@pytest.mark.parametrize("order", ["rule first", "fsdp first"])
def test_a_module_under_local_and_fsdp(mesh, order):
    module, reference = sharded_mlp(mesh["tp"])
    module.gain = nn.Parameter(spread(reference.gain, mesh["tp"], Replicate()))
    if order == "fsdp first":
        fully_shard(module, mesh=mesh["dp"])
    dr.local(dr.wrap(module, MLP_RULE), mesh["tp"], {"tp": 0})
    if order == "rule first":
        fully_shard(module, mesh=mesh["dp"])
    x = randn(2, 5, 4).to(mesh.device_type)
    (reference(x).square().sum() / 2).backward()
    own = parts.part(x[mesh.get_local_rank("dp")], 0, (1, 4), mesh, 1)
    for _ in range(2):
        module(own).square().sum().backward()
    assert_same_gradients(module, reference, 2)


def test_a_new_rule_leaves_a_module_local(mesh, device):
    reference = nn.Linear(3, 2).to(device, torch.float64)
    module, x = dr.wrap(copy.deepcopy(reference), "input[m _] -> [m _]"), randn(5, 3).to(device)
    dr.wrap(dr.local(module, mesh, {0: 0}, sum_gradients=[0]), "input[t _] -> [t _]")
    module(parts.part(x, 0, (1, 4), mesh)).square().sum().backward()
    reference(x).square().sum().backward()
    torch.testing.assert_close(module.weight.grad, reference.weight.grad)


@pytest.mark.parametrize("form", FORMS)
def test_a_collective_function_finds_the_shards_in_the_module_or_takes_them(mesh, device, form):
    reference = nn.Linear(4, 3, bias=False).to(device, torch.float64)
    module, x = copy.deepcopy(reference), randn(5, 4).to(device)
    module.weight = nn.Parameter(spread(reference.weight.detach(), mesh, Shard(1)))
    for collective in (
        lambda shard, input: shard.all_reduce(input @ module.weight.T, "k"),
        lambda shard, input, weight: shard.all_reduce(input @ weight.T, "k"),
    ):
        dr.wrap(module, "input[_ k], weight[_ k] -> [_ _]; collective k", collective=collective)
        result = in_form(lambda x: module(x), form)(spread(x, mesh, Shard(1)))
        found = torch.autograd.grad(result.to_local().square().sum(), module.weight)
        due = torch.autograd.grad(reference(x).square().sum(), reference.weight)
        assert_same((result, found), (reference(x), due))


def test_a_module_keeps_the_cache_that_it_assigns(mesh):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("ramp", torch.zeros(0), persistent=False)

        def forward(self, x):
            if len(self.ramp) < x.shape[1]:
                self.ramp = torch.arange(x.shape[1], device=x.device)
            return x * self.ramp

    module, x = dr.wrap(Cached(), "x[m _] -> [m _]"), randn(4, 3)
    for _ in range(2):
        assert_same(module(spread(x, mesh, Shard(0))), x * torch.arange(3))
        assert module.ramp.tolist() == [0, 1, 2]


def test_an_inner_fsdp_unit_and_an_assigned_buffer_are_refused(mesh):
    module = dr.wrap(Mlp().to(mesh.device_type), MLP_RULE)
    fully_shard(module.up, mesh=mesh)
    with pytest.raises(dr.ShardingError, match="up is an FSDP unit of its own"):
        module(spread(randn(2, 4).float(), mesh, Shard(0)))

    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("top", torch.zeros(()))

        def forward(self, x):
            self.top = x.amax()
            return x

    tracker = dr.wrap(Tracker(), "x[m] -> [m]")
    with pytest.raises(dr.ShardingError, match=r"assigned to top.*mutates=\['top'\]"):
        tracker(spread(randn(4), mesh, Shard(0)))
    assert tracker.top == 0
    tracker(torch.ones(2))
    assert tracker.top == 1


def test_a_reentrant_checkpoint_inside_forward_cannot_bypass_the_rule(mesh):
    class Recomputing(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    module = dr.wrap(Recomputing(4, 4).to(mesh.device_type, torch.float64), "x[m _] -> [m _]")
    result = module(spread(randn(4, 4), mesh, Shard(0), grad=True))
    with pytest.raises(dr.ShardingError, match="checkpoint around it"):
        result.to_local().sum().backward()


def test_buffers_are_written_back_and_ints_rewritten(mesh):
    norm = nn.BatchNorm1d(6, dtype=torch.float64, device=mesh.device_type)
    norm.num_batches_tracked = None
    reference = copy.deepcopy(norm)
    rule = "input[_ c], weight[c], bias[c], running_mean[c], running_var[c] -> [_ c]"
    dr.wrap(norm, rule, mutates=["running_mean", "running_var"])
    compare(norm, reference, mesh, (randn(5, 6), Shard(1)))
    torch.testing.assert_close(norm.running_mean, reference.running_mean)

    groups = nn.GroupNorm(4, 8, dtype=torch.float64, device=mesh.device_type)
    reference = copy.deepcopy(groups)
    rule = "input[b (g k) _], weight[(g k)], bias[(g k)] -> [b (g k) _]; num_groups = size(g)"
    dr.wrap(groups, f"{rule}; whole k")
    for form in FORMS:
        compare(in_form(groups, form), reference, mesh, (randn(1, 8, 3), Shard(1)))
        assert groups.num_groups == 4


def test_tied_weights_a_sequential_and_a_rule_by_mode(mesh):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))
    layers[2].weight = layers[0].weight
    reference = copy.deepcopy(layers.to(mesh.device_type, torch.float64)).eval()
    dr.wrap(layers, lambda training: "input[m _], 0.weight[_ _] -> [m _]" + "; random" * training)
    x = randn(5, 4).to(mesh.device_type)
    assert layers(spread(x, mesh, Shard(0))).placements == (Shard(0),)
    layers.eval()(spread(x, mesh, Shard(0))).sum().full_tensor().backward()
    reference(x).sum().backward()
    assert_same_gradients(layers, reference)


def test_a_copy_computes_with_its_own_parameters(mesh):
    module = dr.local(dr.wrap(Mlp().to(mesh.device_type), MLP_RULE), mesh, {"tp": 0})
    x = torch.ones(2, 4, device=mesh.device_type)
    with torch.no_grad():
        for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            clone.down.weight.mul_(2)
            torch.testing.assert_close(clone(x), 2 * module(x))
            assert dr.rules()[clone] == dr.Rule(MLP_RULE)


def test_a_forward_that_another_library_has_patched_is_kept(mesh):
    module = nn.Linear(4, 4, dtype=torch.float64, device=mesh.device_type)
    module.forward = types.MethodType(lambda self, x: F.linear(x, self.weight).sin(), module)
    for rule in ("x[_ _] -> [_ _]", "x[m _], weight[n _] -> [m n]"):
        dr.wrap(module, rule)
    x = randn(3, 4).to(mesh.device_type)
    with collectives():
        result = module(spread(x, mesh, Shard(0)))
    assert_same(result, F.linear(x, module.weight).sin())
