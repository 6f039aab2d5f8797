"""The optimizers of bitsandbytes on DTensors, against the same in one process."""

import copy
import io

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_rules as dr
from tests.distributed.support import assert_same, collectives, shard_of, spread
from tests.libraries.bitsandbytes_support import EXACT, S0, S1, R, floats, four, two

pytestmark = pytest.mark.usefixtures("uncompiled")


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
