"""The forms of SwiGLU: an MLP with a gate and an up projection, packed or not, and experts."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dtensor_rules import ops
from dtensor_rules.contrib.transformers._dtypes import cast, result_dtype
from dtensor_rules.contrib.transformers._proofs import Evidence, Kind, Run, named
from dtensor_rules.contrib.transformers._terms import Trace, formula, under_all_conditions

_WHAT = "SwiGLU, with SiLU as an activation that has no hook"


def _gated(gate: Tensor, up: Tensor) -> Any:
    return formula(F.silu(gate) * up)


def _projections(evidence: Evidence, trace: Trace) -> set[tuple[str, ...]]:
    """Their names, if the MLP calls them in the fused order: each may draw random numbers."""
    result, names = evidence.call(trace), tuple(name for name, _, _ in trace.calls)
    if len(names) not in (2, 3):
        return set()
    *outputs, last = (trace.term(("call", i), trace.other_dtype) for i in range(len(names)))
    gated = _gated(*(outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)))
    calls = [(name, "x", trace.input_dtype) for name in names[:-1]]
    calls.append((names[-1], gated, trace.other_dtype))
    same = (trace.calls, formula(result), result.dtype) == (calls, formula(last), last.dtype)
    return {names} if same else set()


def _mlp(names: tuple[str, ...], module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
    (x,) = *args, *kwargs.values()
    gate = getattr(module, names[0])(x)
    if len(names) == 2:
        return getattr(module, names[1])(ops.swiglu_packed(gate))
    up = getattr(module, names[1])(x)
    dtype = result_dtype(gate, up, promotes=True)
    return getattr(module, names[2])(ops.swiglu(cast(gate, dtype), cast(up, dtype)))


def _prove_mlp(evidence: Evidence) -> tuple[str, Run]:
    (names,) = under_all_conditions(partial(_projections, evidence), _WHAT)
    return "swiglu" if len(names) == 3 else "swiglu_packed", partial(_mlp, names)


def _is_packed_gate(evidence: Evidence, trace: Trace) -> set[bool]:
    result, x = evidence.call(trace), trace.term("x", trace.input_dtype)
    same = (trace.calls, formula(result), result.dtype) == ([], _gated(*x.chunk(2, -1)), x.dtype)
    return {True} if same else set()


def _gate(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return ops.swiglu_packed(*args, *kwargs.values())


def _prove_experts(evidence: Evidence) -> tuple[str, Run]:
    under_all_conditions(partial(_is_packed_gate, evidence), _WHAT)
    return "swiglu_packed", _gate


def _has_gate(module: nn.Module) -> bool:
    return hasattr(type(module), "_apply_gate") and getattr(module, "has_gate", True)


def why_gate_is_unused(experts: nn.Module) -> str | None:
    chosen = getattr(getattr(experts, "config", None), "_experts_implementation", None) or "eager"
    if chosen in ("auto", "grouped_mm", "batched_mm", "deepgemm"):
        return None
    return f"the experts' implementation is {chosen}, which has an activation of its own"


MLP = Kind("mlp", "forward", named("mlp", "feedforward"), _prove_mlp)
# transformers' implementations of experts share this method, between their two products.
EXPERTS = Kind("experts", "_apply_gate", _has_gate, _prove_experts)
