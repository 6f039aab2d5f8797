"""Turns an op's table, and what the probes saw, into findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import ALL_BACKENDS, CATCH_ALL, OpOverload
from dtensor_rules._schema import is_op, own_op_or, resolve_op
from dtensor_rules.doctor import _fixes, _functions, _rules
from dtensor_rules.doctor._calls import Call
from dtensor_rules.doctor._entry import Entry
from dtensor_rules.doctor._finding import SEVERITIES, Finding, Severity
from dtensor_rules.doctor._guard import Examiner, Verdict, is_raw_access
from dtensor_rules.doctor._isolation import Outcome
from dtensor_rules.doctor._probes import Layout, Probes
from dtensor_rules.doctor._schema_text import corrected
from dtensor_rules.sharding.internals import Local, subject_named

Findings = Iterator[Finding]


def _what_happened(outcome: Outcome[Any]) -> str:
    if is_raw_access(outcome.error):
        return "took a tensor's data pointer"
    return outcome.failure.rstrip(".")


def _differ(real: Sequence[int | None], fake: Sequence[int | None]) -> list[int]:
    pairs = enumerate(zip(real, fake, strict=True))
    return [i for i, (a, b) in pairs if None not in (a, b) and a != b]


def _mismatch(real: Layout | None, fake: Layout | None) -> str:
    if real is None or fake is None:
        return "" if real is fake else f"is {'not ' * (fake is None)}a tensor, unlike the real one"
    for aspect in ("dtype", "device"):
        if getattr(real, aspect) != getattr(fake, aspect):
            return f"has {aspect} {getattr(fake, aspect)}, the real one {getattr(real, aspect)}"
    if len(real.shape) != len(fake.shape) or _differ(real.shape, fake.shape):
        return f"has shape {list(fake.shape)}, the real one {list(real.shape)}"
    if all(real.shape) and any(real.shape[i] != 1 for i in _differ(real.strides, fake.strides)):
        return f"has strides {list(fake.strides)}, the real one {list(real.strides)}"
    return ""


class _Examination:
    def __init__(self, entry: Entry, call: Call | None) -> None:
        self._entry, self._call = entry, call
        self._tried = None if call is None or not entry.has_any_kernel else Probes(entry.op, call)
        # Other probes mean something only if the plain call works.
        self._seen = self._tried.plain.value if self._tried else None
        self._probes = self._tried if self._seen else None
        written = self._seen.written if self._seen else []
        self._hidden_writes = [i for i in written if i not in entry.writes]
        self._verdict, self._evidence = self._judge_catch_all()

    def _judge_catch_all(self) -> tuple[Verdict | None, str]:
        entry = self._entry
        if not entry.has_catch_all:
            return None, ""
        if entry.is_torchs:
            return Verdict.COMPOSITE, ""
        if self._probes:
            outcome = self._probes.catch_all
            if outcome.failure:
                return Verdict.RAW, _what_happened(outcome)
            return (
                (Verdict.RAW, "called the op again") if outcome.value else (Verdict.COMPOSITE, "")
            )
        if self._call and self._tried and self._tried.was_moved:
            verdict = Examiner(entry.op).verdict(self._call)
            return verdict, "took a tensor's data pointer"
        return Verdict.UNKNOWN, ""

    def _finding(self, code: str, severity: Severity, message: str, fix: str) -> Finding:
        return Finding(self._entry.name, code, severity, message, fix)

    def findings(self) -> Findings:
        entry = self._entry
        yield from self._schema()
        yield from self._sample()
        if not entry.has_any_kernel:
            message = "The op has a schema, but no kernel for any device."
            yield self._finding("missing-kernel", "warning", message, _fixes.any_kernel(entry))
            return
        yield from self._catch_all()
        yield from self._effect()
        decomposes = self._verdict is Verdict.COMPOSITE or (
            self._verdict is Verdict.UNKNOWN and not entry.is_repaired
        )
        if not decomposes:
            yield from self._writes_and_aliases()
            yield from self._fake()
        if entry.takes_tensors and not (decomposes and "CPU" not in entry.registered):
            yield from self._autograd()
            yield from self._rule()

    def _schema(self) -> Findings:
        entry = self._entry
        unknown = dispatcher.type_variables(entry.schema)
        if unknown and not entry.is_torchs:
            fixed = corrected(str(entry.schema))
            yield self._finding(
                "bad-schema",
                "error",
                f"A schema has no type {unknown[0]}. Torch takes the word for a type variable, "
                "which no C++ kernel matches.",
                f"Write:\n    {_fixes.define(entry, fixed)}"
                if fixed
                else "Write Tensor, int, SymInt, float, bool, str or Scalar.",
            )
        if entry.name in _rules.refused and _rules.rule_of(entry.op) is None:
            fix = "Correct the rule in the extension's source."
            yield self._finding("bad-rule", "error", _rules.refused[entry.name], fix)

    def _sample(self) -> Findings:
        if self._tried is None or self._seen is not None:
            return
        outcome = self._tried.plain
        if self._tried.was_moved:
            message = f"Probes run on CPU copies, and with those the op {outcome.failure}"
            fix = "Run torch.library.opcheck on the device to test the rest."
            yield self._finding("not-probed", "warning", message, fix)
        else:
            message = f"With the sample arguments, as plain tensors, the op {outcome.failure}"
            fix = "Pass arguments that the op accepts. If these are right, its kernel is at fault."
            yield self._finding(
                "crash" if outcome.death else "sample-failed", "error", message, fix
            )

    def _catch_all(self) -> Findings:
        entry = self._entry
        if entry.is_torchs and entry.hidden_on:
            yield self._finding(
                "composite",
                "info",
                f"The op decomposes before it reaches a backend ({', '.join(entry.hidden_on)}) or "
                "__torch_dispatch__, which see only the ops that it calls.",
                f'To run it whole:\n    dtensor_rules.intercept("{entry.name}", "cpu", kernel)',
            )
        if entry.is_repaired or self._verdict in (None, Verdict.COMPOSITE):
            return
        if not entry.takes_tensors and not entry.returns_tensors:
            return
        start = f"The op has a catch-all kernel ({CATCH_ALL}, {entry.place(CATCH_ALL)}), which "
        if entry.hidden_on:
            start += f"runs before __torch_dispatch__ on {' and '.join(entry.hidden_on)}."
            harm = "DTensor, make_fx and torch.compile fail, crash or silently miss its work"
        else:
            start += "fake tensors run in place of any fake kernel."
            harm = "torch.compile and export fail or crash"
        fix = _fixes.catch_all(entry, self._hidden_writes)
        if self._verdict is Verdict.RAW:
            message = f"{start} Given a tensor subclass it {self._evidence}, so {harm}."
            yield self._finding("catch-all", "error", message, fix)
        else:
            message = (
                f"{start} That is sound if it only calls other ops. If it reads or writes memory "
                f"itself, {harm}. This is a suspicion: give sample arguments to settle it."
            )
            yield self._finding("suspected-catch-all", "warning", message, fix)

    def _effect(self) -> Findings:
        entry = self._entry
        if entry.schema.returns or entry.writes or self._hidden_writes or entry.is_torchs:
            return
        if dispatcher.has_effect(entry.op) or self._verdict is Verdict.COMPOSITE:
            return
        # An op without tensors is seldom called from traced code, and a composite may be sound.
        certain = entry.takes_tensors and self._verdict is not Verdict.UNKNOWN
        yield self._finding(
            "droppable-effect",
            "error" if certain else "warning",
            "The op returns nothing and declares no write, so dead-code elimination, "
            "torch.compile and run_decompositions drop its calls.",
            _fixes.effect(entry),
        )

    def _writes_and_aliases(self) -> Findings:
        entry, arguments = self._entry, self._entry.schema.arguments
        if self._hidden_writes:
            names = " and ".join(arguments[i].name for i in self._hidden_writes)
            yield self._finding(
                "undeclared-mutation",
                "error",
                f"The op wrote to {names}, which its schema does not declare. torch.compile may "
                "drop or reorder the call, and DTensor loses a write to a tensor that it moved.",
                _fixes.mutation(entry, self._hidden_writes),
            )
        for result, source in self._seen.aliases if self._seen and not entry.is_repaired else ():
            other = "another result" if source is None else arguments[source].name
            yield self._finding(
                "undeclared-alias",
                "error",
                f"Result {result} shares memory with {other}, which the schema does not declare. "
                "Compiled code reuses buffers, so one may overwrite the other.",
                "Return a copy from the kernel:\n    return result.clone();\n"
                "Or, if it is an argument that the op writes to, return nothing.",
            )

    def _fake(self) -> Findings:
        entry = self._entry
        if not (entry.takes_tensors or entry.returns_tensors):
            return
        unusable = entry.has_catch_all and not entry.is_repaired
        if unusable and (entry.has_fake or not entry.schema.returns):
            return
        if entry.has_fake:
            yield from self._compare_fake()
            return
        if not entry.schema.returns or dispatcher.needs_no_fake_kernel(entry.op):
            return
        message = "The op has no fake or Meta kernel, which torch.compile and export need."
        if not entry.has_catch_all and ALL_BACKENDS in entry.table.get("Meta", ("",))[0]:
            if not self._probes:
                if entry.is_torchs:
                    return
                message += f" Its {ALL_BACKENDS} kernel will do only if it just calls other ops."
            elif self._probes.fake.failure:
                message += f" On fake tensors its kernel {self._probes.fake.failure}"
            else:
                return
        yield self._finding("missing-fake", "warning", message, _fixes.fake(entry))

    def _compare_fake(self) -> Findings:
        if not self._probes or not self._seen:
            return
        outcome, real = self._probes.fake, self._seen.results
        if outcome.value is None:
            problem = f"The fake kernel {outcome.failure.rstrip('.')}, where the real one works."
        elif len(outcome.value) != len(real):
            problem = (
                f"The fake kernel gave {len(outcome.value)} results, the real one {len(real)}."
            )
        else:
            found = enumerate(map(_mismatch, real, outcome.value))
            problem = " ".join(f"The fake result {i} {text}." for i, text in found if text)
        if problem:
            makers = [
                f"torch.empty_strided({list(r.shape)}, {list(r.strides)}, dtype={r.dtype})"
                for r in real
                if r is not None
            ]
            yield self._finding(
                "fake-mismatch",
                "error",
                f"{problem} Compiled code relies on it.",
                f"For these arguments it must return the like of:\n    {', '.join(makers) or None}",
            )

    def _autograd(self) -> Findings:
        entry, probes = self._entry, self._probes
        if probes and entry.served_by("AutogradCPU") in ("Autograd", "AutogradCPU"):
            yield from () if entry.is_repaired else self._redispatch(probes)
        if entry.has_autograd or not entry.returns_tensors or entry.writes:
            return
        if self._seen and not self._seen.is_differentiable:
            return
        if entry.is_repaired or "CPU" in entry.hidden_on:
            if not (probes and probes.catch_all_loses_gradients):
                return
            message = "Autograd cannot follow what the kernel computes through data pointers, so "
            message += "backward raises." if entry.is_repaired else "gradients are None or wrong."
        elif dispatcher.lacks_backward_formula(entry.op):
            message = "The op has no backward formula, so backward through it raises."
        else:
            message = "The op has no Autograd kernel, so no gradient flows through it."
        is_backward = "backward" in entry.name or "bwd" in entry.name
        if is_backward:
            message += " For a backward op, that matters only to second derivatives."
        elif not self._seen:
            message += " That is fine if its results are integers, or it is only for inference."
        severity: Severity = "info" if is_backward else "warning"
        yield self._finding("missing-autograd", severity, message, _fixes.autograd(entry))

    def _redispatch(self, probes: Probes) -> Findings:
        entry = self._entry
        part, outcome, fix = "Autograd kernel", probes.forward, _fixes.redispatch
        if not outcome.failure:
            part, outcome, fix = "backward", probes.backward, _fixes.backward_op
        if outcome.death or is_raw_access(outcome.error):
            message = (
                f"Given a tensor subclass, the op's {part} {_what_happened(outcome)}. It runs "
                "above __torch_dispatch__, so it must reach every kernel through the dispatcher, "
                "by ops that have no catch-all."
            )
            yield self._finding("autograd-no-redispatch", "error", message, fix(entry))
        on_shards = _rules.runs_autograd_on_shards(entry.op)
        for op in map(resolve_op, () if on_shards else outcome.value or ()):
            if (
                op.namespace not in ("aten", "prim", "prims")
                and op != entry.op
                and not _rules.takes_dtensors(op)
            ):
                message = f"Its backward calls {op.name()}, which has no sharding rule."
                yield self._finding("missing-rule", "warning", message, _fixes.rule(op.name()))

    def _rule(self) -> Findings:
        entry = self._entry
        if not _rules.takes_dtensors(entry.op) and entry.name not in _rules.refused:
            message = "The op has no sharding rule, so it fails with DTensor arguments."
            yield self._finding("missing-rule", "warning", message, _fixes.rule(entry.name))


def _sample_call(op: OpOverload, args: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    if args is None and kwargs is None:
        return None
    if not isinstance(args, tuple | list | None):
        args = (args,)
    call = Call.of(op, args or (), kwargs or {})
    for tensor in call.tensors:
        if dispatcher.handles_dispatch(tensor) or tensor.is_meta:
            kind = "meta tensor" if type(tensor) is torch.Tensor else type(tensor).__name__
            raise TypeError(
                f"diagnose: the samples for {op.name()} must be plain tensors with values, not a "
                f"{kind}. For a DTensor, pass its full_tensor()."
            )
    return call


def diagnose(
    op: Any, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> list[Finding]:
    """What keeps `op` from working with DTensor and tracing, with errors first.

    `op` may also be an `autograd.Function` class, a module or a function.
    With sample arguments the op is also run, in forks of this process, so that a crash is a
    finding and neither the samples nor any other state changes.
    """
    op = own_op_or(subject_named(op.subject if isinstance(op, Local) else op))
    if callable(op) and not is_op(op):
        findings = _functions.examine(op, args, kwargs)
    else:
        overload = resolve_op(op)
        findings = _Examination(Entry(overload), _sample_call(overload, args, kwargs)).findings()
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
