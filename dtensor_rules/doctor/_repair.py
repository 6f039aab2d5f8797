"""Makes a compiled catch-all op reach __torch_dispatch__, under its own name."""

import inspect
from collections.abc import Iterable
from typing import Any

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import ALL_BACKENDS, CATCH_ALL, Kernel, OpOverload
from dtensor_rules._schema import resolve_op, suggest
from dtensor_rules.doctor import _repaired, _rules
from dtensor_rules.doctor._calls import accepts, given_defaults, holds_tensors, written_by
from dtensor_rules.doctor._handle import Handle
from dtensor_rules.doctor._schema_text import declaring_writes

_handles: dict[OpOverload, Handle] = {}
_declarations: dict[OpOverload, Handle] = {}  # of writes, for ops that have no catch-all


def is_repaired(op: OpOverload) -> bool:
    return op in _handles


def _positions(op: OpOverload, mutates: Iterable[str | int] | str | int) -> list[int]:
    schema = dispatcher.schema_of(op)
    names = [argument.name for argument in schema.arguments]
    known: dict[object, int] = {key: i for i in range(len(names)) for key in (i, f"_{i}")}
    known |= {name: i for i, name in enumerate(names)}
    positions = []
    for name in [mutates] if isinstance(mutates, str | int) else mutates:
        if not isinstance(name, str | int) or isinstance(name, bool) or name not in known:
            raise ValueError(
                f"repair: mutates= names {name!r}, but {schema} has no such argument. "
                f"{suggest(str(name), names)}Give names or positions."
            )
        argument = schema.arguments[known[name]]
        if not holds_tensors(argument):
            raise ValueError(f"repair: mutates= names {name!r}, which is no tensor in {schema}.")
        if argument.alias_info is not None and not argument.alias_info.is_write:
            raise ValueError(f"repair: mutates= names {name!r}, which {schema} returns a view of.")
        positions.append(known[name])
    return sorted(set(positions))


def _check_fake(op: OpOverload, fake: Kernel) -> None:
    if not callable(fake):
        raise TypeError(f"repair: fake= for {op.name()} must be a function, not {fake!r}.")
    schema = dispatcher.schema_of(op)
    if all(accepts(fake, schema, with_defaults=given) is False for given in (True, False)):
        raise TypeError(
            f"repair: fake= takes {inspect.signature(fake)}, so it cannot be called as {schema}. "
            "Give it a parameter for each of the op's arguments."
        )


def _install(op: OpOverload, additions: dispatcher.Additions, fake: Kernel | None) -> None:
    served = [k for k, (by, _) in dispatcher.computed_table(op.name()).items() if by == CATCH_ALL]
    kernels = _repaired.current[op] = _repaired.Repaired(op, fake and given_defaults(op, fake))
    additions.on_remove(lambda: _repaired.current.pop(op))
    _repaired.define_backward_op(op)
    if not dispatcher.has_kernel(op, ALL_BACKENDS):
        additions.kernel(op, ALL_BACKENDS, kernels.on_backend)
    # That switches the catch-all off for every other key, so each gets a kernel of its own.
    for key in filter(dispatcher.is_key, served):
        if "NestedTensor" in key:
            additions.kernel(op, key, kernels.catch_all)
        elif key.startswith("Autograd"):
            additions.kernel(op, key, kernels.on_autograd, with_keys=True)
    if fake is not None or not dispatcher.has_kernel(op, "Meta"):
        additions.fake(op, kernels.on_fake, dispatcher.source_of(fake) if fake else "repair")
    # Fake tensors and functionalisation decompose whatever has a catch-all, unless it declines.
    additions.traced_kernel(op, CATCH_ALL, kernels.decompose)
    additions.keep_backends_in_export(op)
    schema = dispatcher.schema_of(op)
    if not schema.returns and not written_by(schema) and not dispatcher.has_effect(op):
        # It exists for an effect, or hides a write, which shows only if the call is kept.
        additions.keep_in_graphs(op)
        additions.order_in_graphs(op)
    additions.recompute_table(op)


def _declare_writes(op: OpOverload, mutates: Iterable[str | int] | str | int) -> Handle:
    positions = _positions(op, mutates)
    if op in _declarations:
        _declarations[op].remove()
    additions = dispatcher.Additions(op.namespace)

    def undo() -> None:
        del _declarations[op]
        additions.remove()
        _rules.op_changed(op)

    additions.replace_schema(op, declaring_writes(dispatcher.schema_of(op), positions))
    _declarations[op] = Handle(op, undo)
    _rules.op_changed(op)
    return _declarations[op]


def repair(
    op: Any, *, fake: Kernel | None = None, mutates: Iterable[str | int] | str | int = ()
) -> Handle:
    """Makes an op with a catch-all kernel work with DTensor, other subclasses and tracing.

    `fake` takes the op's arguments and returns empty tensors like its results; `torch.compile`
    and export need it. `mutates` names, or numbers, the arguments that the kernel writes to.
    An op without a catch-all takes `mutates` alone, which then only adds them to its schema.
    Repairing again replaces the earlier repair, and the handle undoes it.
    """
    overload = resolve_op(op)
    name = overload.name()
    if not dispatcher.has_kernel(overload, CATCH_ALL):
        if mutates not in ((), []) and fake is None and overload.namespace not in ("aten", "prims"):
            return _declare_writes(overload, mutates)
        raise ValueError(
            f"repair: {name} has no catch-all kernel, so there is nothing to repair. "
            f'dtensor_rules.diagnose("{name}") lists what it lacks.'
        )
    if overload.namespace in ("aten", "prims"):
        raise ValueError(
            f"repair: {name} is one of torch's own composites, which work with DTensor as they "
            "are. To run a kernel in its place, use dtensor_rules.intercept."
        )
    if fake is not None:
        _check_fake(overload, fake)
    positions = _positions(overload, mutates)
    if overload in _handles:
        _handles[overload].remove()
    additions = dispatcher.Additions(overload.namespace)

    def undo() -> None:
        _handles.pop(overload, None)
        additions.remove()
        _rules.op_changed(overload)

    try:
        if positions:
            schema = declaring_writes(dispatcher.schema_of(overload), positions)
            additions.replace_schema(overload, schema)
        _install(overload, additions, fake)
        _handles[overload] = Handle(overload, undo)
        _rules.op_changed(overload, has_fake=fake is not None)
    except BaseException:
        _handles.pop(overload, None)
        additions.remove()
        raise
    return _handles[overload]
