"""Compares `infer` with DTensor's own strategies, on aten ops and torch's OpInfo samples.

A split is a placement for each tensor argument, on two ranks, with which the op runs and nothing
moves. Run it with `python -m benchmarks.opinfo`. OpInfo needs the package expecttest.
"""

import argparse
import collections
import itertools
import math
import statistics
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_rules as dr
from benchmarks.harness import cpu_seconds
from dtensor_rules._compat.simulation import simulated_mesh
from dtensor_rules._compat.strategies import has_strategy
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.simulator import _placing
from dtensor_rules.checking.simulator._target import target_of
from dtensor_rules.checking.simulator._trials import Options
from dtensor_rules.sharding.internals import kernel_and_signature, layout_of

MESH = (2,)
MAX_ELEMENTS = 5000
MAX_TENSORS = 4
SAMPLES_SEEN = 40


@dataclass
class Case:
    op: Any
    sample: Sample
    fresh: list[Sample]


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def _single_calls(info: Any, seed: int) -> Iterator[tuple[Any, Sample] | None]:
    """For each of an OpInfo's samples, the aten call that it makes, if it makes just one."""
    torch.manual_seed(seed)
    for made in itertools.islice(
        info.sample_inputs_func(info, "cpu", torch.float32, False), SAMPLES_SEEN
    ):
        try:
            with _Calls() as calls:
                info.op(made.input, *made.args, **made.kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            calls.seen.clear()
        if len(calls.seen) == 1:
            op, args, kwargs = calls.seen[0]
            yield op, Sample(kernel_and_signature(op)[1], args, kwargs)
        else:
            yield None


def _suits(op: Any, sample: Sample) -> bool:
    """Random and uninitialised results cannot be compared."""
    sizes = [tensor.numel() for tensor in sample.tensors]
    return (
        has_strategy(op)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and "empty" not in op.name()
        and 0 < len(sizes) <= MAX_TENSORS
        and min(sizes) > 0
        and 1 < max(sizes) <= MAX_ELEMENTS
        and all(tensor.layout == torch.strided for tensor in sample.tensors)
    )


def _form(sample: Sample) -> str:
    return repr(sample.arguments([(tensor.shape, tensor.dtype) for tensor in sample.tensors]))


def cases() -> list[Case]:
    """For each aten op, the sample that has the most dims to split, and two more of its form."""
    found: dict[str, Case] = {}
    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        calls = list(_single_calls(info, 0))
        usable = [(i, *call) for i, call in enumerate(calls) if call and _suits(*call)]
        if not usable:
            continue
        index, op, sample = max(
            usable, key=lambda it: sum(n > 1 for t in it[2].tensors for n in t.shape)
        )
        if op.name() not in found:
            again = (next(itertools.islice(_single_calls(info, s), index, None)) for s in (1, 2))
            fresh = [call[1] for call in again if call and _form(call[1]) == _form(sample)]
            found[op.name()] = Case(op, sample, fresh)
    return [found[name] for name in sorted(found)]


def _is_pointwise(case: Case) -> bool:
    return torch.Tag.pointwise in case.op.tags


def built_in_splits(case: Case) -> set[str]:
    mesh, sample, dispatcher = simulated_mesh("cpu", MESH, 0), case.sample, DTensor._op_dispatcher
    choices: list[list[Placement]] = [
        [Replicate(), *(Shard(dim) for dim, size in enumerate(t.shape) if size > 1)]
        + [Partial()] * t.is_floating_point()
        for t in sample.tensors
    ]
    splits = set()
    for placements in itertools.islice(itertools.product(*choices), 1, None):
        layouts = [layout_of([placement], MESH) for placement in placements]
        tensors = [
            _placing.as_dtensor(
                t.chunk(2, p.dim)[0] if isinstance(p, Shard) else t, t.shape, at, mesh
            )
            for t, p, at in zip(sample.tensors, placements, layouts, strict=True)
        ]
        args, kwargs = sample.arguments(tensors)
        schema: Any = dispatcher.unwrap_to_op_info(case.op, tuple(args), kwargs).schema
        try:
            decision: Any = dispatcher.sharding_propagator.propagate_op_sharding_non_cached(schema)
        except (RuntimeError, AssertionError, ValueError):  # DTensor refuses these placements
            continue
        needed = decision.redistribute_schema.args_spec if decision.needs_redistribute else ()
        if all(
            a.placements == b.placements for a, b in zip(needed, schema.args_spec, strict=False)
        ):
            splits.add(" ".join(layout.describe(MESH) for layout in layouts))
    return splits


def inferred_splits(case: Case, rule: dr.Rule) -> set[str]:
    options = Options(target_of(case.op).with_rule(rule).model, case.sample, ())
    trials = (options.trial(MESH, (choice,)) for choice in options.choices)
    return {" ".join(at.describe(MESH) for at in trial.layouts) for trial in trials if trial}


def _verdict(ours: set[str], theirs: set[str]) -> str:
    more, fewer = bool(ours - theirs), bool(theirs - ours)
    return ("the same", "more", "fewer", "some more, some fewer")[more + 2 * fewer]


def compare(case: Case, counts: collections.Counter[str], seconds: list[float]) -> None:
    name, sample = case.op.name(), case.sample
    start = cpu_seconds()
    try:
        rule = dr.infer(case.op, sample.args, sample.kwargs, quiet=True)
    except (dr.RuleViolation, dr.ShardingError, dr.RuleError) as error:
        counts["no rule"] += 1
        print(f"{name}: no rule: {error}")
        return
    seconds.append(cpu_seconds() - start)
    for fresh in case.fresh:
        counts["fresh samples"] += 1
        try:
            dr.verify(case.op, fresh.args, fresh.kwargs, rule=rule, gradients=False)
        except dr.RuleViolation as violation:
            counts["fresh samples that fail"] += 1
            print(violation)
    ours, theirs = inferred_splits(case, rule), built_in_splits(case)
    for kind, partial in (("shards only", False), ("with a Partial", True)):
        mine, built_in = ({s for s in it if ("P" in s) == partial} for it in (ours, theirs))
        counts[f"{kind}: {_verdict(mine, built_in)}"] += 1
    counts[f"all splits: {_verdict(ours, theirs)}"] += 1
    print(f"{name}: {rule}")
    for label, only in (("only inferred", ours - theirs), ("only built in", theirs - ours)):
        if only:
            print(f"    {label}: {'; '.join(sorted(only))}")
    sys.stdout.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops, such as aten::mm")
    parser.add_argument(
        "--pointwise", type=int, default=20, help="how many of the many pointwise ops to take"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    every = cases()
    pointwise = list(filter(_is_pointwise, every))
    chosen = [case for case in every if not _is_pointwise(case)]
    if options.pointwise > 0:
        chosen += pointwise[:: math.ceil(len(pointwise) / options.pointwise)]
    if options.names:
        chosen = [case for case in every if case.op.name() in options.names]
    counts: collections.Counter[str] = collections.Counter({"fresh samples that fail": 0})
    seconds: list[float] = []
    for case in chosen:
        compare(case, counts, seconds)
    print(f"\n{len(chosen)} ops on torch {torch.__version__}. infer finds, beside DTensor:")
    for label, count in sorted(counts.items()):
        print(f"{count:5}  {label}")
    if seconds:
        print(f"infer, CPU s: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}")
    return int(counts["fresh samples that fail"] > 0)


if __name__ == "__main__":
    sys.exit(main())
