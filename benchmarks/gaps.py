"""Counts the OpInfo ops that stop for want of a DTensor strategy, without and with contrib.aten,
and verifies the rules on the aten calls that OpInfo's samples make.

Run it with `python -m benchmarks.gaps`. OpInfo needs the package expecttest.
"""

import argparse
import collections
import importlib
import logging
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table

import dtensor_rules as dr
from benchmarks.samples import Call, Fault, aten_calls, float32_infos, samples_of, two_ranks
from dtensor_rules._compat.strategies import has_strategy
from dtensor_rules.sharding.internals import callee_of

T = TypeVar("T")
MAX_ELEMENTS = 100_000
# The vectorised and the scalar loop of these kernels disagree on a NaN, so its position matters.
_ERRATIC_ON_NANS = ("hardshrink_backward", "hardtanh_backward", "softshrink_backward")
_STORAGE = "addresses the storage, which no rank has whole"
_SPARSE = "a DTensor cannot be sparse"
_NOT_ATEN = "is no aten op; dtensor_rules.ops has this loss"
REASONS = {
    "aten._to_sparse": _SPARSE,
    "aten._to_dense": _SPARSE,
    "aten.resize_": _STORAGE,
    "aten.resize_as_": _STORAGE,
    "aten.as_strided_copy": _STORAGE,
    "aten.as_strided_scatter": _STORAGE,
    "torch_nn._linear_cross_entropy_batch_chunked": _NOT_ATEN,
    "torch_nn._linear_cross_entropy_batch_chunked_no_reduction": _NOT_ATEN,
}


@dataclass
class Suspect:
    """An OpInfo op whose samples call some op that has no strategy."""

    name: str
    samples: list[Call] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    ops: set[Any] = field(default_factory=set)  # without those of its in-place variant

    @property
    def is_random(self) -> bool:
        return any("Generator" in str(call.function._schema) for call in self.calls)


def spread_out(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced, and the last among them."""
    step = max(1, len(items) / max(count, 1))
    return [items[-1 - int(i * step)] for i in range(min(count, len(items)))]


def suspect_of(info: Any, count: int) -> Suspect:
    """It has up to `count` samples for each set of such ops. All the samples are looked at."""
    suspect = Suspect(info.full_name)
    kinds = collections.defaultdict(list)
    for sample in samples_of(info):
        if sample.tensors and (calls := aten_calls(sample, lambda op: not has_strategy(op))):
            kinds[frozenset(call.function for call in calls)].append(sample)
            suspect.calls += calls
        if info.inplace_variant and isinstance(sample.args[0], torch.Tensor):
            in_place = Call(info.inplace_variant, sample.args, sample.kwargs)
            suspect.calls += aten_calls(
                in_place.map(torch.Tensor.detach), lambda op: not has_strategy(op)
            )
    for ops, samples in kinds.items():
        suspect.ops |= ops
        suspect.samples += spread_out(samples, count)
    return suspect


def _certain_stop(suspect: Suspect) -> Fault | None:
    """An op with neither a strategy nor a decomposition must stop. Getting there can take minutes,
    as DTensor derives strategies for the ops before it.
    """
    if any(it.layout != torch.strided for sample in suspect.samples for it in sample.tensors):
        return None
    for op in sorted(suspect.ops, key=str):
        if not (has_strategy(op) or op in decomposition_table or op._can_decompose()):
            return Fault("stops", str(op))
    return None


def survey(suspects: Iterable[Suspect]) -> dict[str, dict[str, Fault]]:
    """By kind, the first fault of each op, with its tensors split along dim 0 or along dim 1."""
    found: dict[str, dict[str, Fault]] = {"stops": {}, "differs": {}, "raises": {}}
    with two_ranks() as attempt:
        for suspect in suspects:
            if stop := _certain_stop(suspect):
                found["stops"][suspect.name] = stop
                continue
            for fault in (attempt(sample, dim) for sample in suspect.samples for dim in (0, 1)):
                if fault and not (fault.kind == "differs" and suspect.is_random):
                    found[fault.kind].setdefault(suspect.name, fault)
                if suspect.name in found["stops"]:
                    break
    return found


def calls_to_verify(suspects: Iterable[Suspect], count: int) -> list[Call]:
    """For each op that has a rule, up to `count` calls that differ in more than their values."""
    by_op: dict[str, dict[str, Call]] = collections.defaultdict(dict)
    for call in (call for suspect in suspects for call in suspect.calls):
        if call.function in dr.rules() and _size(call) <= MAX_ELEMENTS:
            form = repr(call.map(lambda tensor: (tensor.shape, tensor.dtype)))
            by_op[call.function.name()].setdefault(form, call)
    return [
        call
        for name in sorted(by_op)
        for call in spread_out(sorted(by_op[name].values(), key=_size), count)
    ]


def _size(call: Call) -> int:
    return sum(tensor.numel() for tensor in call.tensors)


def verify_call(call: Call) -> None:
    """The backward ops are among the calls, so gradients are left out."""
    op, name = call.function, call.function.name().removeprefix("aten::")
    if name.partition(".")[0] != "_ctc_loss":
        fixed = "self" if name in _ERRATIC_ON_NANS else ()
        dr.verify(op, call.args, call.kwargs, gradients=False, fixed=fixed)
        return
    # The kernel leaves parts of its second result uninitialised, so only the first is compared.
    callee = callee_of(op)

    def loss(
        log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, *rest: Any
    ) -> Any:
        return op(log_probs, targets, input_lengths, target_lengths, *rest)[0]

    dr.verify(
        loss,
        call.args,
        rule=str(callee.source.for_call(call.args, {}).rule).replace(", [b _ _]", ""),
        collective=lambda *args: callee.collective(*args)[0],
        gradients=False,
    )


def verify(calls: Sequence[Call]) -> int:
    """Returns how many fail."""
    failed = 0
    for call in calls:
        try:
            verify_call(call)
        except (dr.RuleViolation, dr.ShardingError, dr.RuleError) as error:
            failed += 1
            print(error, flush=True)
    names = {call.function.name() for call in calls}
    print(f"verify: {len(calls)} calls of {len(names)} ops, of which {failed} fail.")
    print("OpInfo makes no call of:", *sorted(set(filter(_is_aten, dr.rules())) - names))
    return failed


def _is_aten(name: str) -> bool:
    return name.startswith("aten::")


def report(title: str, found: dict[str, dict[str, Fault]], total: int, details: bool) -> None:
    print(f"\n{title}, of {total} ops on torch {torch.__version__}:")
    for kind, words in (
        ("stops", "stop for want of a strategy"),
        ("differs", "differ from one process"),
        ("raises", "raise something else"),
    ):
        print(f"{len(found[kind]):5}  {words}", flush=True)
        for name, fault in found[kind].items() if details or kind == "differs" else ():
            reason = REASONS.get(fault.detail.rpartition(".")[0])
            print(f"         {name}: {fault.detail}" + (f" ({reason})" if reason else ""))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these OpInfo ops, such as unfold")
    parser.add_argument("--samples", type=int, default=4, help="of each op, to run end to end")
    parser.add_argument("--calls", type=int, default=4, help="of each aten op, to verify")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    infos = [it for it in float32_infos() if not options.names or it.full_name in options.names]
    suspects = [suspect_of(info, options.samples) for info in infos]
    report("Without contrib.aten", survey(suspects), len(infos), details=False)
    importlib.import_module("dtensor_rules.contrib.aten")
    after = survey(suspects)
    report("With contrib.aten", after, len(infos), details=True)
    print()
    return int(verify(calls_to_verify(suspects, options.calls)) + len(after["differs"]) > 0)


if __name__ == "__main__":
    sys.exit(main())
