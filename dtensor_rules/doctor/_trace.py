"""Lists the ops that run and the kernels that each one takes."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from dtensor_rules import _C
from dtensor_rules._compat import dispatcher
from dtensor_rules._schema import own_op_or, spelled
from dtensor_rules.doctor._rules import noting_plans

# Torch's own bookkeeping around __torch_dispatch__, which no op registers for.
_PLUMBING = {"PythonTLSSnapshot"}


@dataclass
class Event:
    """One line of a trace.

    | kind | name | detail |
    | --- | --- | --- |
    | "op" | the op | its arguments |
    | "kernel" | the dispatch key | what serves the key, if not a kernel of its own |
    | "plan", "collective" | a DTensor call's plan, or a collective in it | |
    | "backward" | the autograd node | |
    """

    kind: str
    name: str
    detail: str = ""
    children: list["Event"] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        """The dispatch keys whose kernels this call took, in order.

        A kernel may hand the call on by calling the op anew, and the keys of that call count too.
        """
        return list(self._keys_of(self.name))

    def _keys_of(self, op: str) -> Iterator[str]:
        for child in self.children:
            if child.kind == "kernel":
                yield child.name
            if child.kind == "kernel" or (child.kind == "op" and child.name == op):
                yield from child._keys_of(op)

    @property
    def calls(self) -> list["Event"]:
        """The ops that this call's kernels called themselves."""
        return [
            call
            for child in self.children
            for call in ([child] if child.kind == "op" else child.calls)
        ]

    def walk(self) -> Iterator["Event"]:
        """This event, and all that are nested in it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def _lines(self, depth: int | None) -> Iterator[str]:
        if self.kind == "op":
            yield f"{self.name}({self.detail})"
        elif self.kind == "kernel":
            yield f"[{self.name}] {self.detail}".rstrip()
        else:
            yield from f"{self.kind}: {self.name}".splitlines()
        for child in self.children:
            inner = depth - 1 if depth is not None and child.kind == "op" else depth
            if inner is None or inner > 0:
                yield from (f"  {line}" for line in child._lines(inner))

    def __str__(self) -> str:
        return "\n".join(self._lines(None))


@dataclass
class Trace:
    """What `trace()` recorded. It is filled when the block ends."""

    events: list[Event] = field(default_factory=list)

    def find(self, name: object) -> list[Event]:
        """The calls of an op at any depth: "aten::add.Tensor", "aten::add", or the op itself."""
        name = spelled(own_op_or(name))
        everything = (event for root in self.events for event in root.walk())
        ops = (event for event in everything if event.kind == "op")
        return [e for e in ops if name in (e.name, f"{e.name}.default", e.name.split(".")[0])]

    def format(self, depth: int | None = None) -> str:
        """The listing, down to ops that are nested `depth` deep."""
        return "\n".join(line for event in self.events for line in event._lines(depth))

    def __str__(self) -> str:
        return self.format()


def _name_handlers(tensors: list[torch.Tensor]) -> str:
    handlers = [*dispatcher.active_modes()[-1:], *filter(dispatcher.handles_dispatch, tensors)]
    return f"{type(handlers[0]).__name__}.__torch_dispatch__" if handlers else ""


def _assemble(records: list[tuple[str, str, bytes, int]]) -> list[Event]:
    table = functools.cache(dispatcher.computed_table)
    root = Event("", "")
    # For each record: the event that takes its children, and the op that it belongs to.
    owners = {-1: (root, "")}
    for index, (kind, name, detail, parent) in enumerate(records):
        holder, op = owners.get(parent, owners[-1])
        event = Event(kind, name, detail.decode(errors="replace"))
        if kind == "kernel" and name in _PLUMBING:
            owners[index] = holder, op
            continue
        if kind == "kernel" and not event.detail:
            served_by = table(op).get(name, (name, ""))[0]
            if served_by == dispatcher.CATCH_ALL:
                event.detail = f"decomposes ({served_by})"
            elif served_by not in (name, "Autograd"):
                event.detail = served_by
        holder.children.append(event)
        owners[index] = event, name if kind == "op" else op
    return root.children


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records the ops that this thread calls in a `with` block, and its backward passes.

    Print the `Trace` after the block. Each kernel is seen as it starts, so one that fails to
    redispatch shows as the last of its op.
    """
    result = Trace()
    _C.start_trace(_name_handlers)
    try:
        with noting_plans():
            yield result
    finally:
        result.events = _assemble(_C.stop_trace())
