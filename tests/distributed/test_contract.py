"""What `wrap` promises of writes, numbers, arguments and copies, on every call."""

import copy
import dataclasses
import io
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dtensor_rules as dr
from tests.distributed.pointers import copy_by_pointer
from tests.distributed.support import (
    FORMS,
    Kernel,
    assert_same,
    collectives,
    in_form,
    randn,
    spread,
)

pytestmark = pytest.mark.distributed(world_size=2)
R, S0, S1 = Replicate(), Shard(0), Shard(1)
WRITES = {"pointer": copy_by_pointer, "op": lambda source, out: out.copy_(source)}


def test_a_function_runs_once_and_a_number_needs_same(mesh):
    def step(p, g):
        p.data.add_(g)
        return 0

    x = randn(8)
    p, g = spread(x, mesh, S0, grad=True), spread(x, mesh, S0)
    with collectives(), pytest.raises(dr.ShardingError, match=r"step: result 0 .*same\[\]"):
        dr.wrap(step, "p[...], g[...] ->")(p, g)
    assert_same(p, 2 * x)
    with collectives():
        assert dr.wrap(step, "p[...], g[...] -> same[]")(p, g) == 0
    assert_same(p, 3 * x)


def test_a_number_in_one_call_changes_no_later_call(mesh):
    double = dr.wrap(lambda x, count: (x * 2, x.numel() if count else None), "x[m] -> [m], sum[]")
    x = randn(8)
    with pytest.raises(dr.ShardingError, match="result 1 is not a tensor"):
        double(spread(x, mesh, S0), True)
    assert_same(double(spread(x, mesh, R), True), (x * 2, 8))
    with collectives():
        result = double(spread(x, mesh, S0), False)
    assert_same(result, (x * 2, None))


def test_a_shard_that_is_a_subclass_is_written_once(mesh):
    ones = torch.ones(2, device=mesh.device_type)
    p = DTensor.from_local(TwoTensor(ones.clone(), ones.clone()), mesh, [S0])
    gain = spread(ones[0], mesh, R)
    dr.wrap(lambda p, gain: p.add_(gain) * 1, "p[m], gain[] -> [m]")(p, gain)
    torch.testing.assert_close(p.to_local().b, ones * 2)


@pytest.mark.parametrize("placement", [R, S1], ids=str)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("form", [*FORMS, "inference"])
def test_a_write_that_would_be_lost_is_refused_when_it_first_happens(mesh, form, write, placement):
    def attend(x, cache, store):
        if store:
            WRITES[write](x, cache)
        return x * 2

    x, rule = randn(8, 4), "x[m _], cache[m _] -> [m _]"
    with torch.inference_mode(form == "inference"):
        dx, cache = spread(x, mesh, S0), spread(x * 0, mesh, placement)
        form = form.replace("inference", "eager")
        silent = in_form(dr.wrap(attend, rule), form)
        for _ in range(5):
            assert_same(silent(dx, cache, False), x * 2)
        for _ in range(2):
            with pytest.raises(
                dr.ShardingError, match=r"attend wrote to cache.*mutates=\['cache'\]"
            ):
                silent(dx, cache, True)
        assert_same(cache, x * 0)
        declared = in_form(dr.wrap(attend, rule, mutates=["cache"]), form)
        assert_same((declared(dx, cache, True), cache), (x * 2, x))


def test_contents_are_compared_at_growing_intervals_unless_writes_are_declared(mesh):
    def late(x, table, step):
        if step >= 5:
            copy_by_pointer(table + 1, table)
        return x * 2

    x, table = spread(randn(8), mesh, S0), spread(randn(3), mesh, R)
    watched, trusted = (dr.wrap(late, "x[m] -> [m]", mutates=names) for names in (None, ()))
    for step in range(1, 8):
        watched(x, table, step)
    with pytest.raises(dr.ShardingError, match="late wrote to table"):
        watched(x, table, 8)
    assert_same(trusted(x, table, 8), randn(8) * 2)


def test_a_write_on_one_rank_raises_there_and_blocks_no_other(mesh):
    def unscale(g, found_inf):
        if not g.isfinite().all():
            found_inf.fill_(1)

    g = randn(8)
    g[-1] = torch.inf
    dg, found = spread(g, mesh, S0), spread(torch.zeros(()), mesh, R)
    silent = dr.wrap(unscale, "g[...], found_inf[] ->")
    with collectives():
        if mesh.get_rank() == 1:
            with pytest.raises(dr.ShardingError, match=r"mutates=\['found_inf'\]"):
                silent(dg, found)
        else:
            silent(dg, found)
    found = spread(torch.zeros(()), mesh, R)
    dr.wrap(unscale, "g[...], found_inf[] ->", mutates=["found_inf"])(dg, found)
    assert_same(found, torch.ones(()))


def test_a_write_to_one_view_is_not_blamed_on_another(mesh):
    flat = torch.ones(6, device=mesh.device_type)
    p, gain = DTensor.from_local(flat[:4], mesh, [S0]), DTensor.from_local(flat[4:], mesh, [R])
    dr.wrap(lambda p, gain: p.mul_(gain.sum()), "p[m], gain[_] -> [m]")(p, gain)
    assert_same(p, torch.full((8,), 2.0))


@pytest.mark.parametrize("mutates", [None, "h"])
@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_sees_the_same_ops_in_both_passes(mesh, selective, mutates):
    def kernel(h, w):
        return (h.clone() if selective else h.mul_(2)) * w

    def gradients(kernel, x, w):
        saved = [torch.ops.aten.clone.default]
        options = (
            {"context_fn": lambda: create_selective_checkpoint_contexts(saved)} if selective else {}
        )
        result = checkpoint(
            lambda x: kernel(x.sin(), w).square(), x, use_reentrant=False, **options
        )
        return torch.autograd.grad(result.sum(), (x, w))

    x, w = randn(8, 3).requires_grad_(), randn(3).requires_grad_()
    wrapped = dr.wrap(kernel, "h[m _], w[_] -> [m _]", mutates=mutates)
    for _ in range(3):
        shards = spread(x, mesh, S0, grad=True), spread(w, mesh, R, grad=True)
        assert_same(gradients(wrapped, *shards), gradients(kernel, x, w))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("write", ["batch_norm", "data"])
def test_a_write_that_torch_does_not_count_is_refused_in_every_form(mesh, form, write):
    def kernel(x, mean, variance):
        if write == "data":
            mean.data.add_(1)
        return F.batch_norm(x, mean, variance, training=write == "batch_norm")

    wrapped = in_form(dr.wrap(kernel, "x[_ c], mean[c], variance[c] -> [_ c]"), form)
    statistics = [spread(torch.ones(2).double(), mesh, R) for _ in range(2)]
    with pytest.raises(dr.ShardingError, match="wrote to mean"):
        wrapped(spread(randn(64, 2), mesh, S1), *statistics)


@pytest.mark.parametrize("form", FORMS)
def test_a_norm_in_eval_mode_writes_nothing(mesh, form):
    def kernel(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=False)

    wholes = randn(8, 2), randn(2), randn(2).abs()
    shards = [spread(t, mesh, S0 if t.ndim == 2 else R) for t in wholes]
    assert_same(in_form(dr.wrap(kernel, "x[m _] -> [m _]"), form)(*shards), kernel(*wholes))


class Scaler(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.scale = dr.wrap(self.kernel, "x[m] -> [m]")

    def kernel(self, x):
        return x * self.gain

    @lambda method: dr.wrap(method, "x[m] -> [m]")
    def shift(self, x):
        return x + self.gain


def test_a_wrapped_function_is_copied_and_pickled_with_its_owner(mesh):
    saved = io.BytesIO()
    torch.save(original := Scaler(2), saved)
    x = randn(8)
    dx = spread(x, mesh, S0)
    for other in (
        copy.deepcopy(original),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        other.gain = 3
        assert_same([other.scale(dx), other.shift(dx), original.scale(dx)], [x * 3, x + 3, x * 2])
    compiled = in_form(lambda x: other.shift(other.scale(x)), "fullgraph")
    assert_same(compiled(dx), x * 3 + 3)
    assert pickle.loads(pickle.dumps(Scaler.shift)) is Scaler.shift
    for subject in (original.scale, dr.wrap(torch.ops.aten.neg.default, "self[m] -> [m]")):
        assert_same(pickle.loads(pickle.dumps(subject))(dx), subject(x))


@pytest.mark.parametrize("grad", [False, True])
def test_a_returned_argument_takes_its_new_shape(mesh, grad):
    def fill(x, out):
        return out.resize_(x.shape).copy_(x)

    x = randn(8, 3).requires_grad_(grad)
    dx, out = spread(x, mesh, S0, grad=grad), spread(x.new_empty(0), mesh, R)
    assert dr.wrap(fill, "x[m n], out[_] -> [m n]", mutates=["out"])(dx, out) is out
    h = dx * 2
    assert dr.wrap(lambda x: x.unsqueeze_(0), "x[m n] -> [_ m n]")(h) is h
    assert_same([out, h, h + 1], [x, 2 * x[None], 2 * x[None] + 1])
    if grad:
        (h.sum() + out.sum()).backward()
        assert_same(dx.grad, torch.full_like(x, 3))
    h = dx * 2
    with pytest.raises(dr.ShardingError, match="changed the shape or the strides of x"):
        dr.wrap(lambda x: x.t_().sum(), "x[m n] -> sum[]")(h)
    assert_same(h, 2 * x)


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
@pytest.mark.parametrize("second", ["m _", "_ _"])
@pytest.mark.parametrize("form", ["eager", "fullgraph"])
def test_a_tensor_that_is_passed_twice_sees_its_own_write(mesh, placement, second, form):
    def kernel(a, b):
        a.mul_(2)
        return a + (b if second == "m _" else b.sum(0))

    def step(kernel, x):
        h = x.sin()
        return kernel(h, h), h

    wrapped = dr.wrap(kernel, f"a[m _], b[{second}] -> [m _]", mutates=["a"])
    x = randn(8, 4).requires_grad_()
    dx = spread(x, mesh, placement, grad=True)
    found, expected = in_form(step, form)(wrapped, dx), step(kernel, x)
    for results in (found, expected):
        sum(result.square().sum() for result in results).backward()
    assert_same((found, dx.grad), (expected, x.grad))


def test_a_write_that_another_argument_would_miss_is_refused(mesh):
    wrapped = dr.wrap(lambda a, b: a.mul_(2) + b, "a[m _], b[m _] -> [m _]", mutates=["a"])
    x = randn(8, 4).requires_grad_()
    dx = spread(x, mesh, S0, grad=True)
    h, whole = dx * 1, x * 1
    with pytest.raises(dr.ShardingError, match="a is written to and shares memory with b"):
        wrapped(h, h.view_as(h))
    found, expected = wrapped(h[:, :2], h[:, 2:]), wrapped(whole[:, :2], whole[:, 2:])
    (found.sum() + h.square().sum()).backward()
    (expected.sum() + whole.square().sum()).backward()
    assert_same((found, h, dx.grad), (expected, whole, x.grad))


def test_a_buffer_that_is_updated_gets_no_history(mesh):
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    wrapped = dr.wrap(norm, "x[_ c], mean[c], variance[c] -> [_ c]", mutates=["mean", "variance"])
    wholes = [randn(6, 4).requires_grad_(), randn(4), randn(4).abs()]
    shards = [spread(t, mesh, Shard(t.ndim - 1), grad=t.requires_grad) for t in wholes]
    for _ in range(2):
        assert_same((wrapped(*shards), shards), (norm(*wholes), wholes))
    assert not shards[1].requires_grad


def test_the_write_back_of_a_rule_with_no_result_is_shown(mesh):
    def fill(x, out):
        out.copy_(x)

    x = randn(1, 4).expand(8, 4)
    expanded = spread(x[:1], mesh, R).expand(8, 4)
    out = spread(x * 0, mesh, S0)
    silent, declared = (dr.wrap(fill, "x[m n], out[m n] ->", mutates=m) for m in (None, "out"))
    (step,) = dr.explain(silent, (expanded, out)).collectives
    assert (step.tensor, step.kind, "mutates=" in step.why) == ("x", "all_gather", True)
    with collectives("all_gather"):
        silent(expanded, out)
    assert_same((out, expanded), (x, x))
    with dr.strict(), collectives():
        declared(expanded, out)
        with pytest.raises(dr.ShardingError, match=r"all_gather of x.*Strict mode"):
            silent(expanded, out)


@dataclasses.dataclass
class Batch:
    x: object


@dataclasses.dataclass(slots=True)
class SlottedBatch:
    x: object


@pytest.mark.parametrize("holder", [Batch, SlottedBatch, types.SimpleNamespace])
def test_a_dtensor_inside_an_object_is_refused(mesh, holder):
    x = randn(8)
    dx = spread(x, mesh, S0)
    add = dr.wrap(lambda batch, y: y + batch.x, "y[m] -> [m]")
    for _ in range(2):
        assert_same(add(holder(x=1), dx), x + 1)
    for y in (dx, x):
        with pytest.raises(dr.ShardingError, match=f"batch holds DTensors in a {holder.__name__}"):
            add(holder(x=dx), y)
    with pytest.raises(dr.ShardingError, match=f"returned a {holder.__name__}"):
        dr.wrap(lambda x: holder(x=x), "x[m] -> [m]")(dx)


def test_torch_func_gives_the_kernel_shards(mesh):
    def kernel(x, w):
        assert type(x) is torch.Tensor and x.data_ptr()
        return (x * w).sin().sum()

    x, w = randn(8, 3), randn(3)
    wrapped = dr.wrap(kernel, "x[m _], w[_] -> sum[]")
    shards = spread(x, mesh, S0), spread(w, mesh, R)
    expected = torch.func.grad(lambda x, w: (x * w).sin().sum(), (0, 1))(x, w)
    assert_same(torch.func.grad(wrapped, (0, 1))(*shards), expected)
    with pytest.raises(dr.ShardingError, match="a second derivative"):
        torch.func.grad(lambda x: torch.func.grad(wrapped)(x, shards[1]).sum())(shards[0])
    with pytest.raises(dr.ShardingError, match="vmap"):
        torch.func.vmap(wrapped, (1, 0))(*shards)


def frames_of_ours(call):
    folder, frames = str(Path(dr.__file__).parent), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            frames.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames


def test_a_warm_call_takes_one_python_frame_of_ours(mesh):
    rule = "x[m _], w[_] -> mean[_]; start += offset(m)"
    op = Kernel(
        "f(Tensor x, Tensor w, int start=0) -> Tensor", lambda x, w, start=0: (x * w).mean(0)
    )
    dr.register(op.op, rule)
    wrapped = dr.wrap(op.function, rule)
    x, w = spread(randn(7, 4), mesh, S0, grad=True), spread(randn(4), mesh, S0, grad=True)
    seed, plain = spread(randn(4), mesh, R), (x.detach(), w.detach())
    for call, frames in (
        (lambda: torch.autograd.grad(wrapped(x, w), (x, w), seed), ["__call__"]),
        (lambda: op.op(*plain), []),
    ):
        call()
        assert frames_of_ours(call) == frames


def test_a_long_zip_takes_no_python_work_for_each_tensor(mesh):
    def step(ps, gs):
        torch._foreach_add_(ps, gs)

    wrapped = dr.wrap(step, "ps[...], gs[...] ->; zip")
    ps, gs = ([spread(randn(4), mesh, S0) for _ in range(1000)] for _ in range(2))
    wrapped(ps, gs)
    assert frames_of_ours(lambda: wrapped(ps, gs)) == ["__call__"]
    assert_same(ps[-1], 3 * randn(4))
