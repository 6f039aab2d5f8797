"""Examines a Function class, a module or a wrapped function, none of which has a dispatch table."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import dispatcher, tracing
from dtensor_rules._errors import ShardingError
from dtensor_rules.doctor._calls import tensors_in
from dtensor_rules.doctor._finding import Finding, Severity
from dtensor_rules.doctor._gradients import same_bits
from dtensor_rules.doctor._isolation import run_isolated
from dtensor_rules.sharding import internals
from dtensor_rules.sharding.internals import callee_of_wrapped, class_of


@dataclass
class _Seen:
    written: list[str]
    drew: bool
    captures: bool


class _Examination:
    def __init__(self, subject: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        self._callee = callee_of_wrapped(subject)
        self._kernel, self._signature = internals.kernel_and_signature(
            subject if self._callee is None else self._callee.kernel
        )
        cls = class_of(self._kernel)
        self.name = self._signature.name
        self._line = f"dtensor_rules.register({cls.__name__}" if cls else "dtensor_rules.wrap(..."
        self._has_sample = args is not None or kwargs is not None
        self._args: Sequence[Any] = args if isinstance(args, list | tuple) else (args,)
        self._args = () if args is None else self._args
        self._kwargs = self._signature.with_held(kwargs)
        self._found = list(internals.find(self._args, self._kwargs, torch.Tensor))
        self._tensors: list[torch.Tensor] = [tensor for *_, tensor in self._found]
        for tensor in self._tensors if self._has_sample else ():
            if dispatcher.handles_dispatch(tensor) or tensor.is_meta:
                raise TypeError(
                    f"diagnose: the samples for {self.name}, and a module's parameters, must be "
                    "plain tensors with values. For a DTensor, pass its full_tensor()."
                )

    def _call(self, tensors: Sequence[torch.Tensor]) -> Any:
        positions = [position for position, *_ in self._found]
        args, kwargs = internals.replace(positions, tensors, self._args, self._kwargs)
        return self._kernel(*args, **kwargs)

    def _observe(self, originals: Sequence[torch.Tensor]) -> _Seen:
        copies = [tensor.clone() for tensor in originals]
        mark = _C.generator_mark(torch.device("cpu"))
        results = self._call(copies)
        pairs = zip(self._found, copies, originals, strict=True)
        keys = [key for ((key, _), *_), now, before in pairs if not same_bits(now, before)]
        try:
            _C.refuse_captured(self.name, tensors_in(results), copies)
            captures = False
        except ShardingError:
            captures = True
        drew = mark != _C.generator_mark(torch.device("cpu"))
        return _Seen(list(dict.fromkeys(map(self._signature.name_of, keys))), drew, captures)

    def _fake(self) -> None:
        with tracing.fakes_of(self._tensors) as fakes:
            self._call(fakes)

    def _finding(self, code: str, severity: Severity, message: str, fix: str) -> Finding:
        return Finding(self.name, code, severity, message, fix)

    def findings(self) -> Iterator[Finding]:
        if self._callee is None:
            message = "It has no sharding rule, so it gets DTensors where it expects tensors."
            fix = f'Find one with dtensor_rules.infer, and give it:\n    {self._line}, "<rule>")'
            yield self._finding("missing-rule", "warning", message, fix)
        if not self._has_sample:
            return
        dispatcher.import_what_probes_need()
        on_cpu = [tensor.detach().cpu() for tensor in self._tensors]
        outcome = run_isolated(functools.partial(self._observe, on_cpu))
        if outcome.value is None and any(t.device.type != "cpu" for t in self._tensors):
            message = f"Probes run on CPU copies, and with those it {outcome.failure}"
            yield self._finding("not-probed", "warning", message, "Run verify on the device.")
        elif outcome.value is None:
            message = f"With the sample arguments, as plain tensors, it {outcome.failure}"
            fix = "Pass arguments that it accepts. If these are right, its kernel is at fault."
            code = "crash" if outcome.death else "sample-failed"
            yield self._finding(code, "error", message, fix)
        else:
            yield from self._contract(outcome.value)
            yield from self._tracing()

    def _contract(self, seen: _Seen) -> Iterator[Finding]:
        callee = self._callee
        rule = None if callee is None else callee.source.for_call(self._args, self._kwargs)
        declared = set() if callee is None else set(callee.facts.mutated)
        exempt = set() if rule is None else rule.named("scratch")
        if hidden := [name for name in seen.written if name not in declared | exempt]:
            yield self._finding(
                "undeclared-mutation",
                "error",
                f"It wrote to {' and '.join(hidden)}, so a call is refused where that has to move "
                "or other ranks hold it too.",
                f"Declare it:\n    {self._line}, rule, mutates={[*sorted(declared), *hidden]})\n"
                f"Or add '; scratch {', '.join(hidden)}' to the rule if nobody reads it later.",
            )
        if seen.drew and not (rule is not None and rule.has("random")):
            message = "It drew random numbers, which equal seeds would repeat in every shard."
            yield self._finding(
                "undeclared-random", "error", message, "Add '; random' to the rule."
            )
        if seen.captures:
            message = (
                "It uses a trainable tensor that is no argument, of whose gradient each rank would "
                "get only its own part."
            )
            fix = "Pass the tensor as an argument, or make it a parameter of the module."
            yield self._finding("captured-tensor", "error", message, fix)

    def _tracing(self) -> Iterator[Finding]:
        if self._callee is not None and self._callee.fake is not None:
            return
        if failure := run_isolated(self._fake).failure:
            yield self._finding(
                "missing-fake",
                "warning",
                f"torch.compile may not be able to trace it. On fake tensors it {failure}",
                f"Give it a function that returns empty tensors like its results:\n"
                f"    {self._line}, rule, fake=...)",
            )


def examine(subject: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Iterator[Finding]:
    return _Examination(subject, args, kwargs).findings()
