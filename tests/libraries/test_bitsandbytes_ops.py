"""The quantisers and the 4-bit product on DTensors, against one process and float64 products."""

import copy

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed.checkpoint as dcp
from bitsandbytes import functional as F
from torch import nn
from torch.distributed.tensor import Partial, Shard

import dtensor_rules as dr
from dtensor_rules.contrib.bitsandbytes import shard_linear4bit
from tests.distributed.support import Traffic, assert_same, collectives, spread
from tests.libraries.bitsandbytes_support import EXACT, OPS, S0, S1, R, floats, four, two

pytestmark = pytest.mark.usefixtures("uncompiled")


@two
@pytest.mark.parametrize(
    ("shape", "placement", "stays_in"),
    [
        ((6, 128), S0, [8, 4]),
        ((6, 128), S1, [8, 4]),
        ((5, 64), S0, [8]),
        ((8, 48), S0, [8, 4]),
        ((2, 4, 32), S1, [8, 4]),
        ((255,), S0, [8]),
        ((6, 48), S0, []),
        ((6, 64), S1, []),
        ((5, 128), S0, []),
        ((7, 11), S1, []),
        ((6, 128), Partial(), []),
    ],
    ids=str,
)
def test_quantisers_equal_one_process(mesh, device, shape, placement, stays_in):
    pairs = [(F.quantize_blockwise, F.dequantize_blockwise), (F.quantize_4bit, F.dequantize_4bit)]
    for seed, (quantize, dequantize) in enumerate(pairs * 2):
        whole = floats(*shape, seed=seed, device=device).mul(64).round()
        expected, expected_state = quantize(whole, blocksize=64)
        with Traffic() as traffic:
            found, state = quantize(spread(whole, mesh, placement), blocksize=64)
            restored = dequantize(found, state)
        if (8 if quantize is F.quantize_blockwise else 4) in stays_in:
            assert (traffic.kinds, restored.placements) == ([], (placement,))
        assert_same([found, state.absmax], [expected, expected_state.absmax], **EXACT)
        assert_same(restored, dequantize(expected, expected_state), **EXACT)


@two
@pytest.mark.parametrize(
    ("shape", "placement", "kinds"),
    [((64, 128), S0, ["all_reduce"]), ((6, 128), S1, ["all_gather"]), ((6, 128), S0, None)],
    ids=str,
)
def test_nested_blockwise_sends_only_to_quantise(mesh, device, shape, placement, kinds):
    for seed in range(2):
        # The sum of whole numbers does not depend on their order.
        whole = floats(*shape, seed=seed, device=device).mul(64).round()
        expected = F.quantize_blockwise(whole, blocksize=64, nested=True)
        with Traffic() if kinds is None else collectives(*kinds):
            found = F.quantize_blockwise(spread(whole, mesh, placement), blocksize=64, nested=True)
        with collectives():
            restored = F.dequantize_blockwise(*found)
        assert restored.placements == (placement,)
        assert_same(restored, F.dequantize_blockwise(*expected), **EXACT)


# The 4-bit product


def check_product(product, weight, bias, mesh, placements, device):
    """`weight` is dequantised. `product(x)` is called with and without gradients, twice."""
    for_x = [Shard(2) if it == S1 else R for it in placements]
    for_y = [{S0: Shard(2), S1: Partial(), R: R}[it] for it in placements]
    for seed in range(2):
        x = floats(2, 3, weight.shape[1], seed=seed, device=device)
        grad = floats(2, 3, weight.shape[0], seed=seed + 5, device=device)
        leaves = [
            x.double().requires_grad_(),
            bias.full_tensor().detach().double().requires_grad_(),
        ]
        expected = nn.functional.linear(leaves[0], weight.double(), leaves[1])
        gradients = torch.autograd.grad(expected, leaves, grad.double())
        x = spread(x, mesh, *for_x, grad=True)
        grad = spread(grad, mesh, *[R if it == Partial() else it for it in for_y])
        with collectives():
            y = product(x)
            found = torch.autograd.grad(y, [x, bias], grad)
            with torch.no_grad():
                inferred = product(x)
        assert y.placements == inferred.placements == tuple(for_y)
        due = [it.float() for it in (expected, expected, *gradients)]
        assert_same([y, inferred, *found], due, rtol=1e-5, atol=1e-4)


def check_matmul(mesh, device, shape, placements, **settings):
    weight = floats(*shape, device=device)
    with collectives(*["all_gather"] * len(placements) * settings.get("compress_statistics", 0)):
        packed, state = F.quantize_4bit(spread(weight, mesh, *placements), **settings)
    restored = F.dequantize_4bit(*F.quantize_4bit(weight, **settings))
    assert_same(F.dequantize_4bit(packed, state), restored, **EXACT)
    by_rows = [it if it == S0 else R for it in placements]
    bias = spread(floats(shape[0], device=device), mesh, *by_rows, grad=True)
    check_product(
        lambda x: bnb.matmul_4bit(x, packed, state, bias=bias),
        restored,
        bias,
        mesh,
        placements,
        device,
    )


@two
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "placement", "settings"),
    [
        ((80, 256), S0, {"quant_type": "nf4"}),
        ((80, 256), S1, {"quant_type": "nf4"}),
        ((8, 48), S0, {}),
        ((2, 128), S1, {}),
        ((7, 64), S1, {"blocksize": 32, "quant_storage": torch.float32}),
    ],
    ids=str,
)
def test_the_product_sends_nothing(mesh, device, shape, placement, settings, nested):
    check_matmul(mesh, device, shape, [placement], compress_statistics=nested, **settings)


@four
@pytest.mark.parametrize("placements", [(S0, S1), (S1, S0), (S0, S0), (S1, S1)], ids=str)
def test_the_product_on_two_mesh_dims(mesh, device, placements):
    check_matmul(mesh, device, (8, 256), placements)
    check_matmul(mesh, device, (8, 256), placements, compress_statistics=True)


@four
def test_two_mesh_dims_that_split_the_columns(mesh, device):
    whole = floats(4, 256, device=device)
    assert_same(F.quantize_4bit(spread(whole, mesh, S1, S1))[0], F.quantize_4bit(whole)[0], **EXACT)
    found = F.quantize_blockwise(spread(whole, mesh, S1, S1), blocksize=64)
    expected = F.quantize_blockwise(whole, blocksize=64)
    assert_same(found[1].absmax, expected[1].absmax, **EXACT)
    assert_same(F.dequantize_blockwise(*found), F.dequantize_blockwise(*expected), **EXACT)


@two
@pytest.mark.parametrize(("placement", "result"), [(S0, S1), (S1, Partial())], ids=str)
def test_the_op_with_nested_statistics(mesh, device, placement, result):
    weight, x = floats(80, 256, device=device), floats(3, 256, device=device)
    packed, state = F.quantize_4bit(spread(weight, mesh, placement), compress_statistics=True)
    nested = {"absmax_8bit": state.absmax, "absmax_code": state.state2.code}
    restored = F.dequantize_4bit(*F.quantize_4bit(weight, compress_statistics=True))
    A = spread(x, mesh, R if placement == S0 else S1)
    with collectives():
        y = OPS.gemm_4bit(
            A,
            packed,
            [80, 256],
            state.state2.absmax,
            64,
            "fp4",
            **nested,
            absmax_offset=state.offset,
        )
    assert y.placements == (result,)
    assert_same(y, (x.double() @ restored.double().T).float(), rtol=1e-5, atol=1e-4)


@two
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_linear4bit(mesh, device, placement, nested):
    linear = bnb.nn.Linear4bit(256, 80, compress_statistics=nested, quant_type="nf4")
    with pytest.raises(dr.ShardingError, match=r"Call linear.to\(device\) first"):
        shard_linear4bit(linear, mesh, [placement])
    linear = linear.to(device)
    restored = F.dequantize_4bit(linear.weight.data, linear.weight.quant_state)
    shard_linear4bit(linear, mesh, [placement])
    assert linear.weight.to_local().numel() == 80 * 256 // 4
    check_product(linear.eval(), restored, linear.bias, mesh, [placement], device)


@two
def test_linear4bit_with_another_compute_dtype(mesh, device):
    single = bnb.nn.Linear4bit(256, 16, compute_dtype=torch.bfloat16).to(device)
    shard_linear4bit(linear := copy.deepcopy(single), mesh, [S0])
    for seed in range(2):
        x = floats(3, 256, seed=seed, dtype=torch.bfloat16, device=device)
        assert_same(linear(spread(x, mesh, R)), single(x))


@two
@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_a_checkpoint_of_linear4bit(mesh, device, placement, shared_tmp_path):
    source, target, other = (
        bnb.nn.Linear4bit(256, 16, compress_statistics=False).to(device) for _ in range(3)
    )
    restored = F.dequantize_4bit(source.weight.data, source.weight.quant_state)
    for linear, it in [(source, placement), (target, placement), (other, Shard(1 - placement.dim))]:
        shard_linear4bit(linear, mesh, [it])
    dcp.save(source.state_dict(), checkpoint_id=shared_tmp_path)
    dcp.load(state := target.state_dict(), checkpoint_id=shared_tmp_path)
    target.load_state_dict(state, strict=False)
    check_product(target, restored, target.bias, mesh, [placement], device)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(other.state_dict(), checkpoint_id=shared_tmp_path)


def samples():
    x, code = floats(4, 256), F.create_dynamic_map()
    codes, absmax = OPS.quantize_blockwise(x, code, 64)
    packed, scales = OPS.quantize_4bit(x, 64, "nf4", torch.uint8)
    moments = floats(5, 3, seed=2), floats(5, 3, seed=3).abs()
    step = None, 0.0, 0.0, 0.9, 0.99, 0.0, 0.0, 1e-8, 0.1, 2, 0.01, 1.0
    return {
        "quantize_blockwise": (x, code, 64),
        "dequantize_blockwise": (codes, absmax, code, 64, torch.float32),
        "quantize_4bit": (x, 64, "nf4", torch.uint8),
        "dequantize_4bit": (packed, scales, 64, "nf4", [4, 256], torch.float32),
        "gemm_4bit": (floats(4, 256, seed=1), packed, [4, 256], scales, 64, "nf4", floats(4)),
        "optimizer_update_32bit": ("adam", floats(5, 3), floats(5, 3, seed=1), *moments, *step),
    }


@pytest.mark.parametrize("name", samples())
def test_verify_accepts_the_rule(name):
    op = getattr(OPS, name).default
    assert op in dr.rules()
    fixed = ["code"] if name.endswith("blockwise") else []
    dr.verify(op, samples()[name], gradients=False, fixed=fixed)
