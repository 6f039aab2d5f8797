"""Runs anything that has a rule on plain tensors, each of which is a rank's part or a replica."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch.distributed.device_mesh import DeviceMesh

from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, own_op_or, resolve_op, suggest
from dtensor_rules.sharding import _module
from dtensor_rules.sharding._local_callee import LocalCallee
from dtensor_rules.sharding._registry import callee_of
from dtensor_rules.sharding._splits import read_splits
from dtensor_rules.sharding._wrapped import Wrapped

_Module = TypeVar("_Module", bound=torch.nn.Module)


def _require_factors(callee: LocalCallee) -> None:
    """The rules of a rule function show only in calls."""
    if callable(callee.source.given):
        return
    rule = callee.source.for_call((), {})
    dims = (dim for *_, dims in rule.parsed.operands + rule.parsed.results for dim in dims)
    factors = dict.fromkeys(p for parts, *_ in dims for p in parts if type(p) is str and p != "_")
    for mesh_dim, target in zip(callee.splits.mesh.names, callee.splits.targets, strict=True):
        if isinstance(target, str) and target not in factors:
            raise RuleError(
                f"{callee.name}: splits[{mesh_dim!r}] is {target!r}, which is no factor of "
                f"{rule.rule}. {suggest(target, factors)}"
                "Name one, or give the index of a dim of the first operand."
            )


class Local(Wrapped):
    """What `local` returns."""

    subject: Any  # what it was given

    def __init__(
        self,
        subject: Any,
        mesh: DeviceMesh,
        splits: Mapping[Any, str | int],
        sum_gradients: str | Iterable[str | int] | None,
        even: bool,
    ) -> None:
        subject = own_op_or(subject.subject if isinstance(subject, Local) else subject)
        ruled = callee_of(subject)
        if isinstance(sum_gradients, Iterable) and not isinstance(sum_gradients, str):
            sum_gradients = list(sum_gradients)
        callee = LocalCallee(ruled, read_splits(ruled.name, mesh, splits, sum_gradients, even))
        _require_factors(callee)
        self.subject = resolve_op(subject).name() if is_op(subject) else subject
        self._settings = mesh, dict(splits), sum_gradients, even
        self._serve(callee)
        if not even:
            self._call = callee.call_measured

    def with_rule_of(self, wrapped: Wrapped) -> Wrapped:
        return Local(wrapped, *self._settings)

    def __repr__(self) -> str:
        return f"local({self.subject!r}, {self._settings[1]!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Local,), (self.subject, *self._settings)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Local.__init__(self, *state)


@overload
def local(
    fn: _Module,
    mesh: DeviceMesh,
    splits: Mapping[Any, str | int],
    *,
    sum_gradients: str | Iterable[str | int] | None = None,
    even: bool = False,
) -> _Module: ...


@overload
def local(
    fn: Callable[..., Any] | str,
    mesh: DeviceMesh,
    splits: Mapping[Any, str | int],
    *,
    sum_gradients: str | Iterable[str | int] | None = None,
    even: bool = False,
) -> Callable[..., Any]: ...


def local(
    fn: Any,
    mesh: DeviceMesh,
    splits: Mapping[Any, str | int],
    *,
    sum_gradients: str | Iterable[str | int] | None = None,
    even: bool = False,
) -> Any:
    """Returns a form of ``fn`` that takes plain shards, and runs them by the rule of ``fn``.

    A plain tensor that has a split factor is this rank's part, and any other is a replica. Results
    are plain, split along the same factors, and reduced or gathered along all else.

    Args:
        fn: Anything that has a rule. A module is changed in place.
        mesh: The mesh whose dims ``splits`` names.
        splits: Maps a mesh dim, by name or index, to the factor that it splits, as in
            ``{"cp": "s"}``. An int in place of the factor is a dim of the rule's first operand.
        sum_gradients: The mesh dims over which a replica's gradient is all-reduced. Over the others
            each rank keeps its term, for FSDP or DDP to reduce. If a replica needs a gradient, this
            must be given, if only as ``[]``.
        even: Promises that all ranks' parts are equally long, which saves an all-gather a call.
    """
    if isinstance(fn, torch.nn.Module):
        callee_of(fn)
        return _module.install(fn, Local(_module.wrapped_of(fn), mesh, splits, sum_gradients, even))
    return Local(fn, mesh, splits, sum_gradients, even)
