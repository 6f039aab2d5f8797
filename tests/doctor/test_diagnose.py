"""Each broken op gets its own finding, and a sound one gets none."""

import numpy
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import dtensor_rules as dr


def codes(findings, severity=None):
    return {f.code for f in findings if severity in (None, f.severity)}


def samples(op):
    kinds = [str(argument.type) for argument in op.default._schema.arguments]
    return [torch.rand(2, 3) + 1 if kind == "Tensor" else "label" for kind in kinds]


@pytest.mark.parametrize(
    ("name", "errors", "warnings"),
    [
        ("myadd", {"catch-all"}, {"missing-fake", "missing-autograd"}),
        ("cloned_double", {"catch-all"}, {"missing-fake", "missing-autograd"}),
        ("first", {"catch-all"}, {"missing-fake", "missing-autograd"}),
        ("mul_inside", {"catch-all"}, {"missing-fake"}),
        ("mul_beside", {"catch-all"}, {"missing-fake"}),
        ("add_into", {"catch-all", "undeclared-mutation"}, set()),
        ("honest", set(), set()),
        ("mul_sound", set(), set()),
        ("mul_bare", set(), {"missing-fake", "missing-autograd"}),
        ("mul_explicit", set(), {"missing-fake", "missing-autograd"}),
        ("mul_wrong_fake", {"fake-mismatch"}, {"missing-autograd"}),
        ("mul_raw_forward", {"autograd-no-redispatch"}, set()),
        ("mul_raw_backward", {"autograd-no-redispatch"}, set()),
        ("add_hidden", {"undeclared-mutation"}, set()),
        ("same", {"undeclared-alias"}, {"missing-fake", "missing-autograd"}),
        ("crash", {"crash"}, {"missing-fake", "missing-autograd"}),
    ],
)
def test_with_samples(ops, name, errors, warnings):
    op = getattr(ops, name)
    arguments = samples(op)
    copies = [tensor.clone() for tensor in arguments]
    findings = dr.diagnose(op, arguments)
    assert codes(findings, "error") == errors
    assert codes(findings, "warning") - {"missing-rule"} == warnings
    assert all(finding.message and finding.fix for finding in findings)
    assert all(map(torch.equal, arguments, copies)) and ops.take_calls() == []


def test_without_samples_a_catch_all_is_a_suspicion(ops):
    for op in (ops.myadd, ops.honest):
        (finding,) = dr.diagnose(op)
        assert (finding.code, finding.severity) == ("suspected-catch-all", "warning")
        assert "broken.cpp:" in finding.message


def test_from_the_table_alone(ops):
    assert codes(dr.diagnose(ops.add_hidden), "error") == {"droppable-effect"}
    assert "missing-rule" in codes(dr.diagnose(ops.mul_bare))
    assert codes(dr.diagnose("aten::selu")) == {"composite"}
    bad, missing = dr.diagnose(ops.type_variable)
    assert (bad.code, missing.code) == ("bad-schema", "missing-kernel")
    assert '"type_variable(Tensor x, int n) -> Tensor"' in bad.fix


def test_the_python_fix_works_as_pasted(ops):
    arguments = samples(ops.add_and_return)
    finding = dr.diagnose(ops.add_and_return, arguments)[0]
    lines = finding.fix.partition("without recompiling:\n")[2].splitlines()
    scope = {"dtensor_rules": dr}
    exec("\n".join(line[4:] for line in lines[:-1]), scope)
    with eval(lines[-1].strip(), scope):
        assert codes(dr.diagnose(ops.add_and_return, arguments), "error") == set()


def test_a_catch_all_in_python_gets_a_fix_in_python(library):
    def negate(x):
        return torch.from_numpy(-x.detach().numpy())

    library.define("negate(Tensor x) -> Tensor")
    library.impl("negate", negate, "CompositeImplicitAutograd")
    finding = dr.diagnose(f"{library.ns}::negate", (torch.ones(3),))[0]
    assert finding.code == "catch-all"
    lines = finding.fix.partition("\nOr,")[0].replace("::negate", "::mended").splitlines()[1:]
    scope = {"torch": torch, "negate_cpu": negate, "negate_cuda": negate}
    exec("\n".join(map(str.strip, lines)), scope)
    assert codes(dr.diagnose(f"{library.ns}::mended", (torch.ones(3),)), "error") == set()


def test_an_op_that_only_this_process_has(library):
    @torch.library.custom_op(f"{library.ns}::f", mutates_args=())
    def f(xs: list[torch.Tensor], bias: torch.Tensor | None = None, *, n: int = 2) -> torch.Tensor:
        return torch.from_numpy(numpy.tile(xs[0].detach().numpy(), n))

    arguments = ([torch.ones(3)],), {"n": 3}
    assert codes(dr.diagnose(f, *arguments)) == {"missing-fake", "missing-autograd", "missing-rule"}
    f.register_fake(lambda xs, bias=None, *, n=2: xs[0].new_empty(6))
    assert "shape [6], the real one [9]" in dr.diagnose(f, *arguments)[0].message
    f.register_fake(lambda xs, bias=None, *, n=2: xs[0].new_empty(3 * n))
    f.register_autograd(lambda _, grad: ([grad.view(-1, 3).sum(0)], None))
    dr.register(f, "xs[_] -> [_]")
    assert dr.diagnose(f, *arguments) == []


def test_the_backward_of_an_op_with_a_halo_needs_no_rule():
    @torch.library.custom_op("doctor_halo::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("doctor_halo::double_backward", mutates_args=())
    def double_backward(grad: torch.Tensor) -> torch.Tensor:
        return grad * 2

    for op in (double, double_backward):
        op.register_fake(torch.empty_like)
    double.register_autograd(lambda _, grad: double_backward(grad))
    for clause, found in (("", {"missing-rule"}), ("; halo s(1, 0)", set())):
        dr.register(double, "x[s] -> [s]" + clause)
        assert codes(dr.diagnose(double, (torch.ones(3),))) == found


def test_our_own_ops_have_no_errors():
    x = torch.randn(3, 4)
    for name, arguments in {
        "add": (x, x),
        "rms_norm": (x, x[0], 1e-6),
        "softmax": (x, 1),
        "swiglu": (x, x),
    }.items():
        findings = dr.diagnose(f"dtensor_rules::{name}", arguments)
        assert codes(findings) - {"missing-rule"} == set()


def test_bad_samples(ops):
    x = torch.ones(2)
    with pytest.raises(TypeError, match=r"the argument b .* is missing"):
        dr.diagnose(ops.mul_sound, (x,))
    with pytest.raises(TypeError, match="plain tensors"):
        dr.diagnose(ops.mul_sound, (x, TwoTensor(x, x)))
    assert codes(dr.diagnose(ops.myadd, (x.double(), x.double())), "error") == {"sample-failed"}
