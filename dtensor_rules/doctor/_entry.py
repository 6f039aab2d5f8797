"""What the dispatcher holds for one op, and the table that shows it."""

import re
from dataclasses import dataclass

from dtensor_rules._compat import dispatcher, strategies
from dtensor_rules._compat.dispatcher import ALL_BACKENDS, CATCH_ALL, OpOverload
from dtensor_rules.doctor import _rules
from dtensor_rules.doctor._calls import holds_tensors, written_by
from dtensor_rules.doctor._repair import is_repaired

_ALWAYS_SHOWN = ("CPU", "CUDA")
_OTHER_BACKENDS = ("XPU", "MPS", "HPU", "XLA", "PrivateUse1")
_SUMMED_UP = re.compile(r"debug|Meta|Autograd.*|Composite.*")


@dataclass(frozen=True)
class Row:
    key: str
    served_by: str
    source: str


def _short(place: str) -> str:
    """Keeps the end of a long path. Python's registrations have no place of their own."""
    place = place.partition(", with the dtensor_rules rule ")[0]
    if place.startswith("/dev/null"):
        return "Python"
    if "RegisterOperators" in place:
        return "torch::RegisterOperators"
    parts = place.rpartition("site-packages/")[2].split("/")
    place = "/".join(parts)
    return place if len(parts) <= 4 else "/".join(["...", *parts[-3:]])


class Entry:
    def __init__(self, op: OpOverload) -> None:
        self.op, self.name = op, op.name()
        self.schema = dispatcher.schema_of(op)
        self.registered = dispatcher.registrations(self.name)
        self.table = dispatcher.computed_table(self.name)
        self.backends = [*_ALWAYS_SHOWN, *(k for k in _OTHER_BACKENDS if k in self.registered)]
        self.is_repaired = is_repaired(op)
        self._repair_place = self.registered.get(ALL_BACKENDS)
        self.has_catch_all = CATCH_ALL in self.registered
        self.has_fake = dispatcher.has_fake_kernel(op) and self.fake_source != "repair"
        self.takes_tensors = any(map(holds_tensors, self.schema.arguments))
        self.returns_tensors = any(map(holds_tensors, self.schema.returns))
        self.writes = written_by(self.schema)
        self.is_torchs = op.namespace in ("aten", "prims")

    @property
    def fake_source(self) -> str | None:
        return dispatcher.fake_kernel_source(self.op)

    def served_by(self, key: str) -> str:
        return self.table.get(key, ("", ""))[0]

    def place(self, key: str) -> str:
        return _short(dispatcher.custom_op_source(self.op, key) or self.registered.get(key, ""))

    @property
    def hidden_on(self) -> list[str]:
        """The backends on which the catch-all runs before __torch_dispatch__."""
        return [key for key in self.backends if self.served_by(f"Autograd{key}") == CATCH_ALL]

    @property
    def has_autograd(self) -> bool:
        """A fallthrough counts: it says that the op is left to its kernel's own ops."""
        keys = [key for key in self.registered if key.startswith("Autograd")]
        if self.is_repaired:
            return "Autograd" in keys
        return bool(keys) and not dispatcher.lacks_backward_formula(self.op)

    @property
    def has_any_kernel(self) -> bool:
        return any(not re.fullmatch(r"debug|Meta|Auto.*", key) for key in self.registered)

    def _row(self, label: str, key: str) -> Row:
        by, place = self.table.get(key, ("", ""))
        if self.is_repaired and by in (key, ALL_BACKENDS) and place == self._repair_place:
            return Row(label, "catch-all, repaired", self.place(CATCH_ALL))
        if by in ("", "fallback"):
            skipped = key in self.registered or (label == "Autograd" and label in self.registered)
            return Row(label, "fallthrough" if skipped else "none", "")
        if by == "Autograd" and dispatcher.lacks_backward_formula(self.op):
            return Row(label, "none", "")
        words = {CATCH_ALL: "catch-all", "Autograd": "kernel", key: "kernel"}
        words[ALL_BACKENDS] = "shared kernel"
        return Row(label, words.get(by, by), self.place(by) or _short(place))

    def rows(self) -> list[Row]:
        """In the order that a call meets them."""
        rows = [Row("schema", "", self.place("debug"))]
        rows += [self._row(key, key) for key in self.registered if key.startswith("Autocast")]
        autograd = [self._row("Autograd", f"Autograd{key}") for key in self.backends]
        if len(set(autograd)) > 1:
            autograd = [self._row(f"Autograd{key}", f"Autograd{key}") for key in self.backends]
        rows += dict.fromkeys(autograd)
        rows.append(self._dtensor_row())
        rows += [self._row(key, key) for key in self.backends]
        shown = {row.key for row in rows}
        others = [key for key in self.registered if key not in shown]
        if self.is_repaired:
            others = [key for key in others if "NestedTensor" not in key]
        rows += [self._row(key, key) for key in others if not _SUMMED_UP.fullmatch(key)]
        rows.append(self._fake_row())
        if dispatcher.has_effect(self.op):
            rows.append(Row("effect", "ordered", ""))
        return rows

    def _dtensor_row(self) -> Row:
        rule = _rules.rule_of(self.op)
        if rule is not None:
            return Row("DTensor", "rule", "a function" if callable(rule) else str(rule))
        if strategies.has_strategy(self.op):
            return Row("DTensor", "other handler", "")
        if not self.takes_tensors:
            return Row("DTensor", "not needed", "")
        return Row("DTensor", "not reached" if self.hidden_on == self.backends else "none", "")

    def _fake_row(self) -> Row:
        if self.has_catch_all and not self.is_repaired:
            return Row("Meta, fake", "catch-all", self.place(CATCH_ALL))
        if self.has_fake and self.fake_source:
            return Row("Meta, fake", "fake kernel", _short(self.fake_source))
        if not self.has_fake and "Meta" in self.registered:
            return Row("Meta, fake", "none", "")
        return self._row("Meta, fake", "Meta")

    def __str__(self) -> str:
        rows = self.rows()
        keys, kinds = (max(len(getattr(r, field)) for r in rows) for field in ("key", "served_by"))
        lines = [f"  {r.key:{keys}}  {r.served_by:{kinds}}  {r.source}".rstrip() for r in rows]
        return "\n".join([str(self.schema), *lines])
