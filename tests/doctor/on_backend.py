"""Checks `intercept` on the PrivateUse1 backend whose library is the first argument."""

import sys
import types
import warnings

import torch
from torch.testing import assert_close

import dtensor_rules as dr

torch.utils.rename_privateuse1_backend("toy")
module = types.ModuleType("toy")
module.is_available = lambda: True
module.current_device = lambda: 0
torch._register_device_module("toy", module)
torch.ops.load_library(sys.argv[1])
take_calls = torch.ops.backend.take_calls
# Autograd's thread for the device may free the last backward pass while Python ends, which aborts.
torch.autograd.set_multithreading_enabled(False)

torch.default_generator.manual_seed(0)
host = torch.randn(2, 3, requires_grad=True)


def check(name, function, arrives_as):
    expected = function(host)
    weights = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(expected, host, weights)
    x, weights = host.detach().to("toy").requires_grad_(), weights.to("toy")
    calls = []

    def kernel(x, *args):
        calls.append(name)
        return function(x.cpu()).to("toy")

    take_calls()
    function(x)
    assert take_calls() == [arrives_as]

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, lambda x, *args: kernel(x.detach()), "PrivateUse1")
        if (result := function(x)).requires_grad:
            result.backward(weights)
        assert calls == [name] and x.grad is None

    with dr.intercept(f"aten::{name}", "toy", kernel):
        for context in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            calls.clear()
            take_calls()
            with context():
                result = function(x.clone())
            assert calls == [name] and arrives_as not in take_calls()
            assert_close(result.detach().cpu(), expected)
        result.backward(weights)
    assert_close(x.grad.cpu(), gradient)


check("selu", torch.selu, "aten::elu")
check("flatten.using_ints", torch.flatten, "aten::view")
