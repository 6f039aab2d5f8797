"""One rank's way through a plan. It serves all calls that agree in shapes and placements."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, symbols, tracing
from dtensor_rules._compat.dtensor import Spec
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._checked_rule import CheckedRule
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._layouts import Distribution, Ranks, spec_for
from dtensor_rules.sharding._moves import carry_out, communicates
from dtensor_rules.sharding._operands import Args, Kwargs, Operand, Seat
from dtensor_rules.sharding._signature import Signature

Shards = list[torch.Tensor]


def shard_of(tensor: torch.Tensor) -> torch.Tensor:
    return dtensor.local_of(tensor) if isinstance(tensor, DTensor) else dtensor.settled(tensor)


class Route:
    """It holds no tensor. Making it raises ShardingError, on every rank, if the call cannot run."""

    # On a direct route, what C++ calls to take each shard out. Without any, it reads the shards.
    entries: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()

    def __init__(
        self,
        signature: Signature,
        rule: CheckedRule,
        args: Args,
        kwargs: Kwargs,
        mutated: Collection[str],
        derives_gradients: bool = False,
        whole_because: str = "",
    ) -> None:
        self.signature = signature
        self.name = signature.name
        self.rule = rule
        self.seats: list[Seat] = []
        self.operands: list[Operand] = []
        self.distributions: list[Distribution | None] = []
        self.ranks = ranks = self._take_operands(args, kwargs, mutated, derives_gradients)
        self.traced = self.is_traced(args, kwargs)
        self.plan = plan = _operands.make_plan(
            self.name, rule, ranks.shape, self.operands, args, kwargs, whole_because
        )
        self.steer(plan)
        self.moves = plan.moves(ranks.coordinate)
        self.moves_back = {i: self.find_way_back(i) for i in self.moves if self.operands[i].mutated}
        self.communicates = bool(self.moves) and any(
            map(communicates, (*self.moves.values(), *self.moves_back.values()))
        )
        self.runs_collective = plan.runs_collective
        self.shares = (
            plan.shares(ranks.coordinate) if rule.rewritten or self.runs_collective else []
        )
        self.rewrites = [
            (argument, share)
            for argument in rule.rewritten
            for share in self.shares
            if share.name == argument.factor and share.mesh_dims
        ]
        # The kernel takes the shards as they are, so C++ can run the call alone.
        self.direct = ranks.inside and not (self.moves or self.runs_collective or self.rewrites)
        self._results: dict[tuple[int, int], tuple[Any, _C.ResultPlace, Spec]] = {}

    def steer(self, plan: _C.Plan) -> None:
        """A subclass may force other choices than the cheapest here."""

    def _take_operands(
        self, args: Args, kwargs: Kwargs, mutated: Collection[str], derives_gradients: bool
    ) -> Ranks:
        first: tuple[Operand, Ranks] | None = None
        for seat, list_length, tensor in _operands.find(args, kwargs, torch.Tensor):
            name = self.signature.name_of(seat[0])
            try:
                distribution = _C.distribution(tensor) if isinstance(tensor, DTensor) else None
            except ShardingError as error:
                raise ShardingError(f"{self.name}: {name}: {error}") from None
            operand = Operand(
                name,
                seat[1],
                list_length,
                tensor.shape,
                tensor.dtype,
                Ranks.replicated if distribution is None else distribution.layout,
                name in mutated,
                derives_gradients and tensor.requires_grad,
            )
            self.seats.append(seat)
            self.operands.append(operand)
            self.distributions.append(distribution)
            if distribution is None:
                self._admit_plain(operand)
            elif first is None:
                first = operand, distribution.ranks
                self._first_seat = [seat]
            elif distribution.ranks is not first[1] and distribution.ranks.mesh != first[1].mesh:
                raise ShardingError(
                    f"{self.name}: {first[0].label} is on {first[1].mesh}, but {operand.label} is "
                    f"on {distribution.ranks.mesh}. Put them on one mesh."
                )
        assert first is not None, "calls without DTensors take no route"
        return first[1]

    def _admit_plain(self, operand: Operand) -> None:
        if not operand.shape or operand.name in self.rule.plain or dtensor.allows_plain_tensors():
            return
        raise ShardingError(
            f"{self.name}: {operand.label} is a plain tensor of shape {tuple(operand.shape)} among "
            "DTensors. Make it a DTensor with distribute_tensor, or by parallelizing its module. "
            "If the rule is yours and every rank holds the same values, you can instead add "
            f"'; plain {self.rule.name_for(operand.name)}' to the rule."
        )

    def is_traced(self, args: Args, kwargs: Kwargs) -> bool:
        (tensor,) = _operands.values_at(self._first_seat, args, kwargs)
        return tracing.is_traced(dtensor.raw_local_of(tensor))

    def explain(self) -> Explanation:
        ranks = self.ranks
        return Explanation(
            self.name, self.rule.rule, self.plan, self.operands, ranks.shape, ranks.names
        )

    def tensors(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return _operands.values_at(self.seats, args, kwargs)

    def find_way_back(self, i: int) -> list[_C.Move]:
        operand = self.operands[i]
        place = self.plan.operand(i).layout
        return self.ranks.find_moves(operand.shape, operand.dtype, place, operand.layout)

    def move(self, i: int, shard: torch.Tensor) -> torch.Tensor:
        """Brings operand `i` to where the kernel needs it."""
        moves = self.moves.get(i)
        if moves is None:
            return shard
        operand, distribution, ranks = self.operands[i], self.distributions[i], self.ranks
        if distribution is None:
            return carry_out(shard, moves, ranks)
        if not self.traced:
            due = _C.local_shape(operand.shape, operand.layout, ranks.shape, ranks.coordinate)
            if list(shard.shape) != due:
                raise ShardingError(
                    f"{self.name}: {operand.label} has shape {tuple(operand.shape)}, so this "
                    f"rank's shard should be {tuple(due)}, but it is {tuple(shard.shape)}. "
                    "For uneven shards, pass shape= and stride= to DTensor.from_local."
                )
        return carry_out(shard, moves, ranks, distribution.bare_spec.placements)

    def move_all(
        self, tensors: Sequence[torch.Tensor], move: Callable[[int, torch.Tensor], torch.Tensor]
    ) -> Shards:
        """A tensor that is passed twice moves once, and is one tensor to the kernel too."""
        shards = []
        moved: dict[tuple[int, _C.Layout], torch.Tensor] = {}
        for i, tensor in enumerate(tensors):
            if i not in self.moves:
                shards.append(move(i, tensor))
                continue
            key = id(tensor), self.plan.operand(i).layout
            if key not in moved:
                moved[key] = move(i, tensor)
            shards.append(moved[key])
        return shards

    def local_arguments(
        self, shards: Shards, args: Args, kwargs: Kwargs
    ) -> tuple[list[Any], dict[str, Any]]:
        local_args, local_kwargs = _operands.replace(self.seats, shards, args, kwargs)
        for argument, share in self.rewrites:
            parameter = argument.parameter
            value = share.local_size
            if argument.role == "offset":
                value = Signature.value(parameter, args, kwargs) + share.offset
            self.signature.assign(parameter, value, local_args, local_kwargs)
        if self.runs_collective:
            self.signature.complete(local_args, local_kwargs)
        return local_args, local_kwargs

    def bare_spec(self, layout: _C.Layout) -> Spec:
        """An operand's if it lies alike, since torch spells some layouts in several ways."""
        for distribution in self.distributions:
            if distribution is not None and distribution.layout == layout and distribution.usual:
                return distribution.bare_spec
        return self.ranks.bare_spec(layout)

    def place_result(
        self, local: torch.Tensor, index: int, element: int
    ) -> tuple[_C.ResultPlace, Spec]:
        """Checks what the kernel returned against the plan."""
        facts = None if self.traced else (local.shape, local.stride(), local.dtype)
        known = self._results.get((index, element))
        if known is not None and facts is not None and known[0] == facts:
            return known[1], known[2]
        if isinstance(local, DTensor):
            raise ShardingError(
                f"{self.name}: result {index} is a DTensor, though the kernel was given shards. "
                "Pass every DTensor that it uses as an argument."
            )
        try:
            place = self.plan.result(index, element, local.shape, self.ranks.coordinate)
        except ShardingError as error:
            raise ShardingError(f"{self.name}: {error}") from None
        spec = spec_for(self.bare_spec(place.layout), place.shape, local)
        self._results[index, element] = facts, place, spec
        return place, spec

    def weigh(self, local: torch.Tensor, place: _C.ResultPlace, index: int) -> torch.Tensor:
        """Turns a rank's mean into its term of the mean over all ranks."""
        weight = place.weight
        if weight is None:
            return local
        if not (local.is_floating_point() or local.is_complex()):
            raise ShardingError(
                f"{self.name}: result {index} is {local.dtype}, and rounded means of shards do not "
                "make up the mean. Return a float, or keep the averaged dims whole with _."
            )
        return local * symbols.ratio(*weight)
