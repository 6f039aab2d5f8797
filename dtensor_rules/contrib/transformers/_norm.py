"""The forms of RMSNorm: with no weight, with a weight, and with one that is an offset from 1."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_rules import ops
from dtensor_rules.contrib.transformers._dtypes import beside, cast, result_dtype
from dtensor_rules.contrib.transformers._proofs import Evidence, Kind, Run, named
from dtensor_rules.contrib.transformers._terms import Trace, formula, under_all_conditions


@dataclass(frozen=True)
class _Form:
    eps: float
    weight: str | None
    offset: bool
    promotes: bool

    def unfused(self, x: Tensor, weight: Tensor) -> Tensor:
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        if self.weight is not None:
            normed = normed * (1 + weight if self.offset else weight)
        return normed.to(result_dtype(x, weight, self.promotes))

    def fused(self, module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = *args, *kwargs.values()
        if self.weight is None:
            return ops.rms_norm(x, None, self.eps)
        weight = getattr(module, self.weight)
        if weight.shape[0] != x.shape[-1]:
            return NotImplemented
        x = cast(x, result_dtype(x, weight, self.promotes))
        if self.offset:
            weight = 1 + cast(weight, torch.promote_types(weight.dtype, torch.float32))
        return ops.rms_norm(x, beside(x, weight), self.eps)


def _matches(evidence: Evidence, trace: Trace) -> set[_Form]:
    result, found = evidence.call(trace), set()
    weight = next((name for name, fact in evidence.reads.items() if fact == ("vector",)), None)
    operands = trace.term("x", trace.input_dtype), trace.term(("vector", weight), trace.other_dtype)
    flags = (False, True) if weight else (False,)
    for eps, offset, promotes in itertools.product(trace.numbers, flags, flags):
        form = _Form(eps, weight, offset, promotes)
        expected = form.unfused(*operands)
        if (formula(result), result.dtype) == (formula(expected), expected.dtype):
            found.add(form)
    return set() if trace.calls else found


def _prove(evidence: Evidence) -> tuple[str, Run]:
    (form,) = under_all_conditions(partial(_matches, evidence), "RMSNorm")
    return "rms_norm", form.fused


NORM = Kind("norm", "forward", named("norm"), _prove)
