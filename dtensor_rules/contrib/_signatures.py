"""Holds another library to the signatures that our rules were written for."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from dtensor_rules._errors import RuleError
from dtensor_rules.sharding.internals import kernel_and_signature

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Library:
    package: str  # as pip knows it
    tested: str  # version

    def find(self, path: str, parameters: str) -> Any:
        """The op `namespace::name`, or the function or Function class `module:name`.

        A parameter that is new could change what the kernel computes, so all must be as listed.
        """
        try:
            found: Any = path
            if "::" not in path:
                module, _, name = path.partition(":")
                found = getattr(importlib.import_module(module), name)
            kernel, signature = kernel_and_signature(found)
        except (ImportError, AttributeError, RuleError) as error:
            raise self._misfit(f"{path} cannot be loaded ({error})") from error
        if list(signature.parameters) != parameters.split():
            raise self._misfit(
                f"{path} takes ({', '.join(signature.parameters)}), "
                f"not ({', '.join(parameters.split())})"
            )
        return kernel if "::" in path else found

    def patch(self, owner: Any, name: str, parameters: str) -> Callable[[_Function], _Function]:
        """The decorated function takes the place of `owner.name`, and gets the original first."""
        original: Any = getattr(owner, name, None)
        if original is None or list(inspect.signature(original).parameters) != parameters.split():
            raise self._misfit(f"there is no {owner.__name__}.{name}({parameters})")

        def install(replacement: _Function) -> _Function:
            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            setattr(owner, name, patched)
            return replacement

        return install

    def _misfit(self, problem: str) -> ImportError:
        version = next((it.version for it in metadata.distributions(name=self.package)), None)
        if version is None:
            return ImportError(f"These rules need {self.package}. Install it with pip.")
        return ImportError(
            f"The rules of dtensor_rules do not fit {self.package} {version}: {problem}. "
            f"Install {self.package}=={self.tested}, which they are tested with."
        )
