"""fla's own kernels on DTensors, against float64 recurrences in one process."""

import inspect
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from fla import backends
from fla.modules import ShortConvolution
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.cp import build_cp_context
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.utils import prepare_chunk_indices
from torch.distributed.tensor import Replicate, Shard

import dtensor_rules as dr
from dtensor_rules.contrib import fla as wrapped
from tests.distributed.support import assert_same, collectives, randn, spread
from tests.libraries.triton_on_cpu import BACKEND

pytestmark = pytest.mark.distributed(world_size=2, backend=BACKEND)

CLOSE = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
HALO, CARRY, CARRY_BACK = ["all_to_all"], ["all_gather"], ["reduce_scatter"]
# The first document ends inside a halo, the second is empty, and the third crosses a shard's end.
DOCUMENTS = [0, 9, 9, 15, 21]
# The dim of each tensor that a split divides. Sequences have all three.
DIMS = {"b": 0, "s": 1, "h": 2}
OTHER_DIMS = {
    "initial_state": {"b": 0, "h": 1},
    **{name: {"h": 0} for name in ("weight", "bias", "A_log", "dt_bias")},
}


def by_document(run, sequences, state, cu_seqlens):
    if cu_seqlens is None:
        return run(*sequences, state)
    parts = [
        run(*(it[:, start:end] for it in sequences), state[i : i + 1])
        for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
    ]
    return torch.cat([out for out, _ in parts], 1), torch.cat([last for _, last in parts])


def conv_reference(x, weight, bias=None, residual=None, initial_state=None, **options):
    def run(x, state):
        seen = torch.cat([state, x.mT], 2)
        out = (seen.unfold(2, weight.shape[1], 1)[:, :, 1:] * weight[:, None]).sum(3)
        return out.mT, seen[:, :, -weight.shape[1] :]

    cu = options.get("cu_seqlens")
    if initial_state is None:
        initial_state = x.new_zeros(len(x) if cu is None else len(cu) - 1, *weight.shape)
    out, last = by_document(run, [x.flatten(2)], initial_state, cu)
    out = out if bias is None else out + bias
    out = (F.silu(out) if options.get("activation") else out).reshape(x.shape)
    out = out if residual is None else out + residual
    return out, last if options.get("output_final_state") else None


def scan_reference(q, k, v, g, beta=None, initial_state=None, A_log=None, dt_bias=0, **options):
    """The gated delta rule, or GLA if there is no `beta`."""

    def run(q, k, v, g, rate, state):
        outs = [v[:, :0]]
        for t in range(q.shape[1]):
            state, value = state * g[:, t, :, :, None].exp(), v[:, t]
            if beta is not None:
                value = rate[:, t, :, None] * (value - (k[:, t, :, :, None] * state).sum(2))
            state = state + k[:, t, :, :, None] * value[:, :, None]
            outs.append((q[:, t, :, :, None] * state).sum(2)[:, None])
        return torch.cat(outs, 1) * options.get("scale", q.shape[3] ** -0.5), state

    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (it * (it.square().sum(3, keepdim=True) + 1e-6).rsqrt() for it in (q, k))
    if options.get("use_gate_in_kernel"):
        g = -A_log.exp() * F.softplus(g + dt_bias)
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)
    q, k = (it.repeat_interleave(v.shape[2] // it.shape[2], 2) for it in (q, k))
    cu = options.get("cu_seqlens")
    v_first = options.get("state_v_first") or options.get("transpose_state_layout")
    if initial_state is None:
        state = v.new_zeros(len(v) if cu is None else len(cu) - 1, *k.shape[2:], v.shape[3])
    else:
        state = initial_state.mT if v_first else initial_state
    sequences = [q, k, v, g, g] if beta is None else [q, k, v, g[..., None], beta]
    out, last = by_document(run, sequences, state, cu)
    return out, (last.mT if v_first else last) if options.get("output_final_state") else None


def conv_tensors(*extras, batch=1, length=21, channels=(6,), width=4, rows=None):
    flat = torch.Size(channels).numel()
    shapes = {
        "x": (batch, length, *channels),
        "weight": (flat, width),
        "bias": (flat,),
        "residual": (batch, length, *channels),
        "initial_state": (rows or batch, flat, width),
    }
    return {name: randn(*shapes[name], seed=i) for i, name in enumerate(["x", "weight", *extras])}


def scan_tensors(
    function, *extras, batch=1, length=21, heads=1, group=1, rows=None, v_first=False, dims=(6, 4)
):
    """Gates are weak, so that a carried state matters. It is small, so that a trade sends more."""
    keys, values = (batch, length, heads, dims[0]), (batch, length, heads * group)
    tensors = {
        "q": randn(*keys),
        "k": F.normalize(randn(*keys, seed=1), dim=3),
        "v": randn(*values, dims[1], seed=2),
        "g": -0.1 * randn(*keys, seed=3).abs(),
    }
    if function.__name__ == "chunk_gated_delta_rule":
        tensors.update(g=-0.1 * randn(*values).abs(), beta=randn(*values, seed=1).sigmoid())
    others = {
        "initial_state": randn(rows or batch, heads * group, *dims[:: -1 if v_first else 1]),
        "A_log": 0.3 * randn(heads * group) - 3,
        "dt_bias": randn(heads * group, seed=1),
    }
    return tensors | {name: others[name] for name in extras}


def placed(name, splits):
    dims = OTHER_DIMS.get(name, DIMS)
    return [Shard(dims[split]) if split in dims else Replicate() for split in splits]


def shards_of(tensors, mesh, splits, grad=False, whole=()):
    return {
        name: spread(
            it.float(), mesh, *placed(name, "-" * mesh.ndim if name in whole else splits), grad=grad
        )
        for name, it in tensors.items()
    }


def packed(mesh, bounds=DOCUMENTS, hints=False):
    on_cpu = torch.tensor(bounds, dtype=torch.int32)
    options = {"cu_seqlens": on_cpu.to(mesh.device_type, copy=True)}
    if hints:
        chunks = prepare_chunk_indices(options["cu_seqlens"], 64)
        options.update(cu_seqlens_cpu=on_cpu, chunk_indices=chunks)
    return options


def check(function, tensors, mesh, splits, forward=(), backward=(), whole=(), **options):
    """`splits` has a letter of DIMS for each mesh dim. Checks values, gradients and collectives."""
    reference = conv_reference if "x" in tensors else scan_reference
    wholes = {name: it.clone().requires_grad_() for name, it in tensors.items()}
    shards = shards_of(tensors, mesh, splits, grad=True, whole=whole)
    with collectives(*forward):
        found = function(**shards, **options)
    expected = reference(**wholes, **options)
    assert_same(found, expected, **CLOSE)

    pairs = [pair for pair in zip(found, expected, strict=True) if pair[1] is not None]
    seeds = [randn(*it.shape, seed=7) for it, _ in pairs]
    spread_seeds = [
        spread(seed.float(), mesh, *(Replicate() if p.is_partial() else p for p in it.placements))
        for seed, (it, _) in zip(seeds, pairs, strict=True)
    ]
    with collectives(*backward):
        gradients = torch.autograd.grad([it for it, _ in pairs], [*shards.values()], spread_seeds)
    due = torch.autograd.grad([it for _, it in pairs], [*wholes.values()], seeds)
    assert_same(gradients, due, **CLOSE)
    return found[0]


@pytest.mark.parametrize("split", "bhs")
def test_conv(mesh, split):
    tensors = conv_tensors("bias", "residual", "initial_state", batch=3, channels=(5,))
    sent = HALO if split == "s" else []
    out = check(causal_conv1d, tensors, mesh, split, sent, sent, activation="silu")
    assert out.placements == (Shard(DIMS[split]),)


@pytest.mark.parametrize("function", [causal_conv1d, wrapped.causal_conv1d], ids=["fla", "wrapped"])
@pytest.mark.parametrize("split", "hs")
def test_packed_conv(mesh, function, split):
    tensors = conv_tensors("bias", "initial_state", rows=4)
    sent = HALO if split == "s" else []
    check(function, tensors, mesh, split, sent, sent, **packed(mesh, hints=True))


@pytest.mark.parametrize("split", "hs")
def test_conv_of_heads(mesh, split):
    tensors = conv_tensors("bias", "residual", channels=(2, 3))
    sent = HALO if split == "s" else []
    check(causal_conv1d, tensors, mesh, split, sent, sent)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_final_conv_state_keeps_the_sequence_whole(mesh, is_packed):
    tensors = conv_tensors("initial_state", length=20, rows=3 if is_packed else 1)
    options = packed(mesh, [0, 2, 13, 20]) if is_packed else {}
    check(causal_conv1d, tensors, mesh, "h", output_final_state=True, **options)
    trade = ["all_to_all"]
    check(causal_conv1d, tensors, mesh, "s", trade, trade, output_final_state=True, **options)


def short_convolution(tensors, mesh, split):
    module = ShortConvolution(*tensors["weight"].shape, bias=True)
    for name, value in ("weight", tensors["weight"][:, None]), ("bias", tensors["bias"]):
        setattr(module, name, torch.nn.Parameter(spread(value.float(), mesh, *placed(name, split))))
    return module


def test_short_convolution_trains_on_a_split_sequence(mesh):
    tensors, options = conv_tensors("bias"), packed(mesh)
    module = short_convolution(tensors, mesh, "s")
    with collectives(*HALO):
        out, _ = module(shards_of(tensors, mesh, "s")["x"], **options)
    out.square().sum().backward()
    weight, bias = tensors["weight"].requires_grad_(), tensors["bias"].requires_grad_()
    expected, _ = conv_reference(**tensors, activation="silu", **options)
    expected.square().sum().backward()
    found = out, module.weight.grad, module.bias.grad
    assert_same(found, (expected, weight.grad[:, None], bias.grad), **CLOSE)


@pytest.mark.parametrize("split", "bhs")
def test_short_convolution_decodes_in_place(mesh, split):
    """One token for each of two sequences, which lie along `s` if they are packed."""
    sizes = {"batch": 1, "length": 2} if split == "s" else {"batch": 2, "length": 1}
    tensors = conv_tensors("bias", "residual", "initial_state", rows=2, **sizes)
    options = {"output_final_state": True} | (packed(mesh, [0, 1, 2]) if split == "s" else {})
    module, shards = short_convolution(tensors, mesh, split), shards_of(tensors, mesh, split)
    cache = shards_of(tensors, mesh, split.replace("s", "b"))["initial_state"]
    with torch.no_grad(), collectives():
        found = module(shards["x"], shards["residual"], cache=cache, **options)
    assert found[1] is cache
    assert_same(found, conv_reference(**tensors, activation="silu", **options), **CLOSE)


def test_a_replicated_cache_is_written_back(mesh):
    tensors = conv_tensors("bias", "initial_state", batch=2, length=1)
    shards = shards_of(tensors, mesh, "h", whole=["initial_state"])
    with torch.no_grad():
        out, _ = short_convolution(tensors, mesh, "h")(shards["x"], cache=shards["initial_state"])
    expected = conv_reference(**tensors, activation="silu", output_final_state=True)
    assert_same((out, shards["initial_state"]), expected, **CLOSE)


def test_the_residual_may_be_the_input(mesh):
    tensors, options = conv_tensors(), packed(mesh)
    shards = shards_of(tensors, mesh, "s")
    with collectives(*HALO):
        found = causal_conv1d(**shards, residual=shards["x"], **options)
    assert_same(found, conv_reference(**tensors, residual=tensors["x"], **options), **CLOSE)


SCANS = pytest.mark.parametrize("scan", [chunk_gated_delta_rule, chunk_gla], ids=["delta", "gla"])


@SCANS
@pytest.mark.parametrize("split", "bh")
def test_scan_by_batch_or_heads(mesh, scan, split):
    sizes = {"batch": 3} if split == "b" else {"heads": 3}
    tensors = scan_tensors(scan, "initial_state", length=5, **sizes)
    out = check(scan, tensors, mesh, split, output_final_state=True)
    assert out.placements == (Shard(DIMS[split]),)


@SCANS
def test_scan_by_sequence(mesh, scan):
    out = check(scan, scan_tensors(scan), mesh, "s", CARRY, CARRY_BACK, scale=0.5)
    assert out.placements == (Shard(1),)


@SCANS
@pytest.mark.parametrize("v_first", [False, True])
def test_scan_by_sequence_with_states(mesh, scan, v_first):
    tensors = scan_tensors(scan, "initial_state", batch=2, v_first=v_first)
    options = {"output_final_state": True, "state_v_first": v_first}
    check(scan, tensors, mesh, "s", CARRY, CARRY_BACK, **options)


@SCANS
@pytest.mark.parametrize("given", [[], ["initial_state"]], ids=["from zeros", "from a state"])
def test_packed_scan_by_sequence(mesh, scan, given):
    options = packed(mesh, hints=True) | {"output_final_state": bool(given)}
    if scan is chunk_gla:
        del options["chunk_indices"]
    check(scan, scan_tensors(scan, *given, rows=4), mesh, "s", CARRY, CARRY_BACK, **options)


@SCANS
def test_packed_scan_by_heads(mesh, scan):
    tensors = scan_tensors(scan, "initial_state", length=6, heads=2, rows=2)
    check(scan, tensors, mesh, "h", output_final_state=True, **packed(mesh, [0, 2, 6]))


@SCANS
def test_shards_of_several_chunks(mesh, scan):
    tensors, options = scan_tensors(scan, length=140), packed(mesh, [0, 3, 140])
    check(scan, tensors, mesh, "s", CARRY, CARRY_BACK, **options)


@pytest.mark.parametrize("split", "hs")
@pytest.mark.parametrize(
    "scan", [chunk_gated_delta_rule, wrapped.chunk_gated_delta_rule], ids=["fla", "wrapped"]
)
def test_delta_rule_with_grouped_heads_and_fused_gates(mesh, scan, split):
    tensors = scan_tensors(scan, "A_log", "dt_bias", length=37, heads=2, group=2)
    tensors.update(k=3 * tensors["k"], g=randn(*tensors["g"].shape))
    fused = ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"]
    options = dict.fromkeys([*fused, "allow_neg_eigval", "disable_recompute"], True)
    sent = (CARRY, CARRY_BACK) if split == "s" else ()
    check(scan, tensors, mesh, split, *sent, chunk_size=16, **options)


def test_value_heads_may_share_a_replicated_key_head(mesh):
    tensors = scan_tensors(chunk_gated_delta_rule, "initial_state", length=5, group=2)
    check(chunk_gated_delta_rule, tensors, mesh, "h", whole=["q", "k"], output_final_state=True)


@pytest.mark.filterwarnings("ignore:`transpose_state_layout` is deprecated")
def test_the_wrapped_scans_take_packed_documents(mesh):
    for scan, flag in [
        (wrapped.chunk_gated_delta_rule, "transpose_state_layout"),
        (wrapped.chunk_gla, "state_v_first"),
    ]:
        tensors = scan_tensors(scan, "initial_state", rows=2, v_first=True)
        options = packed(mesh, [0, 15, 21]) | {flag: True, "output_final_state": True}
        check(scan, tensors, mesh, "s", CARRY, CARRY_BACK, **options)


@SCANS
@pytest.mark.parametrize("split", "hs")
@torch.no_grad()
def test_intermediate_states_are_those_of_one_process(mesh, scan, split):
    tensors = scan_tensors(scan, length=70, heads=2)
    found = scan(**shards_of(tensors, mesh, split), return_intermediate_states=True)
    first = {name: it[:, :64] for name, it in tensors.items()}
    _, state = scan_reference(**first, output_final_state=True)
    states = torch.stack([torch.zeros_like(state), state], 1)
    assert_same(found, (*scan_reference(**tensors), states), **CLOSE)


def test_another_backend_of_the_delta_rule_gets_no_dtensors(mesh, monkeypatch):
    registry = backends._function_registries[inspect.unwrap(chunk_gated_delta_rule)]
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))

    class Other(backends.BaseBackend):
        backend_type, priority = "other", 0

    backends.register(chunk_gated_delta_rule, backend=Other)(lambda *_, **__: "the other's")
    tensors = scan_tensors(chunk_gated_delta_rule, length=4, heads=2)
    assert chunk_gated_delta_rule(**tensors) == "the other's"
    check(chunk_gated_delta_rule, tensors, mesh, "h")


@pytest.mark.parametrize("conv", [causal_conv1d, wrapped.causal_conv1d], ids=["fla", "wrapped"])
@pytest.mark.parametrize("backend", ["cuda", "mix"])
def test_other_conv_backends_are_refused(mesh, conv, backend):
    shards = shards_of(conv_tensors(), mesh, "s")
    with collectives(), pytest.raises(dr.ShardingError, match=f"{backend}'. Pass backend='triton'"):
        conv(**shards, backend=backend)


def test_a_cp_context_is_refused(mesh):
    context = build_cp_context(packed(mesh, [0, 20])["cu_seqlens"], mesh.get_group(), 4)
    conv, scan = conv_tensors(length=20), scan_tensors(chunk_gated_delta_rule, length=20)
    for function, tensors in [
        (causal_conv1d, conv),
        (wrapped.causal_conv1d, conv),
        (chunk_gated_delta_rule, scan),
        (wrapped.chunk_gated_delta_rule, scan),
    ]:
        with collectives(), pytest.raises(dr.ShardingError, match="Leave cp_context out"):
            function(**shards_of(tensors, mesh, "s"), cp_context=context)


def test_plain_tensors_still_reach_flas_own_context_parallelism(mesh):
    tensors, options = conv_tensors(length=20), packed(mesh, [0, 9, 20])
    context = build_cp_context(options["cu_seqlens"], mesh.get_group(), 4)
    shards = {name: it.to_local() for name, it in shards_of(tensors, mesh, "s").items()}
    expected = conv_reference(**tensors, **options)[0].chunk(2, 1)[mesh.get_local_rank()]
    found, _ = causal_conv1d(**shards, cp_context=context)
    torch.testing.assert_close(found.cpu(), expected, **CLOSE)


@pytest.mark.parametrize("public", [causal_conv1d, chunk_gated_delta_rule, chunk_gla])
def test_the_wrapped_functions_stand_in_for_flas(public):
    function = getattr(wrapped, public.__name__)
    assert inspect.signature(function) == inspect.signature(public)
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.distributed(mesh_shape=(2, 2), world_size=4, backend=BACKEND)
def test_two_mesh_dims(mesh):
    conv = conv_tensors("bias", "residual", channels=(8,))
    check(causal_conv1d, conv, mesh, "sh", HALO, HALO, activation="silu", **packed(mesh))
    scan, options = chunk_gated_delta_rule, packed(mesh, [0, 37, 45])
    check(scan, scan_tensors(scan, length=45, heads=2), mesh, "sh", CARRY, CARRY_BACK, **options)
    # The first document passes through the whole of the second shard.
    tensors = scan_tensors(scan, "initial_state", length=45, rows=2)
    check(scan, tensors, mesh, "ss", 2 * CARRY, 2 * CARRY_BACK, output_final_state=True, **options)
