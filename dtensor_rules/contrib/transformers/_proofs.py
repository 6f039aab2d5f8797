"""A proof that a module's method has a fused form, and the check that it still applies.

A proof rests on facts about the module's attributes (its eps, that its activation is SiLU) and on
pins: the functions and globals that were traced. Each call checks both, and runs the module's own
method if one has changed.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from dtensor_rules._compat.modules import call_hooks, own_attributes
from dtensor_rules.contrib.transformers import _hub
from dtensor_rules.contrib.transformers._functions import globals_of, package_of
from dtensor_rules.contrib.transformers._terms import NotFusable, Term, Trace, formula

Facts = tuple[tuple[str, Hashable], ...]
Run = Callable[..., Any]  # takes the module and the method's arguments

_CONSTANTS = (bool, int, float, str, type(None))
_SILU = (nn.SiLU.forward, type(ACT2FN["silu"]).forward)
_ABSENT = object()


def _only_silu(activation: nn.Module) -> bool:
    """Whether nothing is lost by calling SiLU in place of the activation."""
    if type(activation).forward not in _SILU or call_hooks(activation):
        return False
    return "forward" not in vars(activation) or _hub.is_kernel(activation.forward)


def _fact(value: Any) -> Hashable:
    """All that a trace can learn about an attribute."""
    if isinstance(value, Tensor):
        return ("vector",) if value.ndim == 1 else ("tensor",)
    if isinstance(value, nn.Module):
        return ("silu",) if _only_silu(value) else ("module",)
    if type(value) in _CONSTANTS or (type(value) is tuple and all(type(v) is int for v in value)):
        return ("constant", value)
    if value is F.silu:
        return ("silu",)
    return ("absent",) if value is _ABSENT else ("object",)


def facts_of(module: nn.Module) -> Facts:
    found = own_attributes(module).items()
    return tuple((name, _fact(value)) for name, value in found if name != _hub.PROOF)


class Evidence:
    """Collects what a proof about one method of a class rests on."""

    def __init__(self, cls: type, method: str, facts: Facts) -> None:
        self.cls, self.method, self.facts = cls, method, dict(facts)
        self.function = getattr(cls, method)
        self.reads: dict[str, Hashable] = {}
        self.methods = {method: self.function}
        self.pins: dict[tuple[Any, str], Any] = {}
        self._pinned: set[FunctionType] = set()

    def pin_globals(self, function: FunctionType) -> dict[str, Any]:
        found, owner = globals_of(function), _Globals(function.__globals__)
        self.pins.update({(owner, name): value for name, value in found.items()})
        return found

    def pin_code(self, value: Any) -> None:
        """Pins all that tracing `value` may reach, and refuses what could change unseen."""
        if _hub.is_marked_function(value):
            value = type(value).forward
        if not isinstance(value, FunctionType):
            if not (type(value) in _CONSTANTS or _is_library(value)):
                raise NotFusable(f"it uses a {type(value).__name__} from outside the module")
        elif value not in self._pinned:
            self._pinned.add(value)
            reached = [cell.cell_contents for cell in value.__closure__ or ()]
            if package_of(value) in ("torch", "kernels"):
                reached = [item for item in reached if isinstance(item, FunctionType)]
            elif package_of(value) != "transformers" and any(
                type(v) in _CONSTANTS for v in reached
            ):
                raise NotFusable("it uses a variable of an enclosing function")
            else:
                reached += self.pin_globals(value).values()
            for item in reached:
                self.pin_code(item)

    def _pin_method(self, name: str) -> None:
        for base in self.cls.__mro__:  # super() reaches them all
            if name in vars(base) and base is not nn.Module:
                self.pins[base, name] = getattr(base, name)
                self.pin_code(getattr(base, name))

    def call(self, trace: Trace) -> Term:
        """The method's result for one tensor, whose formula is "x"."""
        if len(inspect.signature(self.function).parameters) != 2:
            raise NotFusable("it takes more than one argument")
        self._pin_method(self.method)
        x = trace.term("x", trace.input_dtype)
        result = trace.call(self.function, _Self(self, trace), x)
        return result if type(result) is Term else trace.refuse("its result is not one tensor")

    def read(self, name: str, owner: "_Self", trace: Trace) -> Any:
        inherited = inspect.getattr_static(self.cls, name, _ABSENT)
        if name not in self.facts and isinstance(inherited, FunctionType):
            self.methods[name] = inherited
            self._pin_method(name)
            return MethodType(inherited, owner)
        fact: Any = self.reads.setdefault(name, self.facts.get(name, _fact(inherited)))
        if fact[0] == "constant":
            return fact[1]
        if fact[0] == "vector":
            return trace.term(("vector", name), trace.other_dtype)
        if fact[0] == "silu":
            return F.silu
        if fact[0] == "module":
            return _Submodule(name, trace)
        if fact[0] == "absent":
            raise AttributeError(name)
        trace.refuse(f"its {name} is no number, vector or module")


def _is_library(value: Any) -> bool:
    """Other modules and classes may hold settings, or draw random numbers."""
    if isinstance(value, type) and issubclass(value, nn.Module):  # as for super()
        return True
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_code = isinstance(value, ModuleType | type) or inspect.isbuiltin(value)
    return is_code and str(name).partition(".")[0] in ("torch", "math")


class _Globals:
    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


class _Self:
    """Stands for the module in a trace."""

    def __init__(self, evidence: Evidence, trace: Trace) -> None:
        object.__setattr__(self, "state", (evidence, trace))

    def __getattribute__(self, name: str) -> Any:
        evidence, trace = object.__getattribute__(self, "state")
        return evidence.cls if name == "__class__" else evidence.read(name, self, trace)

    def __setattr__(self, name: str, value: object) -> None:
        object.__getattribute__(self, "state")[1].refuse(f"it sets its {name}")


class _Submodule:
    """Stands for a submodule, which may compute anything, and be exchanged later."""

    def __init__(self, name: str, trace: Trace) -> None:
        self._name, self._trace = name, trace

    def __call__(self, x: Term) -> Term:
        self._trace.calls.append((self._name, formula(x), x.dtype))
        return self._trace.term(("call", len(self._trace.calls) - 1), self._trace.other_dtype)

    def __getattr__(self, name: str) -> NoReturn:
        self._trace.refuse(f"it uses {self._name}.{name}")


@dataclass(frozen=True)
class Kind:
    """One kind of part. Marks and names nominate a module, and only `prove` decides."""

    name: str
    method: str
    nominates: Callable[[nn.Module], bool]
    prove: Callable[[Evidence], tuple[str, Run]]  # the op's name and the fused method


class Proof:
    def __init__(self, kind: Kind, cls: type, facts: Facts) -> None:
        self.kind, self.cls, self.facts = kind, cls, facts
        self.method = kind.method
        evidence = Evidence(cls, kind.method, facts)
        self.op: str | None = None
        self.reason: str | None = None
        try:
            self.op, self.run = kind.prove(evidence)
        except NotFusable as refusal:
            self.reason = str(refusal)
        self.reads, self.methods = tuple(evidence.reads.items()), tuple(evidence.methods.items())
        self.pins = tuple((owner, name, value) for (owner, name), value in evidence.pins.items())

    def change(self, module: nn.Module) -> str | None:
        """The name of something that is no longer as the proof found it."""
        for name, fact in self.reads:
            if _fact(getattr(module, name, _ABSENT)) != fact:
                return name
        for name, function in self.methods:
            shadowed = name != self.method and name in vars(module)
            if shadowed or getattr(type(module), name) is not function:
                return name
        for owner, name, value in self.pins:
            if getattr(owner, name) is not value:
                return name
        return None

    def __deepcopy__(self, memo: object) -> "Proof":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.kind, self.cls, self.facts)


def _unpickle(kind: Kind, cls: type, facts: Facts) -> Proof:
    """The process that loads a model may have other code for its classes."""
    _hub.keep_out_of(cls)
    return Proof(kind, cls, facts)


def fused_method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A fused method answers NotImplemented to arguments that its op does not take."""
    proof = getattr(module, _hub.PROOF)
    if proof.op is not None and proof.change(module) is None:
        result = proof.run(module, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return getattr(type(module), proof.method)(module, *args, **kwargs)


def _named(words: tuple[str, ...], module: nn.Module) -> bool:
    names = [cls.__name__ for cls in type(module).__mro__] + [_hub.mark(module)]
    return any(word in name.lower() for name in names for word in words)


def named(*words: str) -> Callable[[nn.Module], bool]:
    """Nominates the modules whose mark, class or base class has one of these words."""
    return partial(_named, words)
