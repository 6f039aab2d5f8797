"""A rule held against the signature that it is for."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from dtensor_rules import _C
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import suggest
from dtensor_rules.sharding._rule import Rule, RuleFunction, parsed
from dtensor_rules.sharding._signature import Parameter, Signature

UNLISTED = -1  # in the place of an index among the rule's results
_SYMBOL = re.compile(r"\b[su][0-9]+\b")
_FACTOR_ROLES = (_C.Role.factor, _C.Role.settled_factor)
# Their backward pass would need the transposed clause, so an op's autograd runs on the shards.
_POSITIONAL_CLAUSES = ("halo", "carry", "bounds", "index")
_RESULT_KINDS = {"tensors": _C.ResultKind.list}


@dataclass(frozen=True)
class IntArgument:
    """An int that the rule names, or an element of a list of ints."""

    label: str  # in the rule
    parameter: Parameter
    element: int | None = None
    factor: str = ""  # none after an @
    keyed: bool = True  # the plan depends on its value


class CheckedRule:
    """Raises RuleError where the rule and the signature disagree."""

    def __init__(self, text: str | Rule, signature: Signature, has_collective: bool) -> None:
        self._signature = signature
        try:
            self.rule = Rule(text)
            self.parsed = parsed(self.rule)
            self.parsed.require_known_sizes()
        except RuleError as error:
            raise RuleError(f"{signature.name}: {error}") from None
        self.parameters: dict[str, Parameter] = {}  # by the rule's name for each
        self.names: dict[str, str] = {}  # the other way round
        self.integers: list[IntArgument] = []
        self._mentions, self._clauses = self.parsed.mentions, self.parsed.clauses
        patterns = self.parsed.operands, self.parsed.results
        self.operands = [self._take_tensor(name, at) for name, at, _ in patterns[0]]
        for _, name, at in (dim for side in patterns for *_, dims in side for dim in dims):
            if name:
                self.integers.append(IntArgument(name, self._take_int(name, at, "@", None)))
        for mention in self._mentions:
            self._take_mention(mention)
        self.rewritten = [argument for argument in self.integers if argument.factor]
        self.keyed = [argument.parameter for argument in self.integers if argument.keyed]
        # The operands that a clause may want to be tensors.
        self.mentioned = [
            self.parameters[it.name] for it in self._mentions if it.role == _C.Role.operand
        ]
        self.zipped = self.has("zip")
        self.is_positional = any(map(self.has, _POSITIONAL_CLAUSES))
        # The tensors that hold positions along a factor.
        self.positions = [it for it in self._mentions if it.clause in ("bounds", "index")]
        # A carry passes its states and its flag, even if the caller leaves them out.
        self.carried = [
            it.name for it in self._mentions if it.clause == "carry" and it.role != _C.Role.factor
        ]

        self.combines = [combine for combine, *_ in patterns[1]]
        self.result_kinds = [_C.ResultKind.unknown] * len(self.combines)
        # For each of an op's results: the rule's, if it holds tensors, and whether it is a list.
        self.returns: list[tuple[int, bool]] = []
        self.whole_because = ""
        if signature.returns is not None:
            self._match_returns()
        self._check_collective(has_collective)

    def has(self, clause: str) -> bool:
        return clause in self._clauses

    def named(self, clause: str) -> set[str]:
        """The factors that a clause names, or the arguments as the signature names them."""
        return {
            mention.name if mention.role in _FACTOR_ROLES else self.parameters[mention.name].name
            for mention in self._mentions
            if mention.clause == clause
        }

    def _fail(self, at: int, problem: str, fix: str) -> NoReturn:
        raise RuleError(f"{self._signature.name}: {self.parsed.point_at(at, problem, fix)}")

    def _take(self, name: str, at: int) -> Parameter:
        parameter = self._signature.find(name)
        if parameter is None:
            self._fail(at, f"there is no argument {name}", _name_one(name, self._signature))
        if self.names.setdefault(parameter.name, name) != name:
            other = self.names[parameter.name]
            self._fail(at, f"{name} and {other} are the same argument", "Use one name for it.")
        self.parameters[name] = parameter
        return parameter

    def _take_tensor(self, name: str, at: int) -> Parameter:
        parameter = self._take(name, at)
        if parameter.kind not in ("tensor", "tensors", "unknown"):
            fix = "Leave it out. If it changes the rule, pass a function that returns the rule."
            self._fail(at, f"{name} is of type {parameter.type_text}, not a tensor", fix)
        return parameter

    def _take_int(self, name: str, at: int, use: str, element: int | None) -> Parameter:
        parameter = self._take(name, at)
        if parameter.kind not in ("int" if element is None else "ints", "unknown"):
            needed = (
                f"{use} needs an int" if element is None else f"[{element}] needs a list of ints"
            )
            fix = "Name an int argument, or pass a function that returns the rule."
            if parameter.kind == "ints" and use != "@":
                fix = f"Name one of its elements, as in {name}[0]."
            self._fail(at, f"{name} is of type {parameter.type_text}, but {needed}", fix)
        return parameter

    def _take_mention(self, mention: _C.Mention) -> None:
        if mention.role in (_C.Role.operand, _C.Role.tensor):
            self._take_tensor(mention.name, mention.at)
        elif mention.role == _C.Role.flag:
            parameter = self._take(mention.name, mention.at)
            if parameter.kind != "unknown" and parameter.type_text != "bool":
                problem = f"{mention.name} is of type {parameter.type_text}, not a bool"
                self._fail(mention.at, problem, "Name the flag that asks for the last state.")
            self.integers.append(IntArgument(mention.name, parameter))
        elif mention.role not in _FACTOR_ROLES:
            element, keyed = mention.element, mention.role == _C.Role.size
            parameter = self._take_int(mention.name, mention.at, mention.clause, element)
            self.integers.append(
                IntArgument(mention.label, parameter, element, mention.factor, keyed)
            )

    def _match_returns(self) -> None:
        """The rule lists either all that the op returns, or just the tensors."""
        returns = self._signature.returns or ()
        listed = list(range(len(returns)))
        if len(self.combines) != len(returns):
            listed = [i for i in listed if returns[i].kind in ("tensor", "tensors")]
        if len(self.combines) != len(listed):
            starts = [at for _, at, _ in self.parsed.results]
            self._fail(
                starts[len(returns)] if len(starts) > len(returns) else self.parsed.length,
                f"the op returns {_results(len(returns))}, but the rule has {len(starts)}",
                "Write one [...] after the arrow for each result; a list of tensors is one result.",
            )
        if self._clauses.get("carry", "").endswith(" else nothing"):
            at = next(it.at for it in self._mentions if it.role == _C.Role.flag)
            self._fail(at, "an op always returns all its results", "Remove `else nothing`.")
        self.result_kinds = [
            _RESULT_KINDS.get(returns[i].kind, _C.ResultKind.tensor) for i in listed
        ]
        for i, result in enumerate(returns):
            index = listed.index(i) if i in listed else UNLISTED
            holds_tensors = result.kind in ("tensor", "tensors")
            self.returns.append((index if holds_tensors else UNLISTED, result.kind == "tensors"))
            if not holds_tensors and (index == UNLISTED or self.combines[index] != "same"):
                self.whole_because = f"result {i} is not a tensor and may depend on the shard"

    def _check_collective(self, has_collective: bool) -> None:
        for mention in self._mentions:
            if mention.clause == "collective" and not has_collective:
                self._fail(
                    mention.at,
                    f"no function is given for when {mention.name} is split",
                    "Pass collective=fn, where fn(shard, *args) returns the finished results.",
                )


def _results(count: int) -> str:
    return f"{count} result" + ("" if count == 1 else "s")


def _name_one(name: str, signature: Signature) -> str:
    known = ", ".join(signature.parameters)
    by_position = "_0, _1, ... name them by position."
    return f"{suggest(name, signature.parameters)}The arguments are ({known}); {by_position}"


@dataclass(frozen=True)
class TensorFacts:
    """All that a rule function sees of a tensor: what every rank knows alike."""

    shape: torch.Size
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def _facts(value: Any, convert: Callable[[torch.SymInt], Any]) -> Any:
    """`convert` gets each size that torch.compile has left open."""
    if isinstance(value, list | tuple):
        items = [_facts(item, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), torch.dtype):
        return TensorFacts(torch.Size(_facts(value.shape, convert)), value.dtype)
    return convert(value) if isinstance(value, torch.SymInt) else value


class RuleSource:
    """A rule, or a function that picks one for each call."""

    def __init__(
        self, rule: str | Rule | RuleFunction, signature: Signature, has_collective: bool
    ) -> None:
        self._signature = signature
        self._check = functools.lru_cache(256)(
            functools.partial(CheckedRule, signature=signature, has_collective=has_collective)
        )
        self._picks: list[tuple[inspect.Parameter, Parameter]] = []
        self.given: Rule | RuleFunction
        if callable(rule):
            self.given = rule
            self._fixed = None
            self._picks = [(p, self._pick(p)) for p in inspect.signature(rule).parameters.values()]
            # Which arguments its rules put after @ or in size() shows only in calls.
            self.keyed = [parameter for _, parameter in self._picks]
        else:
            self._fixed = CheckedRule(rule, signature, has_collective)
            self.given = self._fixed.rule
            self.keyed = self._fixed.keyed
            if has_collective and not self._fixed.has("collective"):
                raise RuleError(
                    f"{signature.name}: collective= is given, but the rule never calls for it. "
                    "End the rule with '; collective v', where v is the factor that it handles."
                )

    def _pick(self, wanted: inspect.Parameter) -> Parameter:
        name = self._signature.name
        if wanted.kind in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD):
            raise RuleError(
                f"{name}: the rule function takes {wanted}. "
                "Name just the arguments that it needs, as in lambda dim, keepdim: ..."
            )
        found = self._signature.find(wanted.name)
        if found is not None:
            return found
        if wanted.default is not wanted.empty:
            return Parameter(wanted.name, default=wanted.default)
        raise RuleError(
            f"{name}: the rule function takes {wanted.name}, but there is no such argument. "
            + _name_one(wanted.name, self._signature)
        )

    def for_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CheckedRule:
        if self._fixed is not None:
            return self._fixed
        symbols: set[str] = set()

        def note(size: torch.SymInt) -> torch.SymInt:
            symbols.update(_SYMBOL.findall(str(size)))
            return size

        text = self.ask(args, kwargs, note)
        # An open size prints as a name, which would pass for a factor.
        if symbols and symbols.intersection(_SYMBOL.findall(str(text))):
            text = self.ask(args, kwargs, int)
        if not isinstance(text, str | Rule):
            raise RuleError(
                f"{self._signature.name}: the rule function returned {text!r}. "
                "It must return the text of a rule for every call."
            )
        return self._check(text)

    def ask(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        convert: Callable[[torch.SymInt], Any] = lambda size: size,
    ) -> object:
        """What the function returns for a call."""
        assert callable(self.given)
        values = {
            wanted.name: _facts(self._signature.value(parameter, args, kwargs), convert)
            for wanted, parameter in self._picks
        }
        leading = [values.pop(w.name) for w, _ in self._picks if w.kind is w.POSITIONAL_ONLY]
        return self.given(*leading, **values)
