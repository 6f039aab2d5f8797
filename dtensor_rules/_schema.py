"""Finds the overload that users mean, however they spell it."""

import difflib
import re
from collections.abc import Iterable
from types import FunctionType

import torch

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload, OpOverloadPacket
from dtensor_rules._errors import RuleError

_NAME = re.compile(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.(\w+))?", re.ASCII)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, followed by a space, that names the nearest of `known`; or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}? " if nearest else ""


def is_op(value: object) -> bool:
    return isinstance(value, str | OpOverload | OpOverloadPacket | torch.library.CustomOpDef)


def own_op_or(value: object) -> object:
    """The name of the op behind a function of `dtensor_rules.ops`. Any other value as it is."""
    if isinstance(value, FunctionType) and str(value.__module__).startswith("dtensor_rules.ops."):
        return f"dtensor_rules::{value.__name__}"
    return value


def _by_name(text: str) -> OpOverload | OpOverloadPacket:
    match = _NAME.fullmatch(text.strip())
    if match is None:
        raise RuleError(f"{text!r} is not the name of an op. Write namespace::name[.overload].")
    namespace, name, overload = match.groups()
    found = getattr(getattr(torch.ops, namespace, None), name, None)
    if isinstance(found, OpOverloadPacket):
        if overload is None:
            return found
        if overload in found.overloads():
            op: OpOverload = getattr(found, overload)
            return op
    wanted = f"{namespace}::{name}" + (f".{overload}" if overload else "")
    known = operators.op_names()
    neighbours = [other for other in known if other.startswith(f"{namespace}::")]
    raise RuleError(
        f"there is no op {wanted}. {suggest(wanted, neighbours or known)}"
        "Import the module, or load the library, that defines it first."
    )


def resolve_op(op: object) -> OpOverload:
    """Takes a name, an overload, a packet with one overload, or a `torch.library.custom_op`."""
    named = isinstance(op, str)
    if isinstance(op, str):
        op = _by_name(op)
    if isinstance(op, torch.library.CustomOpDef):
        return operators.overload_of(op)
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        # In the dispatcher's spelling, a name without an overload is the default one.
        if len(overloads) != 1 and not (named and "default" in overloads):
            choices = ", ".join(f"{op}.{overload}" for overload in overloads)
            raise RuleError(f"{op} has several overloads. Name one of them: {choices}.")
        op = getattr(op, overloads[0] if len(overloads) == 1 else "default")
    if not isinstance(op, OpOverload):
        fix = "For a function, use dtensor_rules.wrap." if callable(op) else "Pass one of those."
        raise RuleError(f"{op!r} is not an op, its name, or a torch.library.custom_op. {fix}")
    return op


def spelled(op: object) -> str:
    """namespace::name, and the overload if `op` names one. The op need not exist."""
    text = str(op if isinstance(op, str | OpOverloadPacket) else resolve_op(op))
    match = _NAME.fullmatch(text.strip())
    return f"{match[1]}::{'.'.join(filter(None, match.groups()[1:]))}" if match else text
