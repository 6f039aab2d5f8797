"""The undo handle of `repair` and `intercept`."""

from collections.abc import Callable

from dtensor_rules._compat.dispatcher import OpOverload


class Handle:
    """A change to `op` that lasts until `remove()`, or to the end of a `with` block.

    Dropping the handle does not undo it.
    """

    def __init__(self, op: OpOverload, undo: Callable[[], None]) -> None:
        self.op = op
        self._undo: Callable[[], None] | None = undo

    def remove(self) -> None:
        """Undoes the change. A second call does nothing."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Handle for {self.op.name()}{'' if self._undo else ', removed'}>"
