"""Liger's own modules and functions on DTensors, against aten in float64."""

import pytest
import torch
import torch.nn.functional as F
from liger_kernel import transformers as liger
from liger_kernel.ops import LigerRMSNormFunction
from liger_kernel.transformers import functional
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_rules as dr
import dtensor_rules.contrib.liger
from dtensor_rules.contrib._signatures import Library
from tests.distributed.parts import part, summed
from tests.distributed.support import collectives, randn, spread
from tests.libraries.triton_on_cpu import BACKEND

pytestmark = pytest.mark.distributed(world_size=2, backend=BACKEND)
R = Replicate()
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False, "check_device": False}


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def check(mesh, sharded, reference, *arguments, forward=(), backward=()):
    """A tuple is a tensor and its placement, or None for a plain one. Returns the results."""
    for _ in range(2):
        wholes, shards = [], []
        for whole, placement in arguments:
            needs = whole.is_floating_point() and placement is not None
            wholes.append(whole.clone().requires_grad_(needs))
            narrow = whole.float() if whole.is_floating_point() else whole
            plain = narrow.to(mesh.device_type, copy=True)
            shards.append(
                plain if placement is None else spread(plain, mesh, placement, grad=needs)
            )
        with collectives(*forward):
            found = listed(sharded(*(t.clone() for t in shards)))
        due = listed(reference(*wholes))
        torch.testing.assert_close([t.full_tensor() for t in found], due, **CLOSE)
        ends = [i for i, t in enumerate(due) if t.requires_grad]
        seeds = [randn(*due[i].shape, seed=3 + i) for i in ends]
        placed = [
            spread(seed.float(), mesh, *(R if p.is_partial() else p for p in found[i].placements))
            for i, seed in zip(ends, seeds, strict=True)
        ]
        leaves = [i for i, t in enumerate(wholes) if t.requires_grad]
        with collectives(*backward):
            gradients = torch.autograd.grad(
                [found[i] for i in ends], [shards[i] for i in leaves], placed
            )
        expected = torch.autograd.grad([due[i] for i in ends], [wholes[i] for i in leaves], seeds)
        torch.testing.assert_close([t.full_tensor() for t in gradients], expected, **CLOSE)
    return found


def with_parameters(module, *names):
    def call(*args):
        count = len(args) - len(names)
        return torch.func.functional_call(
            module, dict(zip(names, args[count:], strict=True)), args[:count]
        )

    return call


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


@pytest.mark.parametrize(
    ("placement", "moves"), [(Shard(0), []), (Shard(1), []), (Shard(2), ["all_to_all"])]
)
def test_norms(mesh, placement, moves):
    x, weight, bias = (randn(2, 3, 8), placement), (randn(8), R), (randn(8, seed=1), R)
    counts = {"forward": moves, "backward": moves}
    check(mesh, with_parameters(liger.LigerRMSNorm(8), "weight"), rms_norm, x, weight, **counts)
    layer = with_parameters(liger.LigerLayerNorm(8, bias=True), "weight", "bias")
    reference = lambda x, w, b: F.layer_norm(x, (8,), w, b, 1e-6)  # noqa: E731
    check(mesh, layer, reference, x, weight, bias, **counts)
    added = with_parameters(liger.LigerFusedAddRMSNorm(8), "weight")
    residual = randn(2, 3, 8, seed=2), placement
    reference = lambda x, r, w: (rms_norm(x + r, w), x + r)  # noqa: E731
    check(mesh, added, reference, x, residual, weight, forward=moves * 2, backward=moves * 2)


def test_a_norm_with_an_offset_a_plain_weight_or_none(mesh, device):
    x = randn(5, 8), Shard(0)
    gemma = lambda x, w: functional.liger_rms_norm(x, w, 1e-6, 1.0, "gemma", False)  # noqa: E731
    check(mesh, gemma, lambda x, w: rms_norm(x, w + 1), x, (randn(8), R))
    bare = liger.LigerRMSNorm(8, elementwise_affine=False)
    check(mesh, bare, lambda x: F.rms_norm(x, (8,), None, 1e-6), x)
    module = liger.LigerRMSNorm(8).to(device)
    module(spread(x[0].float(), mesh, Shard(0))).full_tensor().sum().backward()
    torch.testing.assert_close(
        module.weight.grad, rms_norm(x[0], torch.ones(8).double()).sum(0), **CLOSE
    )


@pytest.mark.parametrize("placement", [Shard(0), Shard(1)])
def test_activations_and_softmax(mesh, placement):
    a, b = (randn(3, 7), placement), (randn(3, 7, seed=1), placement)
    check(mesh, functional.liger_swiglu, lambda a, b: F.silu(a) * b, a, b)
    check(mesh, functional.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, a, b)
    moves = ["all_to_all"] * (placement == Shard(1))
    check(mesh, liger.LigerSoftmax(), lambda x: x.softmax(-1), a, forward=moves, backward=moves)


def test_swiglu_of_a_partial_sum_reduces_it_first(mesh):
    a, b = (randn(4, 6), Partial()), (randn(4, 6, seed=1), Shard(1))
    reference = lambda a, b: F.silu(a) * b  # noqa: E731
    check(mesh, functional.liger_swiglu, reference, a, b, forward=["reduce_scatter"])


def rotated(q, k, cos, sin):
    def turn(x):
        first, second = x.chunk(2, -1)
        return x * cos[..., None, :, :] + torch.cat([-second, first], -1) * sin[..., None, :, :]

    return turn(q), turn(k)


@pytest.mark.parametrize(
    ("key_heads", "placements", "table"),
    [
        (2, (Shard(0), Shard(0)), (2, 5)),
        (2, (Shard(1), Shard(1)), (1, 5)),
        (2, (Shard(2), Shard(2)), (2, 5)),
        (2, (Shard(2), Shard(2)), (5,)),
        (1, (Shard(1), R), (1, 5)),
    ],
)
def test_rope(mesh, key_heads, placements, table):
    angles = randn(*table, 4).repeat(*[1] * len(table), 2)
    q, k = randn(2, 4, 5, 8), randn(2, key_heads, 5, 8, seed=1)
    tables = (angles.cos(), None), (angles.sin(), None)
    check(mesh, liger.liger_rotary_pos_emb, rotated, *zip((q, k), placements, strict=True), *tables)


TARGET = torch.tensor([-100, -100, -100, -100, 2, 0, 6])  # the first rank has only ignored ones
CLASS_WEIGHTS = torch.linspace(0.5, 2, 7)


def loss_of(
    logits, target, weight=None, reduction="mean", label_smoothing=0.0, lse_square_scale=0.0
):
    weight = None if weight is None else weight.double().cpu()
    loss = F.cross_entropy(
        logits, target, weight, reduction=reduction, label_smoothing=label_smoothing
    )
    z = lse_square_scale * logits.logsumexp(-1).square() * (target != -100)
    return loss + {"none": z, "sum": z.sum(), "mean": z.sum() / (target != -100).sum()}[reduction]


@pytest.mark.parametrize("target", [(TARGET, Shard(0)), (TARGET.flip(0).roll(2), None)])
@pytest.mark.parametrize(
    ("options", "forward"),
    [
        ({}, ["all_reduce"]),
        ({"reduction": "sum", "lse_square_scale": 0.1}, ["all_reduce"]),
        ({"reduction": "none", "label_smoothing": 0.1}, []),
        ({"weight": CLASS_WEIGHTS}, ["all_reduce"]),
        ({"weight": CLASS_WEIGHTS, "lse_square_scale": 0.1}, ["all_reduce"] * 2),
    ],
)
def test_both_cross_entropies_over_split_tokens(mesh, device, target, options, forward):
    options = {key: it.to(device) if torch.is_tensor(it) else it for key, it in options.items()}
    logits = randn(7, 7), Shard(0)
    reference = lambda *args: loss_of(*args, **options)  # noqa: E731
    check(mesh, liger.LigerCrossEntropyLoss(**options), reference, logits, target, forward=forward)
    renamed = {key.replace("weight", "ce_weight"): value for key, value in options.items()}
    fused = liger.LigerFusedLinearCrossEntropyLoss(**renamed)
    arguments = (randn(7, 4), R), (randn(7, 4, seed=1), Shard(0)), target, (randn(7), R)
    check(mesh, fused, lambda w, x, t, b: reference(x @ w.T + b, t), *arguments, forward=forward)


def test_a_split_vocabulary_is_traded_or_gathered(mesh):
    both = {"forward": ["all_to_all", "all_reduce"], "backward": ["all_to_all"]}
    check(
        mesh,
        liger.LigerCrossEntropyLoss(),
        loss_of,
        (randn(7, 7), Shard(1)),
        (TARGET, None),
        **both,
    )
    arguments = (randn(7, 4), Shard(0)), (randn(7, 4, seed=1), Shard(0)), (TARGET, None)
    both = {"forward": ["all_gather", "all_reduce"], "backward": ["reduce_scatter"]}
    fused = liger.LigerFusedLinearCrossEntropyLoss()
    check(mesh, fused, lambda w, x, t: loss_of(x @ w.T, t), *arguments, **both)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_further_results_of_a_loss_are_those_of_one_process(mesh, device, reduction, dtype):
    extras = dict.fromkeys(
        ["return_z_loss", "return_token_accuracy", "return_predicted_tokens"], True
    )
    loss = liger.LigerCrossEntropyLoss(lse_square_scale=0.1, reduction=reduction, **extras)
    logits, target = randn(7, 7).to(device, dtype), TARGET.to(device)
    logits[4, 2] = 5
    for target in (TARGET.to(device), torch.full((7,), -100, device=device)):
        found, due = loss(spread(logits, mesh, Shard(0)), target), loss(logits.clone(), target)
        wholes = {name: value.full_tensor() for name, value in vars(found).items()}
        torch.testing.assert_close(wholes, vars(due), equal_nan=True)


def test_a_tensor_parallel_mlp_keeps_its_dtensors(mesh, device):
    config = type("Config", (), {"hidden_size": 4, "intermediate_size": 6, "hidden_act": "silu"})
    mlp = liger.LigerSwiGLUMLP(config).to(device)
    x = randn(3, 4).float().to(device)
    due = mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
    for layer, dim in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
        layer.weight = nn.Parameter(spread(layer.weight, mesh, Shard(dim)))
    with collectives():
        result = mlp(spread(x, mesh, R))
    assert isinstance(result, DTensor)
    torch.testing.assert_close(result.full_tensor(), due)


def test_the_classes_run_on_plain_parts(mesh, device):
    x, weight = randn(5, 8).requires_grad_(), randn(8).requires_grad_()
    own, shared = part(x, 0, (1, 4), mesh).float(), weight.detach().to(device, torch.float32)
    norm = dr.local(LigerRMSNormFunction, mesh, {0: 0}, sum_gradients=[])
    norm(own, shared.requires_grad_(), 1e-6).square().sum().backward()
    rms_norm(x, weight).square().sum().backward()
    torch.testing.assert_close(summed(shared.grad, mesh), weight.grad, **CLOSE)


def test_another_signature_or_no_package_is_a_clear_error():
    name = "liger_kernel.ops:LigerGELUMulFunction"
    with pytest.raises(ImportError, match=r"do not fit liger-kernel.*takes \(a, b\).*==0.1"):
        Library("liger-kernel", "0.1").find(name, "a b c")
    with pytest.raises(ImportError, match="cannot be loaded"):
        Library("liger-kernel", "0.1").find(name + "2", "a b")
    with pytest.raises(ImportError, match="need no-such-kernels"):
        Library("no-such-kernels", "0.1").find("no_such_kernels:f", "a b")
