"""The front end for dispatcher ops. Autograd has been there already; the schema says the rest."""

import contextlib
import functools
from typing import Any

import torch

from dtensor_rules._compat import operators, simulation, tracing
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._errors import RuleError
from dtensor_rules.sharding import _operands, _outside, _signature
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._checked_rule import UNLISTED
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._operands import Args, KernelFacts, Kwargs
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._rule import Rule, RuleLike, parsed
from dtensor_rules.sharding._signature import Signature


def is_declared_random(op: OpOverload | None, signature: Signature) -> bool:
    """Whether a kernel takes a Generator, or is an op that is tagged as random."""
    generators = any(p.type_text == "Generator" for p in signature.parameters.values())
    return generators or (op is not None and torch.Tag.nondeterministic_seeded in op.tags)


def require_random_clause(op: OpOverload, signature: Signature, rule: RuleLike | None) -> None:
    """A rule function is trusted to say `random` in the calls that need it."""
    says_so = callable(rule) or (rule is not None and "random" in parsed(Rule(rule)).clauses)
    if is_declared_random(op, signature) and not says_so:
        raise RuleError(
            f"{signature.name} is a random op: equal seeds would repeat values in every shard, and "
            "unequal seeds would make replicas differ. Give it a rule that ends with '; random'."
        )


def _execute_traced(callee: Callee, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
    program = planned.program
    # The key of the cache has the rules that Dynamo met, but nothing of these functions.
    late_rule = callable(callee.source.given) and simulation.in_backward()
    if program.runs_collective or program.reseeds or late_rule:
        tracing.keep_trace_out_of_cache()
    if program.reseeds:
        # Importing it defines ops, which no other call needs.
        from dtensor_rules.sharding import _as_op

        return _as_op.execute(callee, planned, args, kwargs, callee.name, callee.kernel)
    return Callee.execute(callee, planned, args, kwargs)


class OpOnShards(FunctionCallee):
    """An op under its rule, but above autograd, so that its backward pass sees only shards."""

    def __init__(self, callee: "OpCallee") -> None:
        signature, rule = callee.signature, callee.source.given
        super().__init__(callee.op, signature, rule, callee.collective, (), callee.op)

    def execute(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        run = _execute_traced if planned.traced else Callee.execute
        return run(self, planned, args, kwargs)


class OpCallee(Callee):
    def __init__(self, op: OpOverload, rule: RuleLike, collective: Collective | None) -> None:
        signature = _signature.of_op(op)
        facts = KernelFacts(signature.mutated, declares_writes=True, is_op=True)
        super().__init__(operators.bare_call(op), signature, facts, rule, collective)
        require_random_clause(op, signature, self.source.given)
        self.op = op

    def execute(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        run = _execute_traced if planned.traced else Callee.execute
        return run(self, planned, args, kwargs)

    def execute_outside(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        tensors = planned.tensors(args, kwargs)
        wholes = self._whole_results(planned, tensors, args, kwargs)
        results = planned.prepared.map_results(
            wholes, functools.partial(_outside.result, planned, tensors)
        )
        returns = self.signature.returns or ()
        several = list(results) if len(returns) > 1 else [results]
        for i, declared in enumerate(returns):
            if declared.mutated_argument is not None:
                parameter = self.signature.parameters[declared.mutated_argument]
                several[i] = Signature.value(parameter, args, kwargs)
        return tuple(several) if len(returns) > 1 else several[0]

    def _whole_results(
        self, planned: PlannedCall, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs
    ) -> Any:
        """What the op returns in one process, on the meta device."""
        if operators.has_kernel(self.op, "Meta"):
            wholes = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
                for t in tensors
            ]
            meta_args, meta_kwargs = _operands.replace(planned.positions, wholes, args, kwargs)
            # There may be no fake kernel after all, or sizes may depend on data.
            with contextlib.suppress(RuntimeError):
                return self.kernel(*meta_args, **meta_kwargs)
        results = [
            None if index == UNLISTED else _outside.guess(planned, index, is_list)
            for index, is_list in planned.rule.returns
        ]
        return results[0] if len(results) == 1 else tuple(results)
