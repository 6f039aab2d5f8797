"""Lists the ways of placing a sample that a rule allows. The planner says what each one needs."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from dtensor_rules import _C
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.sharding import internals
from dtensor_rules.sharding.internals import NOT_IN_LIST, REPLICATED, Callee, Operand

MAX_RANKS = 16
_SMALL_COUNTS = (2, 3, 4)
_MAX_SINGLETONS = 8
_MESHES = ((2, 2), (2, 3), (3, 2), (4, 2), (3, 3), (2, 5), (5, 2))
LINEAR = "linear "


@dataclass(frozen=True)
class Trial:
    """What each mesh dim does: a factor or `(h g)` to split, a linear group, or "" for nothing."""

    mesh: tuple[int, ...]
    choices: tuple[str, ...]
    layouts: tuple[_C.Layout, ...]
    even: bool = True
    idle: bool = False  # all of some rank's shards are empty

    def __str__(self) -> str:
        def action(choice: str, count: object) -> str:
            if choice.startswith(LINEAR):
                return f"{choice.removeprefix(LINEAR)} is Partial on {count} ranks"
            if not choice:
                return f"all is replicated on {count} ranks"
            return f"{choice} is split over {count} ranks" + ", not all with a part" * self.idle

        if len(self.choices) == 2 and self.choices[0] == self.choices[1]:
            return action(self.choices[0], "x".join(map(str, self.mesh)))
        return " and ".join(map(action, self.choices, self.mesh)) or "the tensors lie as given"


class Options:
    """Making it raises ShardingError if the sample contradicts the rule."""

    def __init__(self, callee: Callee, sample: Sample, wanted: Collection[int] = ()) -> None:
        self.rule = callee.source.for_call(sample.args, sample.kwargs)
        self._sample, self._callee = sample, callee
        self.operands = [
            Operand(
                sample.names[i],
                sample.positions[i][1],
                sample.list_lengths[i],
                tensor.shape,
                tensor.dtype,
                REPLICATED,
                derives_gradient=not callee.facts.is_op and i in wanted,
            )
            for i, tensor in enumerate(sample.tensors)
        ]
        self._plans: dict[tuple[int, ...], list[tuple[list[int], _C.Plan]]] = {}
        plans = [plan for _, plan in self._plans_for((2,))]
        self.choices = [
            *dict.fromkeys(choice for plan in plans for choice in plan.possible_choices(0)[1:])
        ]
        self.sizes: dict[str, int] = {}
        for share in (share for plan in plans for share in plan.shares([0])):
            self.sizes[share.name] = max(share.size, self.sizes.get(share.name, 0))

    def plan(self, mesh: Sequence[int], operands: Sequence[Operand]) -> _C.Plan:
        sample, callee = self._sample, self._callee
        return internals.make_plan(
            callee.name, self.rule, callee.facts, mesh, operands, sample.args, sample.kwargs
        )

    def _plans_for(self, mesh: tuple[int, ...]) -> list[tuple[list[int], _C.Plan]]:
        """Under zip each element has a plan of its own, as a choice may be open to only some."""
        if mesh not in self._plans:
            whole = self.plan(mesh, self.operands)
            plans = [(list(range(len(self.operands))), whole)]
            if whole.problem_count > 1:
                plans = [self._element_plan(mesh, e) for e in range(whole.problem_count)]
            self._plans[mesh] = plans
        return self._plans[mesh]

    def _element_plan(self, mesh: tuple[int, ...], element: int) -> tuple[list[int], _C.Plan]:
        members = [i for i, o in enumerate(self.operands) if o.index in (NOT_IN_LIST, element)]
        alone = [
            Operand(o.name, min(o.index, 0), min(o.list_length, 1), o.shape, o.dtype, o.layout)
            for o in (self.operands[i] for i in members)
        ]
        return members, self.plan(mesh, alone)

    def trial(self, mesh: tuple[int, ...], choices: tuple[str, ...]) -> Trial | None:
        """None if the planner would never do that with these sizes."""
        layouts, idle = [REPLICATED] * len(self.operands), []
        for members, plan in self._plans_for(mesh):
            if plan.force(choices):
                idle.append(plan.leaves_a_rank_idle(0))
                for position, i in enumerate(members):
                    layouts[i] = plan.operand(position)
        splits = [(dim, c) for dim, c in enumerate(choices) if c and not c.startswith(LINEAR)]
        cut = {cut.mesh_dim for layout in layouts for cut in layout.cuts}
        if not idle or any(dim not in cut for dim, _ in splits):
            return None
        even = all(
            self._size(factor) % math.prod(mesh[dim] for dim, c in splits if c == factor) == 0
            for _, factor in splits
        )
        return Trial(mesh, choices, tuple(layouts), even, all(idle))

    def _size(self, choice: str) -> int:
        return math.prod(self.sizes.get(factor, 0) for factor in choice.strip("()").split())

    def busy_trial(self, mesh: tuple[int, ...], choices: tuple[str, ...]) -> Trial | None:
        made = self.trial(mesh, choices)
        return None if made is None or made.idle else made

    def replicated(self) -> Trial:
        return Trial((2,), ("",), (REPLICATED,) * len(self.operands))

    def along(self, choice: str) -> list[Trial]:
        """On meshes of one dim, smallest first: even, uneven, and down to one element a rank."""
        if choice.startswith(LINEAR):
            return [trial for count in (2, 3) if (trial := self.trial((count,), (choice,)))]
        size, trials, kinds, block = self._size(choice), [], set(), 0
        met_single = False
        for count in range(2, min(size, MAX_RANKS) + 1):
            chunk, even = -(-size // count), size % count == 0
            # Boundaries that are all multiples of one number would hide blocks of that size.
            finer = math.gcd(block, chunk) != block
            # A kernel may squeeze a shard of one element, or take it to broadcast.
            single = size - chunk * (count - 1) == 1
            wanted = count in _SMALL_COUNTS or count == size <= _MAX_SINGLETONS
            wanted = wanted or (single and not met_single)
            if (wanted or finer or even not in kinds) and (
                made := self.busy_trial((count,), (choice,))
            ):
                trials.append(made)
                kinds.add(even)
                met_single = met_single or single
                block = math.gcd(block, chunk)
        return trials

    def singles(self) -> list[Trial]:
        trials = [trial for choice in self.choices for trial in self.along(choice)]
        return sorted(trials, key=lambda trial: trial.mesh)

    def with_empty_shards(self) -> Iterator[Trial]:
        """For each factor, on the smallest mesh where the planner would leave a rank idle."""
        for choice in self.choices:
            size = self.sizes.get(choice, 0)
            counts = (n for n in range(2, MAX_RANKS + 1) if 0 < size <= -(-size // n) * (n - 1))
            trials = filter(None, (self.trial((count,), (choice,)) for count in counts))
            yield from itertools.islice((trial for trial in trials if trial.idle), 1)

    def pairs(self) -> Iterator[Trial]:
        """Each two choices, and each one twice, on the smallest mesh of two dims that fits."""
        for pair in itertools.combinations_with_replacement(self.choices, 2):
            trials = filter(None, (self.busy_trial(mesh, pair) for mesh in _MESHES))
            # Some sizes, such as 12, give uneven shards only when they are split twice.
            if pair[0] == pair[1] and all(trial.even for trial in self.along(pair[0])):
                trials = filter(None, sorted(trials, key=lambda trial: trial.even))
            yield from itertools.islice(trials, 1)

    def arrivals(self) -> Iterator[Trial]:
        """For `like x`: each choice, with `x` arriving split along each of its dims in turn."""
        models = self.rule.named("like")
        members = [i for i, operand in enumerate(self.operands) if operand.name in models]
        dims = min((len(self.operands[i].shape) for i in members), default=0)
        for choice, dim in itertools.product(["", *self.choices], range(dims)):
            for trial in self.along(choice)[:2] if choice else [self.replicated()]:
                split = _C.Layout([_C.Cut(dim, 0, 1)], [])
                layouts = (split if i in members else it for i, it in enumerate(trial.layouts))
                yield replace(trial, layouts=tuple(layouts))

    def all(self) -> list[Trial]:
        more = *self.pairs(), *self.arrivals(), *self.with_empty_shards()
        return [self.replicated(), *self.singles(), *more]

    def on(self, mesh: tuple[int, ...]) -> list[Trial]:
        """Everything that the rule allows on one mesh."""
        options = [["", *self.choices] if count > 1 else [""] for count in mesh]
        return [made for row in itertools.product(*options) if (made := self.trial(mesh, row))]
