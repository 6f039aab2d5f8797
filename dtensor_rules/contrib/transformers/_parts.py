"""Finds the modules of a model that may have a fused form."""

from collections.abc import Callable, Iterator
from functools import cache

from torch import nn

from dtensor_rules.contrib.transformers import _hub
from dtensor_rules.contrib.transformers._loss import LAYOUT_ONLY, LOSS
from dtensor_rules.contrib.transformers._mlp import EXPERTS, MLP
from dtensor_rules.contrib.transformers._norm import NORM
from dtensor_rules.contrib.transformers._proofs import Proof, facts_of, fused_method
from dtensor_rules.contrib.transformers._rope import ROPE

_KINDS = (LOSS, ROPE, EXPERTS, MLP, NORM)


def candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, Proof]]:
    """Each with its name, and a proof or the reason that there is none."""
    # The cache lasts for this walk only, as the classes may be patched afterwards.
    prove: Callable[..., Proof] = cache(Proof)
    for name, module in model.named_modules():
        kind = next((kind for kind in _KINDS if kind.nominates(module)), None)
        if kind is not None:
            facts = () if kind in (LOSS, ROPE) else facts_of(module)  # these trace no attribute
            yield name, module, prove(kind, type(module), facts)


def slot(module: nn.Module, method: str) -> str:
    """The attribute through which calls reach the module's own computation."""
    # accelerate's hooks, which device_map installs, wrap the forward that they keep here.
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


def replacement(module: nn.Module, method: str) -> object | None:
    """What someone else has put in the place of the method, on this instance."""
    present = getattr(module, slot(module, method))
    function = getattr(present, "__func__", None) or getattr(present, "func", None)
    known = function in (getattr(type(module), method), fused_method) or _hub.is_kernel(present)
    return None if known else present


def is_parallel_style(forward: object) -> bool:
    return (getattr(forward, "__module__", "") or "").startswith(LAYOUT_ONLY)
