"""Takes one recorded kernel to its report: the doctor's findings, a rule, and the evidence."""

import contextlib
import importlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from dtensor_rules._compat import operators, strategies
from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.survey._calls import RecordedCall, RecordedKernel, text_of
from dtensor_rules.checking.survey._cases import (
    Call,
    Search,
    first_line,
    verified,
    whole_rule,
)
from dtensor_rules.checking.survey._conditions import exemption
from dtensor_rules.checking.survey._experiments import FAILURES, Experiments
from dtensor_rules.checking.survey._guards import unknown_objects
from dtensor_rules.checking.survey._report import RuleChoice, SurveyedKernel
from dtensor_rules.doctor._diagnose import diagnose
from dtensor_rules.doctor._finding import Finding
from dtensor_rules.doctor._guard import is_raw_access
from dtensor_rules.doctor._repair import is_repaired
from dtensor_rules.sharding.internals import (
    callee_of,
    is_declared_random,
    is_registered_on_shards,
    rules,
)

_PASSED_A_FUNCTION = "It is passed a function or a module, whose kernels are surveyed instead."
_SHIPPED_CALLS_TRIED = 3  # those rules have tests of their own


def _informative_first(call: RecordedCall) -> tuple[int, int]:
    tensors = call.sample.tensors
    return -sum(size > 1 for t in tensors for size in t.shape), -min(t.numel() > 0 for t in tensors)


@dataclass
class Examination:
    """`dropped` counts the calls of which no sample was kept."""

    kernel: RecordedKernel
    recorded: Sequence[RecordedCall]
    dropped: int
    saw_backward: bool
    has_kernels_inside: bool

    def __post_init__(self) -> None:
        self._op, self._subject = self.kernel.op, self.kernel.subject
        self._is_aten = self._op is not None and self._op.namespace == "aten"
        self._is_catch_all = self._op is not None and operators.runs_before_subclasses(self._op)
        self._is_random = is_declared_random(self._op, self.kernel.signature)
        self.has_rule = self._subject in rules()
        self._has_raw_backward = self._op is not None and is_registered_on_shards(self._op)

    @property
    def on_shards(self) -> bool:
        """Whether its own autograd will run on the shards."""
        if self._op is None:
            return True
        return self._is_catch_all or self._has_raw_backward or is_repaired(self._op)

    @property
    def on_cpu(self) -> bool:
        return all(t.device.type == "cpu" for call in self.recorded for t in call.sample.tensors)

    def blank(self) -> SurveyedKernel:
        backward = all(call.in_backward for call in self.recorded)
        kind = "aten op" if self._is_aten else "backward op" if backward else "op"
        calls: Counter[str] = Counter()
        for call in self.recorded:
            calls[text_of(call.sample)] += call.count
        report = SurveyedKernel(self.kernel.name, kind if self._op else "Function", dict(calls))
        if self.kernel.refusal:
            message = f"DTensor cannot run these calls: {self.kernel.refusal}"
            report.findings = [Finding(report.name, "strategy-fails", "warning", message, "")]
            report.unless = exemption(self.kernel.accepted, [it.sample for it in self.recorded])
        return report

    def unchecked(self, why: str) -> SurveyedKernel:
        if self.has_rule:
            return self._with_own_rule(self.blank(), [why])
        rule = RuleChoice(whole_rule(self.recorded, self._is_random))
        return replace(
            self.blank(), status="unchecked", rule=rule, basis=[why], repairs=self._is_catch_all
        )

    def at_a_glance(self) -> SurveyedKernel | None:
        """The report, if that takes no experiment."""
        report, op = self.blank(), self._op
        if op is not None and op.namespace == "dtensor_rules" and self.has_rule:
            return self._with_own_rule(report, ["It is one of the library's own."])
        if self.kernel.name.startswith("aten::as_strided"):
            why = "It addresses a tensor's memory, where a shard has other elements than the whole."
            return None if self.has_rule else replace(report, status="none", basis=[why])
        if op and not self.has_rule and strategies.has_strategy(op) and not self.kernel.refusal:
            return replace(report, status="known", basis=["DTensor has a strategy for it."])
        if self.has_rule:
            return None
        if self.has_kernels_inside and self._takes_callable():
            return replace(report, status="open", basis=[_PASSED_A_FUNCTION])
        leaves = [
            (call.sample, tree_leaves((call.sample.args, call.sample.kwargs)))
            for call in self.recorded
        ]
        if any(len(it.tensors) < sum(map(torch.is_tensor, found)) for it, found in leaves):
            why = (
                "It takes tensors in a dict or a nested list. Pass them as arguments or flat lists."
            )
            return replace(report, status="none", basis=[why])
        return None

    def _with_own_rule(self, report: SurveyedKernel, basis: list[str]) -> SurveyedKernel:
        """Of a rule function, the report shows what it gives for the calls."""
        source, texts = callee_of(self._subject).source, []
        for call in self.recorded:
            with contextlib.suppress(Exception):  # checking it reports that
                texts.append(str(source.for_call(call.sample.args, call.sample.kwargs).rule))
        rule = RuleChoice("\n".join(dict.fromkeys(texts)))
        return replace(report, status="known", rule=rule, basis=basis)

    def _calls(self, experiments: Experiments) -> tuple[list[Call], list[str]]:
        """The calls that can be repeated, and why the others cannot."""
        calls, problems = [], []
        for recorded in sorted(self.recorded, key=_informative_first):
            try:
                with recorded.settings.applied():
                    calls.append(Call(recorded, experiments.behaviour(recorded.sample)))
            except FAILURES as error:
                problems.append(f"A call could not be repeated: {first_line(error)}")
        return calls, list(dict.fromkeys(problems))

    def _check_own_rule(self) -> SurveyedKernel:
        experiments = Experiments(self._subject, self.on_shards)
        calls, basis = self._calls(experiments)
        forms: set[object] = set()
        for call in calls:
            try:
                with call.recorded.settings.applied():
                    if call.recorded.flags not in forms:
                        basis += verified(experiments.verify(call.small), call.small)[:1]
                    experiments.confirm(call.largest)
                forms.add(call.recorded.flags)
            except FAILURES as error:
                if isinstance(error, RuleViolation) and error.details:
                    return replace(self._with_own_rule(self.blank(), [str(error)]), status="wrong")
                basis.append(f"It could not be checked: {first_line(error)}")
        return self._with_own_rule(self.blank(), list(dict.fromkeys(basis)))

    def dtensor_runs_it(self) -> bool:
        if not (self._op and self._is_aten and strategies.may_derive_strategy(self._op)):
            return False
        if self.kernel.refusal or self.has_rule:
            return False
        experiments = Experiments(self._subject, False)
        forms = {call.flags: call for call in sorted(self.recorded, key=_informative_first)[::-1]}
        calls, problems = replace(self, recorded=list(forms.values()))._calls(experiments)
        whole = whole_rule(self.recorded, False)
        return not problems and all(experiments.dtensor_runs(it.small, whole) for it in calls)

    def with_shipped_rule(self, module: str) -> SurveyedKernel | None:
        """None if that rule is wrong for a call. It is registered, so only a fork may ask."""
        importlib.import_module(module)
        forms = {call.flags: call for call in self.recorded[::-1]}
        some = replace(self, recorded=list(forms.values())[:_SHIPPED_CALLS_TRIED])
        basis = ["It was not tried on these calls, which are not on the CPU."]
        if self.on_cpu:
            if (tried := some._check_own_rule()).status == "wrong":
                return None
            basis = tried.basis
        report = self._with_own_rule(self.blank(), basis)
        return replace(report, status="shipped", module=module, unless=None)

    def _takes_callable(self) -> bool:
        """As a checkpoint does."""
        samples = (call.sample for call in self.recorded if self._op is None)
        return any(callable(leaf) for it in samples for leaf in tree_leaves((it.args, it.kwargs)))

    def run(self) -> SurveyedKernel:
        if self.has_rule:
            return self._check_own_rule()
        calls, problems = self._calls(Experiments(self._subject, self.on_shards))
        sample = calls[0].small if calls else self.recorded[0].sample
        found = [] if self._is_aten else diagnose(self._subject, sample.args, sample.kwargs)
        codes = {finding.code for finding in found}
        # An op that its backward calls is surveyed on its own, if a backward pass has run.
        unmet = [] if self.saw_backward else [it for it in found if "backward calls" in it.message]
        findings = [
            it
            for it in found
            if it in unmet or (it.code != "missing-rule" and it.severity != "info")
        ]
        report = self.blank()
        report.findings += findings
        # Its Autograd kernel has passed the call on, so the fault is in its backward.
        self._has_raw_backward = "autograd-no-redispatch" in codes and self.kernel.reached
        report.on_shards = self._has_raw_backward
        if "autograd-no-redispatch" in codes and not self.kernel.reached:
            why = "It takes a DTensor's data pointer before any rule can act. Mend that first."
            return replace(report, status="none", basis=[why])
        is_raw = any(is_raw_access(finding.message) for finding in found)
        if self._takes_callable() and not is_raw:
            return replace(report, status="open", findings=[], basis=[_PASSED_A_FUNCTION])
        needs_rule = self.on_shards and codes & {"catch-all", "suspected-catch-all", "missing-rule"}
        if self._op is not None and calls and not (self.kernel.reached or needs_rule):
            why = "It only calls other ops, which are surveyed instead."
            return replace(report, status="open", findings=[], basis=[why])
        if not calls:
            return replace(self.unchecked(problems[0]), findings=report.findings)
        return self._with_new_rule(report, calls, problems)

    def _with_new_rule(
        self, report: SurveyedKernel, calls: list[Call], problems: list[str]
    ) -> SurveyedKernel:
        writes = frozenset().union(*(call.behaviour.writes for call in calls))
        mutates = frozenset() if self._is_aten else writes - self.kernel.signature.mutated
        experiments = Experiments(self._subject, self.on_shards, mutates)
        unknown = [name for call in calls for name in unknown_objects(call.sample)]
        # The rule for an op that has a strategy also gets forms that nothing has been tried on.
        searched = [] if self.kernel.refusal or unknown else calls
        if unknown:
            problems.append(
                f"{unknown[0]} is an object that no rule function can compare. If every value of "
                "it allows a split, find that with infer."
            )
        search = Search(experiments, searched, self._is_random)
        rule = search.choice(self.recorded)
        repairs = self._op is not None and (self._is_catch_all or bool(mutates))
        report = replace(report, rule=rule, mutates=sorted(mutates), repairs=repairs)
        basis = [text for case in search.cases for text in case.basis]
        if served := sum(len(case.calls) for case in search.cases):
            report.status = "split"
            each = "the call as it was made" if served == 1 else f"{served} calls as they were made"
            basis.append(f"Also checked on {each}.")
            basis += ["Other calls keep everything whole."] * rule.keeps_others_whole
        else:
            report.status = "whole"
            try:
                with calls[0].recorded.settings.applied():
                    experiments.verify(calls[0].small, rule.default)
                basis.append("Every rank computes all of it, on gathered tensors.")
            except FAILURES as error:
                report.status, search.notes = "unchecked", [first_line(error)]
        if self.dropped:
            basis.append(
                f"{self.dropped} more calls had other sizes or numbers, and were not tried."
            )
        report.basis = list(dict.fromkeys([*basis, *search.notes, *problems]))
        return report
