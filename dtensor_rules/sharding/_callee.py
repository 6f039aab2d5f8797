"""An op or a function with its rule. C++ keeps its programs, and asks here for new ones."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import collectives
from dtensor_rules._compat.tracing import hidden_from_dynamo, never_compiled
from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.sharding import _compile_cache, _observers
from dtensor_rules.sharding._checked_rule import CheckedRule, RuleSource
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._operands import Args, KernelFacts, Kwargs, by_key
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._shard import ShardContext
from dtensor_rules.sharding._signature import REQUIRED, Parameter, Signature
from dtensor_rules.sharding._splits import Splits

Collective = Callable[..., Any]
FirstUse = Callable[["Callee", PlannedCall, Args, Kwargs], Any]


class Callee:
    """Subclasses supply `execute_outside`."""

    # Says whether a check is to run the first call of each program, and that check.
    first_use: tuple[Callable[[], bool], FirstUse] | None = None
    takes_parts = False  # a call is distributed though it has no DTensor

    def __init__(
        self,
        kernel: Callable[..., Any],
        signature: Signature,
        facts: KernelFacts,
        rule: RuleLike,
        collective: Collective | None,
    ) -> None:
        if collective is not None and not callable(collective):
            raise RuleError(
                f"{signature.name}: collective= is a {type(collective).__name__}. "
                "Pass a function that takes (shard, *args)."
            )
        self.kernel = kernel
        self.signature = signature
        self.name = signature.name
        self.facts = facts
        self.source = RuleSource(rule, signature, collective is not None)
        self.collective = collective
        self.forced_choices: Sequence[str] = ()
        self.forget_programs()

    def forget_programs(self) -> None:
        self.calls = _C.Calls(not self.facts.is_op, self.takes_parts)
        self._keyed: dict[str, int | None] = {}
        self._key_by(self.source.keyed)

    def _key_by(self, parameters: Iterable[Parameter]) -> None:
        new = {p.name: p.position for p in parameters if p.name not in self._keyed}
        if new:
            self._keyed.update(new)
            positions = [position for position in self._keyed.values() if position is not None]
            self.calls.key_by(positions, frozenset(self._keyed))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.calls.entry(self, self.kernel, None)(args, kwargs)

    def takes_dtensors(self, args: Args, kwargs: Kwargs) -> bool:
        found = False
        for key, value in by_key(args, kwargs):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, DTensor):
                    found = True
                elif _C.hides_dtensor(item):
                    what = "nested list" if isinstance(item, list | tuple) else type(item).__name__
                    raise ShardingError(
                        f"{self.name}: {self.signature.name_of(key)} holds DTensors in a {what}, "
                        "where a rule cannot name them. Pass them as arguments, or in a flat list."
                    )
        return found

    def plan(self, args: Args, kwargs: Kwargs) -> PlannedCall:
        return self.plan_by(self.source.for_call(args, kwargs), args, kwargs)

    def plan_by(
        self, rule: CheckedRule, args: Args, kwargs: Kwargs, splits: Splits | None = None
    ) -> PlannedCall:
        picked = callable(self.source.given)
        if picked:
            self._key_by(rule.keyed)
        planned = PlannedCall(
            self.signature, rule, self.facts, args, kwargs, self.forced_choices, splits
        )
        if planned.traced:
            _compile_cache.note_trace(f"{self.name}: {rule.rule}" if picked else None)
        return planned

    def explain(self, args: Args, kwargs: Kwargs) -> Explanation:
        if not self.takes_dtensors(args, kwargs):
            raise ShardingError(
                f"{self.name}: no argument is a DTensor, so there is no plan. Pass the DTensors of "
                "the real call, or give shapes and placements to `dtensor-rules explain`."
            )
        for parameter in self.signature.parameters.values():
            given = parameter.position is not None and parameter.position < len(args)
            if parameter.default is REQUIRED and not given and parameter.name not in kwargs:
                raise ShardingError(
                    f"{self.name}: the argument {parameter.name} is missing. "
                    "Pass all the arguments of the call, as in explain(op, (x, w))."
                )
        return self.plan(args, kwargs).explain()

    @never_compiled
    def plan_new(self, args: Args, kwargs: Kwargs) -> PlannedCall | None:
        """For an ordinary call that C++ is to run and keep. None sends it to `run_new`."""
        if Callee.first_use and Callee.first_use[0]():
            return None
        planned = self.plan(args, kwargs)
        if not planned.mesh.inside:
            return None
        _observers.announce_new(planned)
        return planned

    @hidden_from_dynamo
    def run_new(self, args: Args, kwargs: Kwargs) -> tuple[PlannedCall | None, Any]:
        """What C++ may keep for calls like this one, and the results."""
        if not self.takes_dtensors(args, kwargs):
            return None, self.kernel(*args, **kwargs)
        planned = self.plan(args, kwargs)
        _observers.announce_new(planned)
        if not planned.mesh.inside:
            return None, self.execute_outside(planned, args, kwargs)
        if Callee.first_use and Callee.first_use[0]():
            return planned, Callee.first_use[1](self, planned, args, kwargs)
        return planned, self.execute(planned, args, kwargs)

    @hidden_from_dynamo
    def announce(self, planned: PlannedCall) -> None:
        _observers.announce(planned)

    @hidden_from_dynamo
    def bind_collective(self, planned: PlannedCall, peers: _C.Peers) -> Callable[..., Any]:
        """What runs in place of the kernel."""
        assert self.collective is not None
        shard = ShardContext(self.name, planned.shares(), peers, planned.mesh)
        if planned.traced:
            return functools.partial(collectives.call_traced, self.name, self.collective, shard)
        return functools.partial(_run_collective, self.collective, shard)

    def execute(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        return self.calls.execute(self, self.kernel, planned, tuple(args), dict(kwargs))

    def execute_outside(self, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
        """The results on a rank outside the mesh."""
        raise NotImplementedError


@hidden_from_dynamo
def _run_collective(collective: Collective, /, *args: Any, **kwargs: Any) -> Any:
    return collective(*args, **kwargs)
