"""The public face of a parsed rule."""

from collections.abc import Callable

from dtensor_rules import _C
from dtensor_rules._errors import RuleError


class Rule:
    """A parsed rule. ``str(rule)`` is its canonical text, which parses back to an equal rule."""

    __slots__ = ("_parsed", "_text")

    def __init__(self, text: "str | Rule") -> None:
        if isinstance(text, Rule):
            self._parsed: _C.Rule = text._parsed
        elif isinstance(text, str):
            self._parsed = _C.Rule(text.encode(errors="backslashreplace"))
        else:
            raise RuleError(
                f"a rule is text, such as 'x[m k] -> [m k]', not {type(text).__name__}."
            )
        self._text = str(self._parsed)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Rule({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Rule) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[type["Rule"], tuple[str]]:
        return Rule, (self._text,)


RuleFunction = Callable[..., str | Rule]
RuleLike = str | Rule | RuleFunction


def parsed(rule: Rule) -> _C.Rule:
    return rule._parsed
