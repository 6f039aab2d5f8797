"""The front end for calls on plain parts. It runs the programs that DTensors would."""

import copy
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import autograd
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands, _transforms
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._checked_rule import CheckedRule, TensorFacts
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._splits import Shapes, Splits, shared_dim

_MAX_SHAPES = 256


class LocalCallee(FunctionCallee):
    """It takes all ranks' shapes to be alike, or those of `splits.shapes`."""

    takes_parts = True

    def __init__(self, ruled: Callee, splits: Splits) -> None:
        self.splits = splits
        # Its collective function, if any, runs below autograd.
        self._op: OpOverload | None = getattr(ruled, "op", None)
        mutates = ruled.facts.mutated if ruled.facts.declares_writes else None
        super().__init__(
            self._op or ruled.kernel,
            ruled.signature,
            ruled.source.given,
            ruled.collective,
            mutates,
            getattr(ruled, "fake", None),
        )
        self._siblings = functools.lru_cache(_MAX_SHAPES)(self._make_sibling)

    def _make_sibling(self, shapes: Shapes) -> "LocalCallee":
        sibling = copy.copy(self)
        sibling.splits = dataclasses.replace(self.splits, shapes=shapes)
        sibling.forget_programs()
        return sibling

    def measured(self, args: Args, kwargs: Kwargs) -> "LocalCallee":
        """The callee for the ranks' shapes in this call. Every rank must ask."""
        if self.splits.even:
            return self
        self.refuse_nesting(_C.running_calls())
        found = list(_operands.find(args, kwargs, torch.Tensor))
        shapes = self.splits.gather_shapes(
            self.name,
            [tensor for *_, tensor in found],
            lambda index: self.signature.name_of(found[index][0][0]),
        )
        return self._siblings(shapes) if shapes else self

    def refuse_nesting(self, running: Iterable[PlannedCall]) -> None:
        """Within another rule's kernel, what looks like a part may be a gathered whole."""
        for outer in running:
            dims = outer.spanned_dims if outer.splits else range(len(outer.mesh.shape))
            if name := shared_dim(self.splits, outer.mesh, dims):
                raise ShardingError(
                    f"{self.name}: local splits over mesh dim {name}, but is called inside "
                    f"{outer.name}, whose rule shares out the work of those ranks already. "
                    "Keep only the inner or the outer one."
                )

    @hidden_from_dynamo
    def call_measured(self, args: Args, kwargs: Kwargs) -> Any:
        if autograd.transforms_are_active():
            return _transforms.call(self, args, kwargs)
        return self.measured(args, kwargs).call_as_measured(args, kwargs)

    def call_as_measured(self, args: Args, kwargs: Kwargs) -> Any:
        return self.calls.entry(self, self.kernel, None)(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_measured(args, kwargs)

    def takes_dtensors(self, args: Args, kwargs: Kwargs) -> bool:
        super().takes_dtensors(args, kwargs)
        return True

    def explain(self, args: Args, kwargs: Kwargs) -> Explanation:
        return Callee.explain(self.measured(args, kwargs), args, kwargs)

    @hidden_from_dynamo
    def run_new(self, args: Args, kwargs: Kwargs) -> tuple[PlannedCall | None, Any]:
        if autograd.transforms_are_active():
            return None, _transforms.call(self, args, kwargs)
        return super().run_new(args, kwargs)

    def plan(self, args: Args, kwargs: Kwargs) -> PlannedCall:
        found = list(_operands.find(args, kwargs, torch.Tensor))
        if not found:
            raise ShardingError(f"{self.name}: no argument is a tensor, so nothing is split.")
        if not callable(self.source.given):
            return self._plan_by(self.source.for_call(args, kwargs), args, kwargs)

        def rule_for(shapes: list[Any]) -> CheckedRule:
            facts = [
                TensorFacts(torch.Size(s), t.dtype)
                for s, (*_, t) in zip(shapes, found, strict=True)
            ]
            return self.source.for_call(
                *_operands.replace([position for position, *_ in found], facts, args, kwargs)
            )

        # A rule function sees global shapes, and only a rule tells those. So it is first asked
        # about the largest parts, which all ranks know alike.
        by_rank = self.splits.shapes or [()] * len(found)
        largest = [
            tuple(map(max, zip(*shapes, strict=True))) if shapes else tensor.shape
            for shapes, (*_, tensor) in zip(by_rank, found, strict=True)
        ]
        planned = self._plan_by(rule_for(largest), args, kwargs)
        rule = rule_for([operand.shape for operand in planned.operands])
        return planned if rule is planned.rule else self._plan_by(rule, args, kwargs)

    def _plan_by(self, rule: CheckedRule, args: Args, kwargs: Kwargs) -> PlannedCall:
        planned = self.plan_by(rule, args, kwargs, self.splits)
        planned.prepared.bridged = (
            self._op is not None
            and planned.program.runs_collective
            and any(operand.derives_gradient for operand in planned.operands)
        )
        return planned

    def execute(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        if not planned.prepared.bridged:
            return super().execute(planned, args, kwargs)
        assert self._op is not None
        if self.facts.mutated - planned.rule.named("const") - planned.rule.named("scratch"):
            raise ShardingError(
                f"{self.name}: under local, an op with a collective function cannot both write to "
                "an argument and need gradients. Pass DTensors, or call it under torch.no_grad()."
            )
        prepared, tensors = planned.prepared, planned.tensors(args, kwargs)
        wholes = [prepared.to_dtensor(i, tensor) for i, tensor in enumerate(tensors)]
        args, kwargs = _operands.replace(planned.positions, wholes, args, kwargs)

        def to_part(value: Any, index: int, element: int) -> Any:
            return prepared.to_part(value, index, element) if torch.is_tensor(value) else value

        return prepared.map_results(self._op(*args, **kwargs), to_part, as_called=True)
