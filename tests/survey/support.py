"""Makes kernels that no other test has, and reads what a survey says of them."""

import itertools

import torch

import dtensor_rules as dr

_numbers = itertools.count()
_library = torch.library.Library("surveyed", "FRAGMENT")


def op_of(kernel, arguments="Tensor x", results="Tensor", key="CPU"):
    name = f"op{next(_numbers)}"
    _library.define(f"{name}({arguments}) -> {results}")
    _library.impl(name, kernel, key)
    return getattr(getattr(torch.ops, _library.ns), name).default


def function_of(formula):
    """A Function class of one tensor, whose backward pass is that of the formula."""

    def forward(ctx, x):
        ctx.x = x
        return formula(x)

    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return torch.autograd.grad(formula(x), x, grad)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    members["__module__"] = __name__
    return type(f"Function{next(_numbers)}", (torch.autograd.Function,), members)


def surveyed(run):
    with dr.survey() as found:
        run()
    return found


def by_name(found, op):
    return next(kernel for kernel in found.kernels if kernel.name == op.name())


def rule_for(kernel, **arguments):
    """The rule that the survey's file would give a call with these arguments."""
    if not kernel.rule.branches:
        return kernel.rule.default
    names = {"torch": torch}
    exec(str(kernel.rule), names)
    return names["rule"](**{name: arguments[name] for name in kernel.rule.parameters})
