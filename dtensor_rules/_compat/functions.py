"""Sees the calls of every `autograd.Function` class, also through aliases of its `apply`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import FunctionMeta

# Takes the class, the arguments of its `apply`, and what runs its forward.
Around = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
_ABSENT = object()


def all_classes(base: Any = torch.autograd.Function) -> list[Any]:
    """Bases come before their subclasses."""
    found = (it for cls in type.__subclasses__(base) for it in (cls, *all_classes(cls)))
    return list(dict.fromkeys(found))


def class_of_node(node: object) -> Any:
    """The class whose backward an autograd node runs, if any."""
    return getattr(node, "_forward_cls", None)


@contextlib.contextmanager
def around_every_forward(around: Around) -> Iterator[None]:
    """`apply` may be compiled and bound already, but each call of it looks `forward` up."""
    originals: dict[object, Callable[..., Any]] = {}

    def cover(cls: Any) -> None:
        own = vars(cls).get("forward", _ABSENT)
        forward = originals.get(cls.forward, cls.forward)

        @functools.wraps(forward)
        def covered(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(forward, *args, **kwargs)
            # `apply` switches forward-mode differentiation off. A direct call does not.
            if covered not in originals or torch._C._is_fwd_grad_enabled():
                return run()
            takes_ctx = cls.setup_context is torch.autograd.Function.setup_context
            return around(cls, args[takes_ctx:], kwargs, run)

        def restore() -> None:
            if vars(cls).get("forward") is held:
                delattr(cls, "forward") if own is _ABSENT else setattr(cls, "forward", own)

        originals[covered] = forward
        cls.forward = held = staticmethod(covered)
        stack.callback(restore)

    define: Any = FunctionMeta.__init__

    def define_covered(cls: Any, *args: Any, **kwargs: Any) -> None:
        define(cls, *args, **kwargs)
        cover(cls)

    with contextlib.ExitStack() as stack:
        stack.callback(originals.clear)
        for cls in all_classes():
            cover(cls)
        stack.enter_context(mock.patch.object(FunctionMeta, "__init__", define_covered))
        yield
