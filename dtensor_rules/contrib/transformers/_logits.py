"""Logits that are not computed until something other than the loss needs them.

The model's own forward runs, and gets a Logits from its head. So whatever it does between the head
and its result still happens: a step is either recorded for the fused loss, or runs on real logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from dtensor_rules._compat.modules import call_hooks

Step = tuple[str, float]


def _is_factor(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < float("inf")


def real(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(real(item) for item in value)
    return value.compute() if isinstance(value, Logits) else value


def _on_tensor(name: str) -> Callable[..., Any]:
    def method(self: "Logits", *args: Any) -> Any:
        return getattr(self.compute(), name)(*real(args))

    return method


class Logits:
    """`head(hidden)`, and then some steps: products and quotients with numbers, and one tanh."""

    def __init__(self, head: Any, hidden: Tensor, steps: tuple[Step, ...] = ()) -> None:
        self.head, self.hidden, self.steps = head, hidden, steps
        self.grad_enabled = torch.is_grad_enabled()
        self.tensor: Tensor | None = None
        self.in_loss = False

    def compute(self) -> Tensor:
        if self.tensor is None:
            with torch.set_grad_enabled(self.grad_enabled):
                tensor = self.head(self.hidden)
                for name, number in self.steps:
                    method = getattr(tensor, name)
                    tensor = method(number) if name in ("mul", "div") else method()
            self.tensor = tensor
        return self.tensor

    def scale_and_cap(self) -> tuple[float, float | None]:
        """The logits are `cap * tanh(scale * head(hidden) / cap)`, or those of the head, scaled."""
        # Gemma divides and multiplies by its cap, which must give a scale of exactly 1.
        times, over, before_tanh = 1.0, 1.0, None
        for name, number in self.steps:
            if name == "tanh":
                times, over, before_tanh = 1.0, 1.0, (times, over)
            elif name == "mul":
                times *= number
            elif name == "div":
                over *= number
        if before_tanh is None:
            return times / over, None
        return (before_tanh[0] * times) / (before_tanh[1] * over), times / over

    def _then(self, name: str, *numbers: Any) -> Any:
        second_tanh = name == "tanh" and any(step[0] == "tanh" for step in self.steps)
        # Logits that are computed may have been written to.
        if self.tensor is not None or second_tanh or not all(_is_factor(n) for n in numbers):
            return getattr(self.compute(), name)(*real(numbers))
        return Logits(self.head, self.hidden, (*self.steps, (name, numbers[0] if numbers else 1)))

    def __mul__(self, other: Any) -> Any:
        return self._then("mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then("div", other)

    def tanh(self) -> Any:
        return self._then("tanh")

    def contiguous(self) -> Any:
        return self._then("contiguous")

    @property
    def shape(self) -> torch.Size:
        if call_hooks(self.head) or "forward" in vars(self.head):  # a style may split or gather
            return self.compute().shape
        return torch.Size((*self.hidden.shape[:-1], self.head.weight.shape[0]))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        return func(*real(args), **{name: real(v) for name, v in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # libraries probe objects for their protocols
            raise AttributeError(name)
        return getattr(self.compute(), name)

    def float(self) -> Any:
        return self._then("float")


# Python looks for operators on the class.
for _name in "add radd sub rsub rtruediv neg pow matmul getitem setitem len lt le gt ge".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _on_tensor(f"__{_name}__"))


class _Head:
    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __call__(self, hidden: Tensor) -> Logits:
        return Logits(self._head, hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


class WithLazyHead:
    """A model as its forward sees it. The model is not changed, so other threads may use it."""

    def __init__(self, model: nn.Module, head: str) -> None:
        self._lazy_model, self._lazy_head = model, head

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._lazy_model, name)
        return _Head(value) if name == self._lazy_head else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_lazy_model", "_lazy_head"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._lazy_model, name, value)


def settled(output: Any) -> Any:
    """The model's output without the logits that only the loss took, and with all others real."""
    if not isinstance(output, ModelOutput):  # in a tuple, leaving one out would move the others
        return real(output)
    kept = {
        name: real(value)
        for name, value in output.items()
        if not (isinstance(value, Logits) and value.in_loss and value.tensor is None)
    }
    return type(output)(**kept)
