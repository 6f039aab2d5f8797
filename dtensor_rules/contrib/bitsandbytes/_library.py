"""What is taken from bitsandbytes, and how a function of it is replaced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from dtensor_rules.contrib._signatures import Library

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Patchable(Library):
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


BNB = _Patchable("bitsandbytes", "0.51.0")

# First, since it imports the package, and so defines the ops.
_QuantState = BNB.find(
    "bitsandbytes.functional:QuantState",
    "absmax shape code blocksize quant_type dtype offset state2",
)
functional: Any = inspect.getmodule(_QuantState)
quantize_op = BNB.find("bitsandbytes::quantize_blockwise", "A code blocksize")
dequantize_op = BNB.find(
    "bitsandbytes::dequantize_blockwise.default", "A absmax code blocksize dtype"
)
