"""The front end for functions. They have no schema, and autograd has yet to record them."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any

from dtensor_rules._compat import tracing
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules.sharding import _operands, _outside, _transforms
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._module_kernel import in_place_of
from dtensor_rules.sharding._operands import Args, KernelFacts, Kwargs
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._signature import Signature

_numbers = itertools.count()
# A compiled graph can hold text, but no Python object.
by_token: weakref.WeakValueDictionary[str, "FunctionCallee"] = weakref.WeakValueDictionary()


class FunctionCallee(Callee):
    """`mutates` is None if the function has not said what it writes to."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        rule: RuleLike,
        collective: Collective | None,
        mutates: Collection[str] | None,
        fake: Callable[..., Any] | None = None,
    ) -> None:
        # A schema that was inferred from a C++ signature declares no mutation, true or not.
        declares = mutates is not None or bool(signature.mutated)
        facts = KernelFacts(
            signature.mutated.union(mutates or ()), declares, held=frozenset(signature.held_names)
        )
        super().__init__(function, signature, facts, rule, in_place_of(function, collective))
        self.fake = in_place_of(function, fake)
        self.token = f"{self.name}#{next(_numbers)}"
        by_token[self.token] = self

    @hidden_from_dynamo
    def run_new(self, args: Args, kwargs: Kwargs) -> tuple[PlannedCall | None, Any]:
        if _transforms.meet_dtensors(self.name, args, kwargs):
            return None, _transforms.call(self, args, kwargs)
        return super().run_new(args, kwargs)

    def execute_outside(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        tensors = planned.tensors(args, kwargs)
        if self.fake is not None:
            with tracing.fakes_of(tensors) as fakes:
                fake_args, fake_kwargs = _operands.replace(planned.positions, fakes, args, kwargs)
                wholes = self.fake(*fake_args, **fake_kwargs)
        else:
            wholes = tuple(
                _outside.guess(planned, index, planned.rule.zipped and not combine)
                for index, combine in enumerate(planned.rule.combines)
                if combine != "last" or not planned.plan.omits_states
            )
            wholes = wholes[0] if len(wholes) == 1 else wholes or None
        visit = functools.partial(_outside.result, planned, tensors)
        return planned.prepared.map_results(wholes, visit, as_called=True)
