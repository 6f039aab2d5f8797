"""bitsandbytes on DTensors, against bitsandbytes in one process and float64 products."""

import copy
import io

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from bitsandbytes import functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_rules as dr
from dtensor_rules.contrib.bitsandbytes import shard_linear4bit
from tests.distributed.support import Traffic, assert_same, collectives, randn, shard_of, spread

OPS = torch.ops.bitsandbytes
R, S0, S1 = Replicate(), Shard(0), Shard(1)
EXACT = {"rtol": 0, "atol": 0}
two = pytest.mark.distributed(world_size=2)
four = pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))


@pytest.fixture(autouse=True)
def _uncompiled():
    """Some fallback kernels of bitsandbytes compile themselves for every shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def floats(*shape, seed=0, dtype=torch.float32, device=None):
    """Of a scale that varies within a block's reach, so that a neighbour's scale is wrong."""
    values = randn(*shape, seed=seed)
    scales = 1 + torch.arange(values.numel()).view(shape) // 50 % 7
    return (values * scales / 4).to(device, dtype)


# Optimizers


def model_of(shapes, device, mesh=None, placements=None, dtype=torch.float32):
    model = nn.Module()
    for i, shape in enumerate(shapes):
        value = floats(*shape, dtype=dtype, device=device)
        value = spread(value, mesh, *placements) if placements else value
        model.register_parameter(f"p{i}", nn.Parameter(value))
    return fully_shard(model, mesh=mesh) if mesh is not None and not placements else model


def train(optimizer, seeds):
    """Gives every parameter the gradients that any other run gets. No step may send."""
    for seed in seeds:
        for p in optimizer.param_groups[0]["params"]:
            grad = floats(*p.shape, seed=seed, dtype=p.dtype, device=p.device)
            p.grad = spread(grad, p.device_mesh, *p.placements) if isinstance(p, DTensor) else grad
        with collectives():
            optimizer.step()
        optimizer.zero_grad()
    return optimizer


def moment(state, i):
    """The values that an 8-bit moment stands for."""
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    codes = whole[f"state{i}"]
    scales = whole.get(f"scales{i}")
    run = 256 if scales is None else codes.numel() // scales.numel()
    scales = (whole[f"absmax{i}"] if scales is None else scales).repeat_interleave(run)
    return whole[f"qmap{i}"][codes.long()] * scales[: codes.numel()].view(codes.shape)


# Even, uneven, with an empty shard, flat, small, and with blocks that span rows and dims.
ALIGNED = [(16, 256), (17, 256), (1, 4096), (4096,), (5, 3), (1,), (64, 96), (32, 16, 3, 3)]
UNALIGNED = [(45, 96), (4099,), (67, 63), (1, 4100)]


@two
@pytest.mark.parametrize(
    ("name", "settings", "dtype"),
    [
        ("Adam8bit", {}, torch.float32),
        ("AdamW8bit", {}, torch.bfloat16),
        ("Adam32bit", {}, torch.bfloat16),
        ("AdamW", {}, torch.float32),
        ("Lion8bit", {}, torch.float32),
        ("RMSprop8bit", {}, torch.float32),
        ("Adagrad", {}, torch.float32),
        ("SGD8bit", {"momentum": 0.9}, torch.float32),
    ],
)
def test_shards_of_whole_blocks_step_as_one_process(mesh, device, name, settings, dtype):
    models = model_of(ALIGNED, device, mesh, dtype=dtype), model_of(ALIGNED, device, dtype=dtype)
    found, expected = (
        [*it.parameters(), nn.Parameter(floats(4100, device=device))] for it in models
    )
    sharded, single = (
        train(getattr(bnb.optim, name)(it, lr=0.01, **settings), [1, 2, 3])
        for it in (found, expected)
    )
    assert torch.equal(found.pop(), expected.pop())
    assert_same(found, expected, **EXACT)
    for p, whole in zip(found, expected, strict=True):
        state = sharded.state[p]
        assert state["step"] == 3
        assert state["state1"].placements == p.placements
        assert_same(state["state1"], single.state[whole]["state1"], **EXACT)


@two
def test_other_shards_step_as_parameters_of_their_own(mesh, device):
    found = list(model_of(UNALIGNED, device, mesh).parameters())
    train(bnb.optim.AdamW8bit(found, lr=0.01), [1, 2, 3])
    for p in found:
        own = nn.Parameter(shard_of(floats(*p.shape, device=device), mesh, [S0]).clone())
        single = bnb.optim.AdamW8bit([own], lr=0.01, min_8bit_size=1)
        for seed in [1, 2, 3] if own.numel() else []:
            own.grad = shard_of(floats(*p.shape, seed=seed, device=device), mesh, [S0])
            single.step()
        assert torch.equal(p.to_local(), own)


@two
@pytest.mark.parametrize("name", ["Adam8bit", "Adam32bit"])
@pytest.mark.parametrize(("placement", "kind"), [(R, "all_reduce"), (S1, "reduce_scatter")])
def test_partial_gradients_are_reduced_once(mesh, device, name, placement, kind):
    found = nn.Parameter(spread(floats(8, 512, device=device), mesh, placement))
    expected = nn.Parameter(floats(8, 512, device=device))
    sharded, single = (getattr(bnb.optim, name)([p]) for p in (found, expected))
    for seed in (1, 2):
        expected.grad = floats(8, 512, seed=seed, device=device).mul(8).round()
        found.grad = spread(expected.grad, mesh, Partial())
        with collectives(kind):
            sharded.step()
        single.step()
        assert_same([found, found.grad], [expected, expected.grad], **EXACT)


@four
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit"])
@pytest.mark.parametrize("tensor_parallel", [False, True], ids=["hsdp", "fsdp_tp"])
def test_training_on_two_mesh_dims(mesh, device, name, tensor_parallel, shared_tmp_path):
    single = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 9)).to(device)
    model = copy.deepcopy(single)
    if tensor_parallel:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"] if tensor_parallel else mesh)
    sharded, whole = (getattr(bnb.optim, name)(it.parameters()) for it in (model, single))
    for seed in range(3):
        model(floats(4, 256, seed=seed, device=device)).square().mean().backward()
        for p, other in zip(model.parameters(), single.parameters(), strict=True):
            other.grad = p.grad.full_tensor()
        with collectives():
            sharded.step()
        whole.step()
        assert_same(list(model.parameters()), list(single.parameters()), **EXACT)
        model.zero_grad()
        if seed == 1:
            save(model, sharded, shared_tmp_path)
            sharded = load(model, getattr(bnb.optim, name)(model.parameters()), shared_tmp_path)


def save(model, optimizer, folder):
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state)
    return optimizer


@two
@pytest.mark.parametrize("name", ["Adam8bit", "Adam32bit"])
@pytest.mark.parametrize("route", ["torch.save", "dcp", "full", "broadcast"])
def test_a_checkpoint_resumes_exactly(mesh, device, name, route, shared_tmp_path):
    shapes = [(17, 256), (5, 3), *UNALIGNED]
    models = [model_of(shapes, device, mesh, dtype=torch.bfloat16) for _ in range(2)]
    first, second = (getattr(bnb.optim, name)(it.parameters(), lr=0.1) for it in models)
    train(first, [1, 2])
    models[1].load_state_dict(models[0].state_dict())
    if route == "torch.save":
        torch.save(first.state_dict(), file := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif route == "dcp":
        save(models[0], first, shared_tmp_path)
        load(models[1], second, shared_tmp_path)
    else:
        alone = route == "broadcast"
        options = StateDictOptions(
            full_state_dict=True, cpu_offload=alone, broadcast_from_rank0=alone
        )
        state = get_optimizer_state_dict(models[0], first, options=options)
        set_optimizer_state_dict(models[1], second, state, options=options)
    train(first, [3, 4])
    train(second, [3, 4])
    assert_same(
        list(models[1].parameters()), [p.full_tensor() for p in models[0].parameters()], **EXACT
    )


def assert_moments_survive(found, expected):
    for pair in zip(found.state.values(), expected.state.values(), strict=True):
        assert pair[0]["step"] == pair[1]["step"]
        for i in (1, 2):
            new, old = (moment(state, i) for state in pair)
            # One more rounding: the widest gap between two codes is 1.5% of the scale.
            slack = 0 if old.shape[-1] == 256 else 0.008 * old.abs().max().item()
            torch.testing.assert_close(new, old, rtol=0, atol=slack)


@four
def test_a_checkpoint_loads_on_another_number_of_ranks(make_mesh, mesh, device, shared_tmp_path):
    shapes = [(17, 256), (64, 72), (4096,), *UNALIGNED]
    models = [model_of(shapes, device, it) for it in (mesh, make_mesh((4,)))]
    for i, (source, target) in enumerate([models, models[::-1]]):
        saved = train(bnb.optim.Adam8bit(source.parameters()), [1, 2])
        save(source, saved, shared_tmp_path / str(i))
        loaded = load(target, bnb.optim.Adam8bit(target.parameters()), shared_tmp_path / str(i))
        assert_moments_survive(loaded, saved)
        # With a zero gradient, a step only decays the moments, if it reads each with its scale.
        for p in target.parameters():
            before = moment(loaded.state[p], 1)
            p.grad = torch.zeros_like(p)
            loaded.step()
            p.grad = None
            slack = 0.008 * before.abs().max().item()
            torch.testing.assert_close(moment(loaded.state[p], 1), 0.9 * before, rtol=0, atol=slack)
    with pytest.raises(dr.ShardingError, match="state1 is the shard of another rank, mesh"):
        bnb.optim.Adam8bit(target.parameters()).load_state_dict(saved.state_dict())


@two
def test_a_full_checkpoint_passes_between_one_process_and_ranks(mesh, device):
    models = [model_of([(17, 256), *UNALIGNED], device, it) for it in (mesh, None)]
    options = StateDictOptions(full_state_dict=True)
    for source, target in [models, models[::-1]]:
        saved = train(bnb.optim.Adam8bit(source.parameters()), [1, 2])
        state = get_optimizer_state_dict(source, saved, options=options)
        loaded = bnb.optim.Adam8bit(target.parameters())
        set_optimizer_state_dict(target, loaded, state, options=options)
        assert_moments_survive(loaded, saved)


@two
def test_checkpoints_that_cannot_be_right_are_refused(mesh, device, shared_tmp_path):
    model, single = (model_of([(45, 96)], device, it) for it in (mesh, None))
    optimizer = train(bnb.optim.Adam8bit(model.parameters()), [1])
    save(model, optimizer, shared_tmp_path)
    with pytest.raises(dr.ShardingError, match="scales1 is missing"):
        load(single, bnb.optim.Adam8bit(single.parameters()), shared_tmp_path)
    torch.save(optimizer.state_dict(), shared_tmp_path / f"{dist.get_rank()}.pt")
    dist.barrier()
    before = optimizer.state[model.p0]
    with pytest.raises(dr.ShardingError, match="shard of another rank"):
        optimizer.load_state_dict(torch.load(shared_tmp_path / f"{1 - dist.get_rank()}.pt"))
    assert optimizer.state[model.p0] is before


@two
@pytest.mark.parametrize(
    ("name", "settings", "text"),
    [
        ("LAMB", {}, "LAMB: max_unorm"),
        ("LARS8bit", {"lr": 0.1, "momentum": 0.9}, "LARS8bit: max_unorm"),
        ("AdEMAMix8bit", {"t_alpha": 5}, "AdEMAMix8bit: .* stacks two moments"),
    ],
)
def test_optimizers_that_are_refused(mesh, device, name, settings, text):
    model = model_of([(16, 256)], device, mesh)
    with pytest.raises(dr.ShardingError, match=text):
        train(getattr(bnb.optim, name)(model.parameters(), **settings), [1])
    assert_same(model.p0, floats(16, 256, device=device), **EXACT)


@two
def test_a_paged_optimizer_steps_without_paging(mesh, device):
    models = model_of([(16, 256)], device, mesh), model_of([(16, 256)], device)
    with pytest.warns(UserWarning, match="does not page"):
        train(bnb.optim.PagedAdamW8bit(models[0].parameters()), [1, 2])
    train(bnb.optim.AdamW8bit(models[1].parameters()), [1, 2])
    assert_same(models[0].p0, models[1].p0, **EXACT)


# Quantisation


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
