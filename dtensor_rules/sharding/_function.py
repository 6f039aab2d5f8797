"""Runs any function on DTensors. It has no schema, and autograd has yet to record it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _absent, _gradients, _probe
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._checked_rule import not_a_tensor
from dtensor_rules.sharding._function_results import map_results
from dtensor_rules.sharding._gradients import Station
from dtensor_rules.sharding._moves import carry_out
from dtensor_rules.sharding._operands import NOT_IN_LIST, Args, Kwargs
from dtensor_rules.sharding._route import Route, Shards, shard_of
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._shard import own_backward
from dtensor_rules.sharding._signature import Signature

_MAX_PROBED = 256


class FunctionRoute(Route):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.records = any(operand.derives_gradient for operand in self.operands)
        if self.direct and self.records:
            self.direct = bool(self.rule.combines) and not any(o.mutated for o in self.operands)
            self.entries = tuple(
                _gradients.entry(station, operand.derives_gradient)
                for station, operand in zip(self.stations, self.operands, strict=True)
            )
        self.one_result = len(self.rule.combines) == 1
        self.result_stations: dict[tuple[int, int], tuple[object, int, Station]] = {}

    @functools.cached_property
    def stations(self) -> list[Station]:
        places = map(self.plan.operand, range(len(self.operands)))
        return [
            Station(f"{self.name}: {o.label}", self.ranks, o.shape, place.layout, place.divided)
            for o, place in zip(self.operands, places, strict=True)
        ]

    @functools.cached_property
    def divided(self) -> bool:
        return any(station.divided for station in self.stations)

    @functools.cached_property
    def shared(self) -> frozenset[int]:
        """The operands of which ranks that do different work hold the same values."""
        return frozenset(
            i
            for i, station in enumerate(self.stations)
            if not self.runs_collective and _is_shared(station, self.operands[i].layout)
        )

    def result_station(self, key: tuple[int, int], place: _C.ResultPlace, skip: int) -> Station:
        known = self.result_stations.get(key)
        if known is None or known[0] is not place or known[1] != skip:
            label = f"{self.name}: result {key[0]}"
            station = Station(label, self.ranks, place.shape, place.layout, place.divided & ~skip)
            known = self.result_stations[key] = place, skip, station
        return known[2]


def _is_shared(station: Station, arrived: _C.Layout) -> bool:
    cut = sum(1 << cut.mesh_dim for cut in station.layout.cuts)
    return any(
        (station.divided & ~cut) >> mesh_dim & 1
        and _C.Pending.none in (station.layout.pending(mesh_dim), arrived.pending(mesh_dim))
        for mesh_dim in range(len(station.ranks.shape))
    )


def _result(route: FunctionRoute, local: torch.Tensor, index: int, element: int, skip: int) -> Any:
    place, spec = route.place_result(local, index, element)
    local = route.weigh(local, place, index)
    if local.requires_grad and torch.is_grad_enabled():
        station = route.result_station((index, element), place, skip)
        return _gradients.from_shard(local, station, None, spec)
    return _gradients.dress(local, spec)


class FunctionCallee(Callee):
    """Unless told, it learns which arguments the function writes to, and whether it returns a
    number. A call whose plan turns out wrong for that is undone and run again.
    """

    above_autograd = True
    route_type = FunctionRoute

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        rule: RuleLike,
        collective: Collective | None,
        mutates: Collection[str] | None,
    ) -> None:
        super().__init__(function, signature, rule, collective)
        self.mutated.update(mutates or ())
        self.declares_mutation = mutates is not None
        self._probed: set[object] = set()

    def enter(self, route: Any, tensors: Sequence[torch.Tensor]) -> Shards:
        def move(i: int, tensor: torch.Tensor) -> torch.Tensor:
            operand = route.operands[i]
            if operand.derives_gradient:
                shard = _gradients.to_shard(tensor, route.stations[i])
            elif i in route.moves:
                shard = route.move(i, shard_of(tensor))
            else:
                shard = _gradients.alias(shard_of(tensor), tensor)
            # The write reaches the argument afterwards, as a step that autograd records.
            return shard.clone() if operand.mutated and route.records else shard

        shards: Shards = route.move_all(tensors, move)
        return shards

    def execute_new(self, route: Any, args: Args, kwargs: Kwargs) -> Any:
        first = route.operands[0].index
        kinds = frozenset(
            (o.name, i in route.moves, i in route.shared, o.derives_gradient)
            for i, o in enumerate(route.operands)
            if o.index in (NOT_IN_LIST, first) or i in route.moves
        )
        key = route.rule.rule, route.divided, kinds
        probe = key not in self._probed and not route.traced
        results = self.execute(route, args, kwargs, probe)
        if probe:
            if len(self._probed) >= _MAX_PROBED:
                self._probed.clear()
            self._probed.add(key)
        return results

    def execute(self, route: Any, args: Args, kwargs: Kwargs, probe: bool = False) -> Any:
        tensors = route.tensors(args, kwargs)
        if not route.ranks.inside:
            return self._absent_results(route, tensors)
        shards = self.enter(route, tensors)
        at_risk = (
            probe and not self.declares_mutation and (route.moves or route.shared or route.records)
        )
        snapshot = _probe.Snapshot(shards) if at_risk else None
        versions = list(map(dtensor.version_of, shards))
        results, shard = self.invoke(route, shards, args, kwargs)
        written = [i for i, s in enumerate(shards) if dtensor.version_of(s) != versions[i]]
        if probe:
            self._inspect(route, results, written, snapshot)
        if self._must_rerun(route, results, written, snapshot):
            return self.run_new(args, kwargs)[1]
        return self.leave(route, tensors, shards, results, written, own_backward(shard))

    @hidden_from_dynamo
    def finish_direct(
        self, route: Any, args: Args, kwargs: Kwargs, results: Any, written: list[int]
    ) -> Any:
        if route.records and not written and type(results) is torch.Tensor and route.one_result:
            return _result(route, results, 0, NOT_IN_LIST, 0)
        if self._must_rerun(route, results, written, None):
            return self.run_new(args, kwargs)[1]
        tensors = route.tensors(args, kwargs)
        for i in written:
            torch.autograd.graph.increment_version(tensors[i])
        return self.leave(route, tensors, list(map(shard_of, tensors)), results, written)

    def _undeclared(self, route: Route, i: int) -> NoReturn:
        name = route.operands[i].name
        raise ShardingError(
            f"{self.name} wrote to {route.operands[i].label}, which the plan did not allow for, so "
            f"its values may be wrong now. Say so: wrap(..., mutates=[{name!r}])."
        )

    def _inspect(
        self, route: Any, results: Any, written: list[int], snapshot: _probe.Snapshot | None
    ) -> None:
        # Only some ranks may see such a write, so they cannot agree on another plan.
        for i, operand in enumerate(route.operands):
            lost = i in route.shared or (i in route.moves and route.rule.combines)
            unseen = lost and not operand.mutated and i not in written
            if unseen and snapshot is not None and snapshot.differs(i):
                snapshot.restore()
                self._undeclared(route, i)
        found: list[Any] = []
        map_results(route, results, lambda value, *_: found.append(value))
        leaf = _probe.captured_parameter(t for t in found if type(t) is torch.Tensor)
        if leaf is not None and route.divided:
            raise ShardingError(
                f"{self.name} uses a tensor of shape {tuple(leaf.shape)} that needs a gradient and "
                "is not an argument, so each rank would get only its own part of that gradient. "
                "Pass the tensor as an argument."
            )

    def _must_rerun(
        self, route: Any, results: Any, written: list[int], snapshot: _probe.Snapshot | None
    ) -> bool:
        surprises = [i for i in written if not route.operands[i].mutated]
        if surprises:
            self.mutated.update(route.operands[i].name for i in surprises)
            self.calls.clear()
        unsafe = [i for i in surprises if i in route.shared or route.records]
        number = self.number_in(route, results)
        if number:
            self.whole_because = number
            self.calls.clear()
        if not unsafe and not number:
            return False
        if snapshot is not None:
            snapshot.restore()
        elif unsafe:
            self._undeclared(route, unsafe[0])
        elif written or self.mutated:
            raise self._number_error(number)
        return True

    def _number_error(self, number: str) -> ShardingError:
        return ShardingError(f"{self.name}: {number}. Keep all dims whole with _, or say same[].")

    def number_in(self, route: Any, results: Any) -> str:
        """Why the results of a divided call cannot be put together, or nothing."""
        if isinstance(results, torch.Tensor) or results is None or not route.divided:
            return ""
        found: list[str] = []
        position = iter(range(1 << 30))

        def visit(value: Any, index: int | None, element: int) -> None:
            count = next(position)
            if not isinstance(value, torch.Tensor | None) and not route.rule.is_same(index):
                empty = isinstance(value, list | tuple) and all(item is None for item in value)
                found.extend(() if empty else (not_a_tensor(count),))

        map_results(route, results, visit)
        return found[0] if found else ""

    def check_traced(self, route: Any, results: Any, written: list[int]) -> None:
        """A graph that is being traced cannot go back and plan again."""
        if number := self.number_in(route, results):
            raise self._number_error(number)
        for i in written:
            if not route.operands[i].mutated and (i in route.shared or route.records):
                self._undeclared(route, i)

    def leave(
        self,
        route: Any,
        tensors: Sequence[torch.Tensor],
        shards: Shards,
        results: Any,
        written: Collection[int],
        skip: int = 0,
    ) -> Any:
        """Writes back, and wraps the results. Along `skip`, shared ones get whole gradients."""
        changed = {
            id(shards[i]): i for i, o in enumerate(route.operands) if o.mutated or i in written
        }
        for i in changed.values():
            self._write_back(route, i, tensors[i], shards[i])
        if not route.rule.combines and not self.declares_mutation:
            # It returns nothing, so it writes somewhere, perhaps through a pointer.
            for i in route.moves:
                if id(shards[i]) not in changed:
                    home = carry_out(shards[i], route.find_way_back(i), route.ranks)
                    shard = shard_of(tensors[i])
                    (shard.detach() if route.traced else shard.data).copy_(home)

        def visit(value: Any, index: int | None, element: int) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in changed:
                return tensors[changed[id(value)]]
            if index is None:
                return self._unlisted(value, tensors, shards)
            return _result(route, value, index, element, skip)

        return map_results(route, results, visit)

    def _unlisted(
        self, value: torch.Tensor, tensors: Sequence[torch.Tensor], shards: Shards
    ) -> Any:
        for tensor, shard in zip(tensors, shards, strict=True):
            if value is shard:
                return tensor
        raise ShardingError(
            f"{self.name} returned a tensor, but the rule has no result. Write its dims after ->."
        )

    def _write_back(self, route: Any, i: int, tensor: torch.Tensor, shard: torch.Tensor) -> None:
        operand = route.operands[i]
        if route.records and operand.mutated:
            _gradients.write_back(tensor, shard, route.stations[i], operand.layout)
        elif i in route.moves:
            home = carry_out(shard, route.find_way_back(i), route.ranks)
            _gradients.alias(shard_of(tensor), tensor).copy_(home)

    def _absent_results(self, route: Route, tensors: Sequence[torch.Tensor]) -> Any:
        def make(index: int, element: int) -> torch.Tensor:
            spec = _absent.spec_like(route, _absent.guess(route, index, element), index, element)
            return _gradients.absent_result(spec, tensors)

        results = [
            [make(index, element) for element in range(route.plan.problem_count)]
            if route.rule.parsed.zip and not combine
            else make(index, NOT_IN_LIST)
            for index, combine in enumerate(route.rule.combines)
        ]
        return results[0] if len(results) == 1 else tuple(results) or None
