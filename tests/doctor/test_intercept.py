"""A backend never sees a composite op, until `intercept` hands it over with gradients intact."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dtensor_rules as dr
from dtensor_rules._compat import dispatcher
from tests.doctor.building import ROOT, build

aten = torch.ops.aten


class Recording:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.function(*args, **kwargs)


def selu(x):
    return 1.0507009873554805 * torch.where(x > 0, x, 1.6732632423543772 * x.expm1())


def sample(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_on_a_privateuse1_backend():
    # A process has room for one such backend, and cannot unload it.
    script = Path(__file__).with_name("on_backend.py")
    done = subprocess.run([sys.executable, script, build("backend")], cwd=ROOT, check=False)
    assert done.returncode == 0


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_kernel_runs_in_every_mode(context):
    kernel, x = Recording(selu), sample(5)
    expected = torch.selu(x)
    with dr.intercept("aten::selu", "cpu", kernel), context():
        assert_close(torch.selu(x.clone()), expected)
    torch.selu(x)
    assert kernel.calls == 1


def test_gradients_come_from_the_decomposition():
    with dr.intercept(aten.selu, "cpu", selu):
        assert torch.autograd.gradcheck(torch.selu, sample(5), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(torch.selu, sample(5))
    linear = Recording(lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias))
    with dr.intercept("aten::linear", "cpu", linear):
        x = sample(3, 3)
        assert torch.autograd.gradcheck(aten.linear, (sample(2, 3), sample(4, 3), sample(4)))
        assert torch.autograd.gradcheck(lambda x: aten.linear(x, x), x)
    assert linear.calls


def test_backward_replaces_them():
    x = sample(5)
    with dr.intercept(aten.selu, "cpu", selu, backward=lambda grad, x, result: grad * result):
        torch.selu(x).sum().backward()
    assert_close(x.grad, torch.selu(x))
    with dr.intercept(aten.selu, "cpu", selu, backward=lambda grad, x: (grad, grad)):
        result = torch.selu(x).sum()
    with pytest.raises(RuntimeError, match="returned 2 gradients"):
        result.backward()


def test_a_view_can_still_be_written_through():
    kernel = Recording(torch.flatten)  # calling the op itself gives the decomposition
    x = sample(2, 3)
    with dr.intercept("aten::flatten.using_ints", "cpu", kernel):
        y = x.clone()
        y.flatten().mul_(3)
        y.sum().backward()
    assert kernel.calls == 1
    assert_close((y, x.grad), (3 * x, torch.full_like(x, 3)))


def test_in_place():
    kernel = Recording(lambda x: x.copy_(selu(x)))
    with dr.intercept("aten::selu_", "cpu", kernel):
        assert torch.autograd.gradcheck(lambda x: torch.selu_(x.clone()), sample(5))
    assert kernel.calls


def test_a_random_op_needs_backward():
    with dr.intercept("aten::dropout", "cpu", aten.dropout):
        result = torch.dropout(sample(5), 0.5, True).sum()
        with pytest.raises(RuntimeError, match="draws random numbers"):
            result.backward()


def test_only_the_named_device_changes():
    before, kernel = dispatcher.computed_table("aten::selu"), Recording(selu)
    with dr.intercept(aten.selu, "cuda", kernel):
        after = dispatcher.computed_table("aten::selu")
        torch.selu(sample(2))
    assert {key for key in after if after[key] != before[key]} == {"CUDA", "AutogradCUDA"}
    assert (kernel.calls, dispatcher.computed_table("aten::selu")) == (0, before)


@pytest.mark.filterwarnings("ignore:.*Warning only once for all operators")
def test_the_latest_is_in_force():
    x = sample(2)
    with contextlib.ExitStack() as stack:
        stack.enter_context(dr.intercept(aten.selu, "cpu", torch.zeros_like))
        with dr.intercept(aten.selu, "cpu", torch.ones_like):
            assert torch.selu(x).tolist() == [1, 1]
        assert torch.selu(x).tolist() == [0, 0]


def test_bad_requests():
    with pytest.raises(ValueError, match="not a composite op"):
        dr.intercept("aten::elu", "cpu", selu)
    with pytest.raises(ValueError, match="not a device type"):
        dr.intercept("aten::selu", "gpu", selu)
    with pytest.raises(TypeError, match="callable"):
        dr.intercept("aten::selu", "cpu", None)
