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
from dtensor_rules.sharding._explanation import Explanation, Step
from dtensor_rules.sharding._layouts import REPLICATED
from dtensor_rules.sharding._operands import (
    NOT_IN_LIST,
    Args,
    KernelFacts,
    Kwargs,
    Operand,
    Position,
)
from dtensor_rules.sharding._shard import Share
from dtensor_rules.sharding._signature import Signature
from dtensor_rules.sharding._splits import Splits, message_words, submesh_of


class _Given(NamedTuple):
    """Stands for an argument of the call while they are rearranged."""

    number: int


class PlannedCall:
    """Making it raises ShardingError, on every rank, if the call cannot run.

    `choices`, one for each mesh dim, replace the planner's own where the sizes allow. With
    `splits`, the call is one of `local`.
    """

    def __init__(
        self,
        signature: Signature,
        rule: CheckedRule,
        kernel: KernelFacts,
        args: Args,
        kwargs: Kwargs,
        choices: Sequence[str] = (),
        splits: Splits | None = None,
    ) -> None:
        self.splits = splits
        self.signature = signature
        self.name = signature.name
        self.rule = rule
        self.positions: list[Position] = []
        self.operands: list[Operand] = []
        self.traced = False
        self._shares: list[Share] | None = None
        found = self._read_tensors(kernel, args, kwargs)
        submeshes: dict[int, _C.Submesh] = {}
        if splits is None:
            distributions = self._group_by_mesh(found)
        else:
            distributions = [self._put_on_mesh(splits.mesh, found, submeshes)]
        # Only under zip may there be several.
        self.meshes = [on_mesh[0].mesh for on_mesh in distributions]
        self.mesh = self.meshes[0]
        first, *others = (mesh.shape for mesh in self.meshes)
        self.plan = _operands.make_plan(
            self.name,
            rule,
            kernel,
            first,
            self.operands,
            args,
            kwargs,
            *others,
            local=None if splits is None else splits.for_engine(),
            unstated={
                i: sum(1 << dim for dim in range(len(first)) if dim not in submesh.mesh_dims)
                for i, submesh in submeshes.items()
            },
        )
        for i, operand in enumerate(self.operands if splits else ()):
            operand.shape, operand.layout, _ = self.plan.arrival(i)
        if choices:
            self.plan.force(choices)
        returns = rule.returns if kernel.is_op else ()
        self.prepared = _C.Prepared(
            self.plan,
            self.name,
            distributions,
            self.traced,
            len(args),
            tuple(kwargs),
            returns,
            submeshes,
        )
        self.adds_arguments = False  # the kernel gets some that the caller left out
        if rule.rewritten or rule.carried or rule.has("collective"):
            self._rearrange(len(args), list(kwargs))

    @property
    def program(self) -> _C.Program:
        return self.prepared.program

    def _read_tensors(
        self, kernel: KernelFacts, args: Args, kwargs: Kwargs
    ) -> list[_C.Distribution | None]:
        """Lists the operands, and returns the distribution of each that is a DTensor."""
        records = not kernel.is_op and torch.is_grad_enabled()
        distributions: list[_C.Distribution | None] = []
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
            distributions.append(distribution)
            if distribution is not None and not self.traced:
                self.traced = tracing.is_traced(dtensor.raw_local_of(tensor))
            elif self.splits is not None and not self.traced:
                self.traced = tracing.is_traced(tensor)
        return distributions

    def _put_on_mesh(
        self,
        mesh: _C.LocalMesh,
        distributions: Sequence[_C.Distribution | None],
        submeshes: dict[int, _C.Submesh],
    ) -> list[_C.Distribution]:
        """The distributions on `mesh`. The DTensors of its sub-meshes go into `submeshes`."""
        own = [_C.Distribution(mesh, REPLICATED, None, False)]
        for i, (operand, found) in enumerate(zip(self.operands, distributions, strict=True)):
            if found is None:
                continue
            if found.mesh.device_mesh == mesh.device_mesh:
                own.append(found)
            elif submesh := submesh_of(found.mesh, mesh):
                submeshes[i], operand.layout = submesh, submesh.extended(found.layout)
            else:
                raise ShardingError(
                    f"{self.name}: {operand.label} is on {found.mesh.device_mesh}, but local has "
                    f"{mesh.device_mesh}. Give local a mesh that has all the dims of that one."
                )
        return own

    @property
    def spanned_dims(self) -> list[int]:
        """The mesh dims whose ranks share the work of a call under `local`."""
        assert self.splits is not None
        layouts = [operand.layout for operand in self.operands]
        cut = {cut.mesh_dim for layout in layouts for cut in layout.cuts}
        return [
            dim
            for dim, ranks in enumerate(self.mesh.shape)
            if ranks > 1
            and (
                dim in cut.union(self.splits.mesh_dims)
                or any(layout.pending(dim) != _C.Pending.none for layout in layouts)
            )
        ]

    def _group_by_mesh(
        self, distributions: Sequence[_C.Distribution | None]
    ) -> list[list[_C.Distribution]]:
        """Tells each operand its mesh, and returns each mesh's distributions without repeats."""
        groups: list[list[_C.Distribution]] = []
        numbers: dict[_C.Distribution, int] = {}
        for found in distributions:
            if found is not None and found not in numbers:
                mesh = found.mesh.device_mesh
                known = (group[0].mesh.device_mesh for group in groups)
                same = (i for i, other in enumerate(known) if other is mesh or other == mesh)
                numbers[found] = number = next(same, len(groups))
                groups += [[]] if number == len(groups) else []
                groups[number].append(found)
        if len(groups) == 1:
            return groups
        # The first DTensor of each problem. One that serves them all is a problem of its own.
        leaders: dict[object, Operand] = {}
        for operand, found in zip(self.operands, distributions, strict=True):
            if found is None:
                continue
            operand.mesh = numbers[found]
            problem = operand.label if operand.index == NOT_IN_LIST else operand.index
            leader = leaders.setdefault(problem if self.rule.zipped else None, operand)
            if leader.mesh != operand.mesh:
                raise ShardingError(
                    f"{self.name}: {leader.label} is on {groups[leader.mesh][0].mesh.device_mesh}, "
                    f"but {operand.label} is on {found.mesh.device_mesh}. Put them on one mesh."
                )
        if len({group[0].mesh.inside for group in groups}) > 1:
            raise ShardingError(
                f"{self.name}: this rank is in only some of the meshes that the lists' tensors are "
                "on. Make one call for each mesh."
            )
        for operand in self.operands:
            if operand.plain and operand.index in leaders:
                operand.mesh = leaders[operand.index].mesh
        return groups

    def mesh_of(self, element: int) -> _C.LocalMesh:
        """The mesh of an element of the lists."""
        return self.meshes[self.plan.mesh_index(element)]

    def _rearrange(self, count: int, keywords: list[str]) -> None:
        """An argument that is rewritten must be passed even if the caller left it out, and a
        collective function gets all of them.
        """
        given = count + len(keywords)
        completes = self.program.runs_collective
        rewritten = [step.argument.name for step in self.program.set_ints]
        rewritten += self.rule.carried if self.program.carries else []
        args: list[Any] = list(map(_Given, range(count)))
        kwargs: dict[str, Any] = {name: _Given(i) for i, name in enumerate(keywords, count)}
        defaults: list[Any] = []

        def numbered(value: Any) -> _Given:
            if not isinstance(value, _Given):
                defaults.append(value)
                return _Given(given + len(defaults) - 1)
            return value

        numbers = {}
        for name in rewritten:
            parameter = self.rule.parameters[name]
            value = numbered(Signature.value(parameter, args, kwargs))
            self.signature.assign(parameter, value, args, kwargs)
            numbers[name] = value.number
        if completes:
            self.signature.complete(args, kwargs)
        order = [numbered(value).number for value in (*args, *kwargs.values())]
        self.prepared.rearrange(defaults, order, tuple(kwargs), numbers)
        self.adds_arguments = bool(defaults)

    def shares(self) -> list[Share]:
        if self._shares is None:
            found = self.plan.shares(self.mesh.coordinate)
            self._shares = [Share(it.name, it.size, it.offset, it.mesh_dims) for it in found]
        return self._shares

    def tensors(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return _operands.values_at(self.positions, args, kwargs)

    def explain(self) -> Explanation:
        meshes = [(mesh.shape, mesh.names) for mesh in self.meshes]
        first = []
        if self.splits is not None and self.splits.measures:
            sent = 8 * message_words([it.shape if it.plain else () for it in self.operands])
            for dim in reversed(self.splits.mesh_dims):
                ranks, why = self.mesh.shape[dim], "parts may have any lengths, unless even=True"
                name = self.mesh.names[dim]
                first.append(Step("the lengths", "all_gather", name, sent * (ranks - 1), why))
                sent *= ranks
        return Explanation(
            self.name,
            self.rule.rule,
            self.plan,
            self.program,
            self.operands,
            *meshes[0],
            meshes[1:],
            first,
        )
