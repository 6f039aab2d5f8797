"""The ops among the dispatcher, autograd, autocast, tracing and tensor subclasses."""

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dtensor_rules import ops
from tests.op_comparison import as_list, differentiate, is_floating, upstream
from tests.op_table import BY_NAME, DEVICES, OPS, Sample

every_op = pytest.mark.parametrize("op", OPS, ids=str)
every_device = pytest.mark.parametrize("device", DEVICES)
REGISTERED = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("dtensor_rules")]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Recorder(TorchDispatchMode):
    """Collects the calls of this library's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "dtensor_rules":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


class EveryOp(torch.nn.Module):
    def forward(self, x, weight):
        normed = ops.add(ops.rms_norm(x, weight, 1e-5), weight)
        mixed = ops.swiglu(normed, ops.rms_norm(x, None).flip(0))
        mixed, total = ops.add_rms_norm(mixed, x, weight)
        turned = ops.rope(torch.cat([mixed, total], -1), x[0].cos(), x[0].sin())
        logits = ops.log_softmax(ops.swiglu_packed(turned))
        target = x.argmax(-1)
        losses = ops.cross_entropy(logits, target, reduction="none")
        loss = ops.linear_cross_entropy(logits, weight.diag(), target, label_smoothing=0.5)
        scored = ops.token_log_probs(logits, target, temperature=0.5)
        projected = ops.linear_token_log_probs(x, weight.diag(), target, bias=weight, softcap=3.0)
        losses = losses + scored.entropy + projected.log_probs * projected.logsumexp
        mixed = logits * losses[..., None] / loss
        return ops.softmax(ops.softmax(mixed.transpose(0, 1), dim=1))


def leaves(tensors):
    return [t.requires_grad_(is_floating(t)) for t in tensors]


def model_inputs(batch, length, width, device="cpu"):
    return [torch.randn(batch, length, width, device=device), torch.randn(width, device=device)]


def test_the_table_lists_every_op():
    assert sorted(op.name for op in OPS) == sorted(ops.__all__)
    assert {op.overload.name() for op in OPS} <= set(REGISTERED)


@pytest.mark.parametrize("name", sorted(REGISTERED))
def test_each_key_has_its_own_kernel_and_none_is_a_catch_all(name):
    def has(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    assert has("CPU") and has("Meta") and has("Autograd")
    assert has("CUDA") == torch._C._dispatch_has_kernel_for_dispatch_key(
        "dtensor_rules::add", "CUDA"
    )
    assert not has("CompositeImplicitAutograd")
    assert not has("CompositeExplicitAutograd")
    assert not has("CompositeExplicitAutogradNonFunctional")


@every_op
@every_device
def test_opcheck(op, device):
    tensors = op.typical.tensors(device=device)
    tensors[0] = tensors[0].mT.contiguous().mT
    with Recorder() as recorder:
        differentiate(op.function, tensors, {}, upstream)
    torch.library.opcheck(op.overload, leaves(tensors))
    for func, args in recorder.calls:
        if func is not op.overload:
            torch.library.opcheck(func, [a.detach() if torch.is_tensor(a) else a for a in args])


@every_device
@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_token_log_probs"])
def test_opcheck_with_a_bias(name, device):
    op = BY_NAME[name]
    tensors = leaves(Sample(*op.typical.shapes, (7,)).tensors(device=device))
    torch.library.opcheck(op.overload, tensors, {"softcap": 2.5})


@every_device
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_of_a_part_of_each_row(interleaved, device):
    tensors = leaves(Sample((2, 3, 7), (3, 2), (3, 2)).tensors(torch.float64, device))
    torch.library.opcheck(BY_NAME["rope"].overload, (*tensors, interleaved, 4))
    assert torch.autograd.gradgradcheck(lambda *t: ops.rope(*t, interleaved, 4), tensors)


def test_rotary_dim_may_be_symbolic():
    def step(x, cos, sin, grad):
        return differentiate(ops.rope, [x, cos, sin], {"rotary_dim": cos.size(-1)}, lambda _: grad)

    first, second = (
        Sample((3, n), (3, turn), (3, turn), (3, n)).tensors() for n, turn in ((12, 4), (20, 10))
    )
    assert_same(make_fx(step, tracing_mode="symbolic")(*first)(*second), step(*second))


@every_op
def test_meta_results_are_like_real_ones(op):
    for sample in op.samples:
        real, meta = (
            differentiate(op.function, sample.tensors(torch.bfloat16, d), sample.kwargs, upstream)
            for d in ("cpu", "meta")
        )
        assert [(t.shape, t.dtype) for t in meta] == [(t.shape, t.dtype) for t in real]
        assert meta[0].stride() == real[0].stride()


@every_op
@every_device
def test_gradcheck(op, device):
    tensors = leaves(op.typical.tensors(torch.float64, device))
    assert torch.autograd.gradcheck(op.function, tensors)


@every_op
def test_double_backward_works_or_says_that_it_does_not(op):
    tensors = leaves(op.typical.tensors(torch.float64))
    if op.name in ("add", "rope"):
        assert torch.autograd.gradgradcheck(op.function, tensors)
        return
    out = as_list(op.function(*tensors))[0]
    (grad,) = torch.autograd.grad(out, tensors[0], upstream(out), create_graph=True)
    with pytest.raises(NotImplementedError, match=r"_backward has no .* double backward"):
        (grad.square().sum() + tensors[0].sum()).backward()


@every_op
def test_forward_mode_and_functional_gradients_are_refused(op):
    x, *rest = op.typical.tensors()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"{op}.*forward-mode"):
        op.function(forward_ad.make_dual(x, x), *rest)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: op.function(x, *rest), (x,), (x,))
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: as_list(op.function(x, *rest))[0].sum())(x)


@every_op
def test_vmap(op):
    x, *rest = op.typical.tensors()

    def first_result(x):
        return as_list(op.function(x, *rest))[0]

    # Both sides read the same memory, since ATen's products round by their operands' alignment.
    batch = torch.stack([x, -x])
    assert_same(torch.vmap(first_result)(batch), torch.stack([*map(first_result, batch)]))


def test_a_saved_tensor_that_changed_is_noticed():
    out = ops.softmax(torch.randn(4, requires_grad=True))
    out.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@every_op
def test_inference_mode(op):
    expected = op.function(*op.typical.tensors())
    with torch.inference_mode():
        assert_same(op.function(*op.typical.tensors()), expected)


@every_op
def test_lazily_negated_input(op):
    x, *rest = op.typical.tensors()
    assert_same(op.function(torch._neg_view(x), *rest), op.function(-x, *rest))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    inputs = [t.requires_grad_() for t in model_inputs(2, 3, 20)]
    out = checkpoint(EveryOp(), *inputs, use_reentrant=use_reentrant)
    out.backward(upstream(out))
    assert_same([out, *(t.grad for t in inputs)], differentiate(EveryOp(), inputs, {}, upstream))


@every_op
def test_wrapper_subclass(op):
    first = op.typical.tensors()
    second = [t * 2 + 1 if is_floating(t) else t.flip(0) for t in first]
    pairs = [TwoTensor(a, b) for a, b in zip(first, second, strict=True)]
    results = differentiate(op.function, pairs, {}, lambda y: TwoTensor(upstream(y), upstream(y)))
    assert_same([t.a for t in results], differentiate(op.function, first, {}, upstream))
    assert_same([t.b for t in results], differentiate(op.function, second, {}, upstream))


@every_device
def test_autocast(device):
    x, weight = model_inputs(2, 3, 20, device)
    short, short_weight = x.bfloat16(), weight.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        for function, reference in (
            (ops.add, torch.add),
            (ops.swiglu, BY_NAME["swiglu"].reference),
        ):
            assert function(short, short).dtype == torch.bfloat16
            torch.testing.assert_close(
                differentiate(function, [x, short], {}, upstream),
                differentiate(reference, [x, short], {}, upstream),
            )
        assert ops.softmax(short).dtype == torch.softmax(short, -1).dtype
        assert ops.rms_norm(short, weight).dtype == torch.bfloat16
        assert_same(ops.rms_norm(x, short_weight), ops.rms_norm(x, short_weight.float()))
        assert_same(ops.add_rms_norm(short, x, weight), ops.add_rms_norm(short.float(), x, weight))
        assert_same(ops.rope(x, short, short), ops.rope(x, short.float(), short.float()))
        target = x.argmax(-1)
        assert ops.cross_entropy(short, target).dtype == torch.float32
        loss = ops.linear_cross_entropy(x, weight.diag(), target)
        scored = ops.linear_token_log_probs(x, weight.diag(), target, bias=weight)
    assert_same(loss, ops.linear_cross_entropy(short, short_weight.diag(), target))
    assert_same(scored, ops.linear_token_log_probs(short, short_weight.diag(), target, bias=weight))


def test_make_fx_traces_forward_and_backward_with_symbolic_sizes():
    def step(x, weight, grad):
        return differentiate(EveryOp(), [x, weight], {}, lambda _: grad)

    graph = make_fx(step, tracing_mode="symbolic")(*model_inputs(2, 3, 20), torch.randn(3, 2, 20))
    traced = {n.target.name() for n in graph.graph.nodes if hasattr(n.target, "name")}
    assert {op.overload.name() for op in OPS} <= {n.removesuffix("_forward") for n in traced}
    assert "dtensor_rules::rms_norm_backward" in traced
    other = [*model_inputs(5, 4, 9), torch.randn(4, 5, 9)]
    assert_same(graph(*other), step(*other))


def test_export_keeps_sizes_dynamic():
    batch, width = torch.export.Dim("batch"), torch.export.Dim("width")
    program = torch.export.export(
        EveryOp(), tuple(model_inputs(2, 3, 20)), dynamic_shapes=({0: batch, 2: width}, {0: width})
    )
    other = model_inputs(5, 3, 9)
    assert_same(program.module()(*other), EveryOp()(*other))


def test_sizes_that_depend_on_data():
    def select(x, weight):
        rows = x[x[:, 0] > 0]
        mixed = ops.softmax(ops.swiglu(ops.add(ops.rms_norm(rows, weight), weight), rows))
        target = rows.argmax(-1)
        loss = ops.linear_cross_entropy(ops.rope(mixed, weight, weight), weight.diag(), target)
        return ops.cross_entropy(mixed, target, reduction="none") + loss

    inputs = [torch.randn(9, 4), torch.randn(4)]
    assert_same(make_fx(select, tracing_mode="symbolic")(*inputs)(*inputs), select(*inputs))


@every_device
def test_inductor_compiles_one_graph_for_all_sizes(device):
    compiled = torch.compile(EveryOp(), fullgraph=True, dynamic=True)
    for stance, sizes in (("default", (2, 3, 20)), ("fail_on_recompile", (5, 4, 9))):
        inputs = model_inputs(*sizes, device)
        with torch.compiler.set_stance(stance):
            actual = differentiate(compiled, inputs, {}, upstream)
        torch.testing.assert_close(actual, differentiate(EveryOp(), inputs, {}, upstream))


def test_a_compiled_call_follows_its_temperature():
    tensors = BY_NAME["token_log_probs"].typical.tensors()
    compiled = torch.compile(ops.token_log_probs, backend="aot_eager")
    for temperature in (0.5, 0.75, 2, np.float64(0.25), np.float64(1.5)):
        expected = ops.token_log_probs(*tensors, temperature=float(temperature))
        assert_same(compiled(*tensors, temperature=temperature), expected)


def test_compiled_autograd():
    inputs = model_inputs(2, 3, 20)
    expected = differentiate(EveryOp(), inputs, {}, upstream)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        torch.testing.assert_close(differentiate(EveryOp(), inputs, {}, upstream), expected)
