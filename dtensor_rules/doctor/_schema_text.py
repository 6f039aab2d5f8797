"""Rewrites the text of schemas: C++ types into torch's, and what a schema fails to declare."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator

from dtensor_rules._compat.dispatcher import Schema, parse_schema, type_variables

_TYPES = {
    **dict.fromkeys(["long", "short", "unsigned", "size_t", "ssize_t"], "int"),
    **{f"{sign}int{bits}_t": "int" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["string", "string_view", "char"], "str"),
    **dict.fromkeys(["TensorList", "ITensorListRef", "variable_list"], "Tensor[]"),
    "double": "float",
    "Variable": "Tensor",
    "tensor": "Tensor",
    "Dtype": "ScalarType",
    "dtype": "ScalarType",
    "IntArrayRef": "int[]",
    "SymIntArrayRef": "SymInt[]",
    "OptionalIntArrayRef": "int[]?",
    "void": "()",
}
_VALUES = {"true": "True", "false": "False", "nullopt": "None", "{}": "None"}
_LISTS = ("vector", "ArrayRef", "List", "array", "list")


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|->|.", text, re.DOTALL):
        depth += (token in "([<{") - (token in ")]>}")
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def _type(text: str) -> str:
    text = re.sub(r"\bconst\b|\b\w*::|&|\*$", " ", text.strip()).strip()
    if template := re.fullmatch(r"([A-Za-z]\w+)\s*(?:<(.*)>|\[(\D.*)\])", text, re.DOTALL):
        name, inner = template[1], list(map(_type, _split(template[2] or template[3])))
        if name in ("optional", "Optional"):
            return f"{inner[0]}?"
        if name in _LISTS:
            return f"{inner[0]}[]"
        if name in ("tuple", "pair", "Tuple"):
            return f"({', '.join(inner)})"
    text = re.sub(r"^(unsigned|long|short)(\s+(long|short|int))+\b", "int", text)
    return re.sub(r"^\w+", lambda word: _TYPES.get(word[0], word[0]), text)


def _argument(text: str, position: int, aliases: Iterator[str]) -> str:
    if text == "*":
        return text
    declaration, equals, default = (part.strip() for part in text.partition("="))
    named = re.fullmatch(r"(.*[\s&*>])(\w+)", declaration, re.DOTALL)
    if named and named[1].strip() != "const":
        cpp_type, name = named[1], named[2]
    else:
        cpp_type, name = declaration, f"arg{position}"
    kind = _type(cpp_type)
    if kind in ("Tensor", "Tensor?") and "&" in cpp_type and not re.search(r"\bconst\b", cpp_type):
        kind = kind.replace("Tensor", f"Tensor({next(aliases)}!)")
    default = re.sub(r"^\w+::", "", default)
    if kind.endswith("[]") and default.startswith("{"):
        default = f"[{default[1:-1]}]"
    default = re.sub(r"(?<=[\d.])f$", "", _VALUES.get(default, default))
    return f"{kind} {name}{equals}{default}"


def _free_aliases(schema: str) -> Iterator[str]:
    names = itertools.chain(string.ascii_lowercase, (f"a{i}" for i in itertools.count()))
    return (name for name in names if f"Tensor({name}" not in schema)


def is_valid(schema: str) -> bool:
    try:
        return not type_variables(parse_schema(schema))
    except (RuntimeError, IndexError):
        return False


def corrected(schema: str) -> str | None:
    """The schema in torch's notation, if the rewrite changes it and torch then accepts it."""
    parts = re.fullmatch(r"\s*([\w:.]+)\s*\((.*)\)\s*->(.*?);?\s*", schema, re.DOTALL)
    if parts:
        name, arguments, returns = parts.groups()
    elif parts := re.fullmatch(r"\s*(.*[\s&])?([\w:.]+)\s*\((.*)\);?\s*", schema, re.DOTALL):
        returns, name, arguments = parts[1] or "()", parts[2], parts[3]  # a C++ declaration
    else:
        return None
    aliases = _free_aliases(schema)
    inside = ", ".join(_argument(text, i, aliases) for i, text in enumerate(_split(arguments)))
    returns = returns.strip()
    if returns.startswith("(") and returns.endswith(")"):
        returns = f"({', '.join(map(_type, _split(returns[1:-1])))})"
    text = f"{name}({inside}) -> {_type(returns)}"
    return text if text != schema.strip() and is_valid(text) else None


def argument_texts(schema: Schema) -> list[str]:
    """As they are written, with the "*" before keyword-only ones."""
    after_name = str(schema).partition("(")[2]
    closings = (match.start() for match in re.finditer(r"\) -> ", after_name))
    count = len(schema.arguments) + any(argument.kwarg_only for argument in schema.arguments)
    # The last closing that leaves the right count, since a string default may hold one too.
    return [parts for end in closings if len(parts := _split(after_name[:end])) == count][-1]


def declaring_writes(schema: Schema, positions: Iterable[int]) -> str:
    """The schema, with the tensor arguments at these positions marked as written."""
    texts, whole = argument_texts(schema), str(schema)
    before = ", ".join(texts)
    places = [i for i, text in enumerate(texts) if text != "*"]
    aliases = _free_aliases(whole)
    for position in positions:
        if schema.arguments[position].alias_info is None:
            place = places[position]
            texts[place] = texts[place].replace("Tensor", f"Tensor({next(aliases)}!)", 1)
    return whole.replace(f"({before})", f"({', '.join(texts)})", 1)
