"""An op or a function together with its rule. C++ keeps its routes, and calls back for the rest."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat.tracing import hidden_from_dynamo, tree_leaves
from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.sharding import _compile_cache, _observers, _probe
from dtensor_rules.sharding._checked_rule import RuleSource, keyed_by
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._operands import Args, Kwargs, by_key
from dtensor_rules.sharding._route import Route, Shards
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._shard import ShardContext
from dtensor_rules.sharding._signature import REQUIRED, Parameter, Signature

Collective = Callable[..., Any]
_CONTAINERS = (list, tuple, dict)


def _just_execute(callee: "Callee", route: Route, args: Args, kwargs: Kwargs) -> Any:
    return callee.execute_new(route, args, kwargs)


_first_use: Callable[["Callee", Route, Args, Kwargs], Any] = _just_execute


def set_first_use(execute: Callable[["Callee", Route, Args, Kwargs], Any]) -> None:
    """`execute` runs the first call along each route, in place of `execute_new`."""
    global _first_use
    _first_use = execute


class Callee:
    """Subclasses supply `execute` and `finish_direct`."""

    above_autograd = False
    route_type: Callable[..., Route] = Route

    def __init__(
        self,
        kernel: Callable[..., Any],
        signature: Signature,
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
        self.source = RuleSource(rule, signature, collective is not None)
        self.collective = collective
        self.mutated = {p.name for p in signature.parameters.values() if p.mutated}
        self.whole_because = ""
        self._may_be_random = True
        self.calls = _C.Calls(self.above_autograd)
        self._keyed: dict[str, int | None] = {}
        self._key_by(self.source.keyed)

    def _key_by(self, parameters: Iterable[Parameter]) -> None:
        new = {p.name: p.position for p in parameters if p.name not in self._keyed}
        if new:
            self._keyed.update(new)
            positions = [position for position in self._keyed.values() if position is not None]
            self.calls.key_by(positions, frozenset(self._keyed))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.calls.call(self, self.kernel, args, kwargs)

    def takes_dtensors(self, args: Args, kwargs: Kwargs) -> bool:
        found = False
        for key, value in by_key(args, kwargs):
            for item in value if isinstance(value, list | tuple) else (value,):
                found = found or isinstance(item, DTensor)
                if isinstance(item, _CONTAINERS) and any(
                    isinstance(leaf, DTensor) for leaf in tree_leaves(item)
                ):
                    raise ShardingError(
                        f"{self.name}: {self.signature.name_of(key)} holds DTensors in a dict or a "
                        "nested list. Pass them as arguments, or in a flat list."
                    )
        return found

    def route(self, args: Args, kwargs: Kwargs) -> Route:
        rule = self.source.for_call(args, kwargs)
        picked = callable(self.source.given)
        if picked:
            self._key_by(keyed_by(rule))
        gradients = self.above_autograd and torch.is_grad_enabled()
        route = self.route_type(
            self.signature, rule, args, kwargs, self.mutated, gradients, self.whole_because
        )
        if route.traced:
            _compile_cache.note_trace(f"{self.name}: {rule.rule}" if picked else None)
        return route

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
        return self.route(args, kwargs).explain()

    @hidden_from_dynamo
    def run_new(self, args: Args, kwargs: Kwargs) -> tuple[Route | None, Any]:
        """The route that C++ may keep for calls like this one, and the results."""
        if not self.takes_dtensors(args, kwargs):
            return None, self.kernel(*args, **kwargs)
        route = self.route(args, kwargs)
        _observers.announce_plan(route)
        _observers.announce_call(route)
        if route.traced:
            return None, _first_use(self, route, args, kwargs)
        if self._may_be_random and route.ranks.mesh.size() > 1:
            return route, self._watch_for_randomness(route, args, kwargs)
        return route, _first_use(self, route, args, kwargs)

    def _watch_for_randomness(self, route: Route, args: Args, kwargs: Kwargs) -> Any:
        self._may_be_random = False
        device = route.tensors(args, kwargs)[0].device
        before = _probe.random_state(device)
        results = _first_use(self, route, args, kwargs)
        # Not an error: a rank with an empty shard may draw nothing, and would go on alone.
        if _probe.random_state(device) != before:
            warnings.warn(
                f"{self.name} drew random numbers, so it does not match one process: equal seeds "
                "repeat values in every shard, and unequal seeds make replicas differ. Draw them "
                "as a DTensor, and pass that as an argument.",
                RuntimeWarning,
                stacklevel=1,
            )
        return results

    @hidden_from_dynamo
    def run(self, route: Route, args: Args, kwargs: Kwargs) -> Any:
        if route.traced != route.is_traced(args, kwargs):
            return self.run_new(args, kwargs)[1]
        _observers.announce_call(route)
        return self.execute(route, args, kwargs)

    def invoke(
        self, route: Route, shards: Shards, args: Args, kwargs: Kwargs
    ) -> tuple[Any, ShardContext | None]:
        local_args, local_kwargs = route.local_arguments(shards, args, kwargs)
        if not route.runs_collective:
            return self.kernel(*local_args, **local_kwargs), None
        assert self.collective is not None
        shard = ShardContext(self.name, route.ranks, route.shares, self.above_autograd)
        return self.collective(shard, *local_args, **local_kwargs), shard

    def execute_new(self, route: Route, args: Args, kwargs: Kwargs) -> Any:
        return self.execute(route, args, kwargs)

    def execute(self, route: Route, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def finish_direct(
        self, route: Route, args: Args, kwargs: Kwargs, results: Any, written: list[int]
    ) -> Any:
        """Wraps what the kernel returned to C++. It has `written` to these operands."""
        raise NotImplementedError
