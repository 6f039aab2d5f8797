"""Writes the rules that a survey has found as a Python file."""

import ast
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.survey._origins import Origin
from dtensor_rules.checking.survey._report import (
    LINE_WIDTH,
    SurveyedKernel,
    literals,
    quoted,
    wrapped,
)

_TITLE = "Sharding rules found by dtensor_rules.survey"
_HEADER = f'''"""{_TITLE}. Importing this file registers them.

Experiments are evidence and not proof, so read what each rule rests on.
"""
'''
_OURS = "import dtensor_rules as dr"


def _call(function: str, *arguments: str) -> list[str]:
    line = f"{function}({', '.join(arguments)})"
    return (
        [line]
        if len(line) <= LINE_WIDTH
        else [f"{function}(", *(f"    {a}," for a in arguments), ")"]
    )


def _comments(kernel: SurveyedKernel) -> list[str]:
    texts = [f"{kernel.headline}.", *(f"Called {line}." for line in kernel.call_lines())]
    if kernel.findings:
        texts.append(f"The doctor has found: {', '.join(it.code for it in kernel.findings)}.")
    return [
        f"# {line}" for text in (*texts, *kernel.basis) for line in wrapped(text, LINE_WIDTH - 2)
    ]


class _Writer:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.imports = {_OURS: ""}  # each with its comment
        self.sections: list[list[str]] = []
        self._taken = {*taken, "dr", "torch", "dtensor_rules", "getattr", "repr"}

    def _fresh(self, wish: str) -> str:
        stem = name = re.sub(r"\W", "_", wish)
        number = 1
        while name in self._taken:
            name = f"{stem}_{(number := number + 1)}"
        self._taken.add(name)
        return name

    def _subject(self, kernel: SurveyedKernel, origin: Origin) -> str:
        """An expression for the kernel, and the import that it needs."""
        if not origin.importable:
            name = origin.qualified_name or kernel.name
            return f"dr.defined_in({quoted(origin.module)}, {quoted(name)})"
        if not origin.qualified_name:
            if origin.module:
                self.imports[f"import {origin.module}"] = "  # noqa: F401"
                self._taken.add(origin.module.partition(".")[0])
            return quoted(kernel.name)
        outer, dot, inner = origin.qualified_name.partition(".")
        name = self._fresh(outer)
        self.imports[f"from {origin.module} import {outer}{f' as {name}' * (name != outer)}"] = ""
        return name + dot + inner

    def add(self, kernel: SurveyedKernel, origin: Origin) -> None:
        lines, rule = _comments(kernel), kernel.rule
        self.sections.append(lines)
        if kernel.module:
            self.imports[f"import {kernel.module}"] = "  # noqa: F401"
            lines.append(f"# Importing {kernel.module} registers it.")
            return
        assert rule is not None
        subject = self._subject(kernel, origin)
        given = "\n    ".join(literals(rule.default, LINE_WIDTH - 5))
        mutates = [f"mutates=[{', '.join(map(quoted, kernel.mutates))}]"] * bool(kernel.mutates)
        if rule.branches:
            short = origin.qualified_name.rpartition(".")[2] or kernel.name.partition("::")[2]
            given = self._fresh(f"{re.sub('(?<=[a-z0-9])(?=[A-Z])', '_', short).lower()}_rule")
            lines += [*rule.function(given), "", ""]
        if any(
            "torch." in text for text in (kernel.unless or "", *(it for it, _ in rule.branches))
        ):
            self.imports["import torch"] = ""
        if kernel.repairs:
            lines += _call("dr.repair", subject, *mutates)
        options = (
            mutates if origin.qualified_name else [f"unless={kernel.unless}"] * bool(kernel.unless)
        )
        lines += _call(
            "dr.register", subject, given, *options, *["on_shards=True"] * kernel.on_shards
        )

    def import_lines(self, present: str = "") -> list[str]:
        def place(line: str) -> tuple[bool, bool, str]:
            return "dtensor_rules" not in line and line != "import torch", line[0] == "f", line

        lines = [
            it for it in self.imports if not re.search(rf"(?m)^{re.escape(it)}\s*(#|$)", present)
        ]
        return [line + self.imports[line] for line in sorted(lines, key=place)]

    def body(self) -> str:
        return "".join("\n\n" + "\n".join(section) + "\n" for section in self.sections)


Entries = Sequence[tuple[SurveyedKernel, Origin]]


def _written(entries: Entries, taken: Iterable[str] = ()) -> _Writer:
    writer = _Writer(taken)
    for kernel, origin in entries:
        writer.add(kernel, origin)
    return writer


def source(entries: Entries) -> str:
    if not entries:
        return _HEADER
    writer = _written(entries)
    return "\n".join([_HEADER, *writer.import_lines(), ""]) + writer.body()


def _extended(text: str, entries: Entries) -> str:
    tree = ast.parse(text)
    names = [
        getattr(node, "id", None) or getattr(node, "asname", None) or getattr(node, "name", "")
        for node in ast.walk(tree)
    ]
    writer = _written(entries, map(str, names))
    # Modules of rules go ahead of the file's own rules, which take precedence.
    top = 0
    for node in tree.body:
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (is_text or isinstance(node, ast.Import | ast.ImportFrom)):
            break
        top = node.end_lineno or top
    lines = text.rstrip().split("\n")
    return "\n".join([*lines[:top], *writer.import_lines(text), *lines[top:], ""]) + writer.body()


def existing_rules(path: Path) -> str:
    """The text of the file that is to be written. Refuses one that holds anything else."""
    try:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {path.parent}")
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    except (OSError, UnicodeError) as error:
        raise ShardingError(f"survey cannot write to {path}: {error}. Name another file.") from None
    if text.strip() and _TITLE not in text:
        raise ShardingError(
            f"survey: {path} exists, and lacks the line {_TITLE!r} of a survey's file, so it was "
            "left as it is. Name another file."
        )
    return text


def _is_in_use(path: Path, text: str, kernels: Iterable[SurveyedKernel]) -> bool:
    """Whether this process has imported the file, or has a rule from it in some other way."""
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    imported = any(
        isinstance(it, str) and it.endswith(path.name) and Path(it).resolve() == path
        for it in files
    )
    ruled = (kernel.name for kernel in kernels if kernel.status in ("known", "wrong"))
    return imported or any(f"# {name} (" in text or quoted(name) in text for name in ruled)


def write(path: Path, found: Entries) -> None:
    path, entries = path.resolve(), [entry for entry in found if entry[0].is_new]
    text = existing_rules(path)
    if not (text.strip() and _is_in_use(path, text, (kernel for kernel, _ in found))):
        path.write_text(source(entries), encoding="utf-8")
    elif entries:
        path.write_text(_extended(text, entries), encoding="utf-8")
