"""A call with its plan and this rank's program. It serves all calls that agree in shapes and
placements, and holds no tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, tracing
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._checked_rule import CheckedRule
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._layouts import REPLICATED
from dtensor_rules.sharding._operands import Args, KernelFacts, Kwargs, Operand, Position
from dtensor_rules.sharding._shard import Share
from dtensor_rules.sharding._signature import Signature


class _Given(NamedTuple):
    """Stands for an argument of the call while they are rearranged."""

    number: int


class PlannedCall:
    """Making it raises ShardingError, on every rank, if the call cannot run.

    `choices`, one for each mesh dim, replace the planner's own where the sizes allow.
    """

    def __init__(
        self,
        signature: Signature,
        rule: CheckedRule,
        kernel: KernelFacts,
        args: Args,
        kwargs: Kwargs,
        choices: Sequence[str] = (),
    ) -> None:
        self.signature = signature
        self.name = signature.name
        self.rule = rule
        self.positions: list[Position] = []
        self.operands: list[Operand] = []
        self.traced = False
        self._shares: list[Share] | None = None
        distributions = self._read_tensors(kernel, args, kwargs)
        self.mesh = mesh = distributions[0].mesh
        self.plan = _operands.make_plan(
            self.name, rule, kernel, mesh.shape, self.operands, args, kwargs
        )
        if choices:
            self.plan.force(choices)
        returns = rule.returns if kernel.is_op else ()
        self.prepared = _C.Prepared(
            self.plan, self.name, distributions, self.traced, len(args), tuple(kwargs), returns
        )
        if rule.rewritten or rule.has("collective"):
            self._rearrange(len(args), list(kwargs))

    @property
    def program(self) -> _C.Program:
        return self.prepared.program

    def _read_tensors(
        self, kernel: KernelFacts, args: Args, kwargs: Kwargs
    ) -> list[_C.Distribution]:
        """Lists the operands, and returns the distributions of the DTensors without repeats."""
        records = not kernel.is_op and torch.is_grad_enabled()
        labels: dict[_C.Distribution, str] = {}
        firsts: dict[int, int] = {}
        for position, list_length, tensor in _operands.find(args, kwargs, torch.Tensor):
            name = self.signature.name_of(position[0])
            try:
                distribution = _C.distribution(tensor) if isinstance(tensor, DTensor) else None
            except ShardingError as error:
                raise ShardingError(f"{self.name}: {name}: {error}") from None
            operand = Operand(
                name,
                position[1],
                list_length,
                tensor.shape,
                tensor.dtype,
                REPLICATED if distribution is None else distribution.layout,
                firsts.setdefault(id(tensor), len(self.operands)),
                records and tensor.requires_grad,
                distribution is None,
            )
            self.positions.append(position)
            self.operands.append(operand)
            if distribution is not None and distribution not in labels:
                labels[distribution] = operand.label
                self.traced |= tracing.is_traced(dtensor.raw_local_of(tensor))
        first, *others = labels
        for other in others:
            meshes = first.mesh.device_mesh, other.mesh.device_mesh
            if meshes[0] is not meshes[1] and meshes[0] != meshes[1]:
                raise ShardingError(
                    f"{self.name}: {labels[first]} is on {meshes[0]}, but {labels[other]} is on "
                    f"{meshes[1]}. Put them on one mesh."
                )
        return [first, *others]

    def _rearrange(self, count: int, keywords: list[str]) -> None:
        """An argument that is rewritten must be passed even if the caller left it out, and a
        collective function gets all of them.
        """
        given = count + len(keywords)
        completes = self.program.runs_collective
        rewritten = [step.argument.name for step in self.program.set_ints]
        args: list[Any] = list(map(_Given, range(count)))
        kwargs: dict[str, Any] = {name: _Given(i) for i, name in enumerate(keywords, count)}
        defaults: list[Any] = []

        def numbered(value: Any) -> _Given:
            if not isinstance(value, _Given):
                defaults.append(value)
                return _Given(given + len(defaults) - 1)
            return value

        integers = {}
        for name in rewritten:
            parameter = self.rule.parameters[name]
            value = numbered(Signature.value(parameter, args, kwargs))
            self.signature.assign(parameter, value, args, kwargs)
            integers[name] = value.number
        if completes:
            self.signature.complete(args, kwargs)
        order = [numbered(value).number for value in (*args, *kwargs.values())]
        self.prepared.rearrange(defaults, order, tuple(kwargs), integers)

    def shares(self) -> list[Share]:
        if self._shares is None:
            found = self.plan.shares(self.mesh.coordinate)
            self._shares = [Share(it.name, it.size, it.offset, it.mesh_dims) for it in found]
        return self._shares

    def tensors(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return _operands.values_at(self.positions, args, kwargs)

    def explain(self) -> Explanation:
        mesh = self.mesh
        return Explanation(
            self.name,
            self.rule.rule,
            self.plan,
            self.program,
            self.operands,
            mesh.shape,
            mesh.names,
        )
