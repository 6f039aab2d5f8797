"""PackedColwiseParallel by each route of torch.distributed.checkpoint, against one process.

A route takes the state of a model and its optimizer after two steps to a new pair. That pair must
hold the state of one process, and take the same third step.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from tests.distributed.packed import Mlp, adamw, parallel, step, trained
from tests.distributed.support import spread, strided

pytestmark = pytest.mark.distributed(world_size=4)
FULL = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


@pytest.fixture
def build(make_mesh, device):
    def build(layout, seed=0, meta=False):
        with torch.device("meta" if meta else "cpu"):
            model = Mlp(seed)
        if layout == "whole":
            return model.to(device)
        tp = int(layout[2])
        mesh = make_mesh((4 // tp, tp), ("dp", "tp"))
        parallel(model, mesh["tp"])
        return fully_shard(model, mesh=mesh["dp"]) if "fsdp" in layout else model

    return build


def values(model, optimizer):
    found = {}
    for name, parameter in model.named_parameters():
        for key, t in {"value": parameter, **optimizer.state[parameter]}.items():
            found[name, key] = t.full_tensor() if isinstance(t, DTensor) else t
    return found


def assert_resumes(model, optimizer, device):
    whole = trained(Mlp().to(device))
    torch.testing.assert_close(values(model, optimizer), values(*whole))
    step(model, optimizer)
    step(*whole)
    torch.testing.assert_close(values(model, optimizer), values(*whole))


def state_of(pair, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(*pair, options=options), strict=True))


def set_state(pair, state, options=None):
    set_model_state_dict(pair[0], state["model"], options=options)
    set_optimizer_state_dict(*pair, state["optimizer"], options=options)


def load(pair, folder, options=None):
    state = state_of(pair, options)
    dcp.load(state, checkpoint_id=folder)
    set_state(pair, state, options)


def sharded(old, new, folder, options=None):
    dcp.save(state_of(old, options), checkpoint_id=folder)
    load(new, folder, options)


def flattened(old, new, folder):
    sharded(old, new, folder, StateDictOptions(flatten_optimizer_state_dict=True))


def asynchronous(old, new, folder):
    group = dist.new_group(backend="gloo")
    dcp.async_save(state_of(old), checkpoint_id=folder, process_group=group).result()
    load(new, folder)


def offloaded(old, new, folder):
    dcp.save(state_of(old, StateDictOptions(cpu_offload=True)), checkpoint_id=folder)
    load(new, folder)


def in_place(old, new, folder):
    dcp.save({"model": old[0].state_dict(), "optimizer": old[1].state_dict()}, checkpoint_id=folder)
    step(*new)  # gives the optimizer a state to load into
    dcp.load({"model": new[0].state_dict(), "optimizer": new[1].state_dict()}, checkpoint_id=folder)


def full(old, new, _):
    set_state(new, state_of(old, FULL), FULL)


def broadcast(old, new, _):
    on_rank_0 = state_of(old, StateDictOptions(full_state_dict=True, cpu_offload=True))
    set_state(new, on_rank_0, BROADCAST)


def one_file(old, new, folder):
    dcp.save(state_of(old), checkpoint_id=folder)
    state = {"model": {}, "optimizer": {}}
    if dist.get_rank() == 0:
        dcp_to_torch_save(folder, folder / "whole.pt")
        state = torch.load(folder / "whole.pt")
    set_state(new, state, BROADCAST)


def own_methods(old, new, _):
    for source, target in zip(old, new, strict=True):
        target.load_state_dict(source.state_dict())


ROUTES = [sharded, flattened, asynchronous, offloaded, in_place, full, broadcast, one_file]


@pytest.mark.parametrize("layout", ["tp4", "tp2 fsdp"])
@pytest.mark.parametrize("route", [*ROUTES, own_methods])
def test_each_route(route, layout, build, device, shared_tmp_path):
    new = trained(build(layout, seed=1), steps=0)
    route(trained(build(layout)), new, shared_tmp_path)
    assert_resumes(*new, device)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ("tp2", "tp1"),
        ("tp2", "tp4"),
        ("tp2", "whole"),
        ("whole", "tp2"),
        ("tp2 fsdp", "tp4"),
        ("tp4", "tp1 fsdp"),
    ],
)
@pytest.mark.parametrize("route", [sharded, broadcast])
def test_other_numbers_of_ranks(route, saved, loaded, build, device, shared_tmp_path):
    new = trained(build(loaded, seed=1), steps=0)
    route(trained(build(saved)), new, shared_tmp_path)
    assert_resumes(*new, device)


@pytest.mark.parametrize("layout", ["tp4", "tp2 fsdp"])
@pytest.mark.parametrize("fill", ["assign", "broadcast", "to_empty"])
def test_a_model_made_on_the_meta_device(fill, layout, build, device, shared_tmp_path):
    old, model = trained(build(layout)), build(layout, meta=True)
    if fill == "assign":
        model.load_state_dict(old[0].state_dict(), assign=True)
    elif fill == "broadcast":
        set_model_state_dict(model, state_of(old, FULL)["model"], options=BROADCAST)
    else:
        dcp.save(old[0].state_dict(), checkpoint_id=shared_tmp_path)
        dcp.load(model.to_empty(device=device).state_dict(), checkpoint_id=shared_tmp_path)
    optimizer = adamw(model)
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(*old))
    assert_resumes(model, optimizer, device)


@pytest.mark.parametrize("layout", ["tp2", "tp4", "tp2 fsdp"])
@pytest.mark.parametrize("options", [None, FULL], ids=["sharded", "full"])
def test_a_checkpoint_of_the_first_release(options, layout, build, device):
    new = trained(build(layout, seed=1), steps=0)
    load(new, Path(__file__).with_name("packed_v1"), options)
    assert_resumes(*new, device)


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_state_dict_of_the_first_release(kind, mesh, device):
    """It holds _StridedShard moments, which Optimizer.load_state_dict leaves as they are."""
    model, optimizer = trained(parallel(Mlp(), mesh))
    state = optimizer.state_dict()
    for moments in (state["state"][0], state["state"][1]):
        for key in ("exp_avg", "exp_avg_sq"):
            moments[key] = spread(moments[key].full_tensor(), mesh, strided(0, 2))
    state["param_groups"][0] |= kind
    optimizer = adamw(model, **kind)
    optimizer.load_state_dict(state)
    assert_resumes(model, optimizer, device)
    assert optimizer.state[model.gate_up.weight]["exp_avg"].placements == (Shard(0),)
