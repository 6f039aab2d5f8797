"""`trace()` against kernels that record their own calls."""

import contextlib

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import dtensor_rules as dr
from dtensor_rules._compat import dispatcher


def own_keys(event):
    """As the kernels of broken.cpp name themselves."""
    keys = [key for key in event.keys if key != "ADInplaceOrView"]
    return ["Autograd" if key.startswith("Autograd") else key for key in keys]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_keys_are_those_that_ran(ops, device, context):
    with context():
        x = torch.ones(2, device=device)
        with dr.trace() as trace:
            ops.mul_sound(x, x)
    (call,) = trace.events
    assert call.name == "broken::mul_sound"
    assert own_keys(call) == ops.take_calls() != []


def test_a_kernel_that_does_not_redispatch_is_the_last(ops):
    x = torch.ones(2)
    with dr.trace() as trace:
        ops.mul_raw_forward(x, x)
    assert own_keys(trace.events[0]) == ops.take_calls() == ["Autograd"]


def test_python_kernels_and_autocast(library):
    ran = []
    library.define("f(Tensor x) -> Tensor")
    op = getattr(torch.ops, library.ns).f.default

    def kernel(key):
        def run(keys, x):
            ran.append(key)
            return (
                x + 1
                if key == "CPU"
                else op.redispatch(keys.remove(keys.highestPriorityTypeId()), x)
            )

        library.impl("f", run, key, with_keyset=True)

    for key in ("CPU", "AutogradCPU", "AutocastCPU"):
        kernel(key)
    with torch.autocast("cpu"), dr.trace() as trace:
        op(torch.ones(1))
    assert trace.find(op.name())[0].keys == ran == ["AutocastCPU", "AutogradCPU", "CPU"]


def test_decomposition_and_backward():
    x = torch.ones(2, requires_grad=True)
    with dr.trace() as trace:
        torch.selu(x).sum().backward()
    assert [call.name for call in trace.events[0].calls] == ["aten::elu"]
    assert str(trace).startswith(
        "aten::selu(float32[2])\n  [AutogradCPU] decomposes (CompositeImplicitAutograd)\n"
    )
    assert "backward: EluBackward0" in str(trace) and trace.find("aten::elu_backward")
    assert "aten::elu(" not in trace.format(depth=1)


def test_entry_into_torch_dispatch(ops):
    x = TwoTensor(torch.ones(2), torch.ones(2))
    with dr.trace() as trace:
        ops.mul_sound(x, x)
    calls = trace.find("broken::mul_sound")
    assert "[Python] TwoTensor.__torch_dispatch__" in str(calls[0])
    assert [key for key in own_keys(calls[0]) if key != "Python"] == ops.take_calls()


def test_leaves_nothing_behind(ops):
    before = dispatcher.computed_table("broken::mul_sound")
    with pytest.raises(RuntimeError, match="expected scalar type"), dr.trace() as trace:
        with pytest.raises(RuntimeError, match="another trace"), dr.trace():
            pass
        ops.mul_sound(torch.ones(2).double(), torch.ones(2).double())
    assert trace.find("broken::mul_sound")[0].keys[-1] == "CPU"
    assert dispatcher.computed_table("broken::mul_sound") == before
    assert ops.mul_sound(torch.ones(2), torch.ones(2)).tolist() == [1, 1]


@pytest.mark.distributed(world_size=2, backend="gloo")  # the kernel is host code
def test_plan_and_collectives(ops, mesh):
    dr.register(ops.mul_sound, "a[m _], b[m _] -> [m _]")
    a, b = (distribute_tensor(torch.ones(4, 4), mesh, [Shard(dim)]) for dim in (0, 1))
    for _ in range(2):  # a new plan, and a cached one
        with dr.trace() as trace:
            ops.mul_sound(a, b)
        events = list(trace.events[0].walk())
        assert "DTensor.__torch_dispatch__" in str(trace)
        assert ["splits m" in event.name for event in events if event.kind == "plan"] == [True]
        assert [" of b " in event.name for event in events if event.kind == "collective"] == [True]
        assert any("c10d" in event.name for event in events if event.kind == "op")


def test_find_takes_every_form_of_an_op():
    with dr.trace() as trace:
        dr.ops.softmax(torch.ones(2))
    packet = torch.ops.dtensor_rules.softmax
    names = ("dtensor_rules::softmax.default", "dtensor_rules.softmax")
    found = trace.find("dtensor_rules::softmax")
    assert len(found) == 1
    assert all(trace.find(op) == found for op in (*names, packet, packet.default, dr.ops.softmax))
    assert trace.find("no::such") == []
