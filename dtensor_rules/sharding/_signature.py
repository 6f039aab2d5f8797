"""The parameters and results of an op or a function, and where a call holds each argument."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload

Kind = Literal["tensor", "tensors", "int", "ints", "other", "unknown"]
REQUIRED = inspect.Parameter.empty

_SCHEMA_KINDS: dict[str, Kind] = {
    "Tensor": "tensor",
    "List[Tensor]": "tensors",
    "int": "int",
    "List[int]": "ints",
}
_ANNOTATED_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("float", "bool", "str"), "other"),
    "int": "int",
    "Tensor": "tensor",
    "torch.Tensor": "tensor",
}
_BY_POSITION = re.compile(r"_(0|[1-9][0-9]{0,3})")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind = "unknown"
    type_text: str = ""
    default: object = REQUIRED
    position: int | None = None  # None if it is keyword-only
    mutated: bool = False


@dataclass(frozen=True)
class Return:
    kind: Kind
    mutated_argument: str | None = None  # that the op returns here


class Signature:
    """`returns` is None for a function, whose results show only when it runs.

    `held` gives the keyword arguments that a module adds to each call.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        returns: Sequence[Return] | None = None,
        *,
        more_positions: bool = False,
        more_keywords: bool = False,
        held: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        self.held = held
        self.held_names = list(held()) if held else []
        self.name = name
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.positional = [p for p in parameters if p.position is not None]
        self.returns = returns
        self.mutated = frozenset(p.name for p in parameters if p.mutated)
        self.more_positions = more_positions
        self.more_keywords = more_keywords

    def find(self, name: str) -> Parameter | None:
        """The parameter that a rule means by `name`, which may be `_0`, `_1`, ..."""
        if name in self.parameters:
            return self.parameters[name]
        if match := _BY_POSITION.fullmatch(name):
            position = int(match[1])
            if position < len(self.positional):
                return self.positional[position]
            return Parameter(name, position=position) if self.more_positions else None
        return Parameter(name) if self.more_keywords and not (self.held and "." in name) else None

    def with_held(self, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        return {**(self.held() if self.held else {}), **(kwargs or {})}

    def name_of(self, key: int | str) -> str:
        """The name of the argument at a position, or of a keyword."""
        if isinstance(key, str):
            return key
        return self.positional[key].name if key < len(self.positional) else f"_{key}"

    @staticmethod
    def value(parameter: Parameter, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if parameter.position is not None and parameter.position < len(args):
            return args[parameter.position]
        value = kwargs.get(parameter.name, parameter.default)
        return None if value is REQUIRED else value

    def assign(
        self, parameter: Parameter, value: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        if parameter.position is not None and parameter.name not in kwargs:
            self._fill(parameter.position + 1, args, kwargs)
        if parameter.position is not None and parameter.position < len(args):
            args[parameter.position] = value
        else:
            kwargs[parameter.name] = value

    def complete(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Puts back the defaults that the dispatcher, or the caller, left out."""
        self._fill(len(self.positional), args, kwargs)
        for parameter in self.parameters.values():
            if parameter.position is None and parameter.default is not REQUIRED:
                kwargs.setdefault(parameter.name, parameter.default)

    def _fill(self, count: int, args: list[Any], kwargs: dict[str, Any]) -> None:
        for parameter in self.positional[len(args) : count]:
            value = kwargs.pop(parameter.name, parameter.default)
            if value is REQUIRED:
                return
            args.append(value)


def _type_text(argument: Any) -> str:
    return re.sub(r"Optional\[(.*?)\]", r"\1", str(argument.real_type))


def _writes(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _kind(argument: Any) -> Kind:
    return _SCHEMA_KINDS.get(_type_text(argument), "other")


def _return_of(result: Any, arguments: Sequence[Any]) -> Return:
    aliased = (
        argument.name
        for argument in arguments
        if _writes(result)
        and _writes(argument)
        and _kind(argument) == _kind(result)
        and argument.alias_info.before_set == result.alias_info.before_set
    )
    return Return(_kind(result), next(aliased, None))


def of_op(op: OpOverload) -> Signature:
    schema = operators.schema_of(op)
    parameters = [
        Parameter(
            argument.name,
            _kind(argument),
            _type_text(argument).replace("number", "Scalar"),
            operators.default_of(argument) if argument.has_default_value() else REQUIRED,
            None if argument.kwarg_only else position,
            _writes(argument),
        )
        for position, argument in enumerate(schema.arguments)
    ]
    returns = [_return_of(result, schema.arguments) for result in schema.returns]
    return Signature(op.name(), parameters, returns)


def _declared_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        takes_ctx = owner.setup_context is torch.autograd.Function.setup_context
        return list(inspect.signature(owner.forward).parameters.values())[takes_ctx:]
    return list(inspect.signature(function).parameters.values())


def _name(function: Callable[..., Any]) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):
        return f"{owner.__name__}.{function.__name__}"
    return getattr(function, "__name__", type(function).__name__)


def of_function(function: Callable[..., Any]) -> Signature:
    try:
        declared = _declared_parameters(function)
    except (TypeError, ValueError):  # compiled functions seldom tell
        return Signature(_name(function), [], more_positions=True, more_keywords=True)
    parameters = []
    for position, found in enumerate(declared):
        if found.kind not in (found.VAR_POSITIONAL, found.VAR_KEYWORD):
            annotation = found.annotation
            text = annotation.__name__ if type(annotation) is type else str(annotation)
            text = "Tensor" if annotation is torch.Tensor else text.removesuffix(" | None")
            parameters.append(
                Parameter(
                    found.name,
                    _ANNOTATED_KINDS.get(text, "unknown"),
                    text,
                    found.default,
                    None if found.kind is found.KEYWORD_ONLY else position,
                )
            )
    kinds = {found.kind for found in declared}
    return Signature(
        _name(function),
        parameters,
        more_positions=inspect.Parameter.VAR_POSITIONAL in kinds,
        more_keywords=inspect.Parameter.VAR_KEYWORD in kinds,
    )
