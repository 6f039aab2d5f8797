"""Where a kernel comes from, so that a file of rules can import it."""

import importlib
import keyword
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from dtensor_rules._compat import dispatcher, functions
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import resolve_op
from dtensor_rules.checking.survey._calls import RecordedKernel


@dataclass(frozen=True)
class Origin:
    """`module` is empty for torch's own ops. Unless `importable`, it takes `defined_in`."""

    module: str = ""
    importable: bool = True
    qualified_name: str = ""  # of a class


def _script_name() -> str:
    """The name under which another program would import the running script."""
    main = sys.modules["__main__"]
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    return str(spec.name) if spec else Path(file).stem if file else "__main__"


def _can_be_imported(name: str) -> bool:
    words = name.split(".")
    spelled = all(word.isidentifier() and not keyword.iskeyword(word) for word in words)
    return spelled and name != "__main__" and name in sys.modules


def _class_in(module: ModuleType | None, qualified_name: str) -> Any:
    found: Any = module
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _defining_module(kernel: RecordedKernel, others: Iterable[RecordedKernel]) -> str:
    op = kernel.op
    assert op is not None
    places = [
        dispatcher.custom_op_source(op, "debug"),
        *dispatcher.registrations(op.name()).values(),
    ]
    by_file = {
        getattr(module, "__dict__", {}).get("__file__"): name
        for name, module in reversed(list(sys.modules.items()))
    }
    for file in (place.rpartition(":")[0] for place in places if place):
        if (name := by_file.get(file)) and name.partition(".")[0] not in ("torch", "dtensor_rules"):
            return name
    if op.namespace in sys.modules:
        return str(op.namespace)
    # Compiled code has defined it. Whoever first called an op of that library has loaded it.
    return next(it.caller for it in others if it.op and it.op.namespace == op.namespace)


def origin_of(kernel: RecordedKernel, others: Iterable[RecordedKernel]) -> Origin:
    subject: Any = kernel.subject
    if kernel.op is not None and kernel.op.namespace in ("aten", "prims"):
        return Origin()
    module = _defining_module(kernel, others) if kernel.op else subject.__module__
    name = "" if kernel.op else subject.__qualname__
    importable = _can_be_imported(module)
    if kernel.op is None:
        importable = importable and _class_in(sys.modules[module], name) is subject
    is_script = sys.modules.get(module) is sys.modules["__main__"]
    return Origin(_script_name() if is_script else module, importable and not is_script, name)


def _look_up(module: str, name: str) -> Any:
    if "::" in name:
        return resolve_op(name) if name in dispatcher.op_names() else None
    homes = (module, "__main__") if module == _script_name() else (module,)
    classes = [it for it in functions.all_classes() if it.__qualname__ == name]
    # Of several, the latest is the one in use.
    return next((it for it in reversed(classes) if it.__module__ in homes), None)


def defined_in(module: str, name: str) -> Any:
    """The op or the ``autograd.Function`` class that a module defines, also if it is the script.

    The file that ``survey`` writes uses this where an import would run the script a second time,
    or cannot reach the class. ``name`` is that of an op, or the ``__qualname__`` of a class.
    """
    found = _look_up(module, name)
    if found is None and module != _script_name():
        importlib.import_module(module)
        found = _look_up(module, name)
    if found is None:
        raise RuleError(
            f"{module} has not defined {name} yet. Import the rules below its definition, or move "
            "that to a module of its own and survey again."
        )
    return found
