"""Finds the calls of aten ops that DTensor cannot run although it has a strategy for them."""

from collections.abc import Hashable

import torch

from dtensor_rules._compat import dispatcher, strategies
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.simulation import outside_modes, simulated_mesh, tree_map
from dtensor_rules.checking.child._experiments import autograd_runs
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.simulator._placing import as_dtensor
from dtensor_rules.checking.survey._calls import flags_of
from dtensor_rules.sharding.internals import REPLICATED, Args, Kwargs, kernel_and_signature

_CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
_BY_CHANNELS = "its handler fails on an input that is split by channels, as batch norm leaves it"
_MASKS = "its strategy takes a mask for a tensor of indices"


def _without_data(value: object) -> object:
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value


def lists_with_masks(sample: Sample) -> set[str]:
    """The lists of indices that hold a mask."""
    pairs = zip(sample.names, sample.tensors, strict=True)
    return {name for name, tensor in pairs if name == "indices" and tensor.dtype == torch.bool}


class StrategyProbe:
    """Asks DTensor about each form of a call once, with all its tensors replicated."""

    def __init__(self) -> None:
        self._refusals: dict[tuple[OpOverload, Hashable], str] = {}
        self.accepted: dict[OpOverload, list[Sample]] = {}  # on the meta device
        self._met_batch_norm = False
        # Without a GPU, a fake mode installs a stand-in for one. If autograd's engine started
        # after that, it would start a thread for it, and then refuse to run in forks.
        if not torch.accelerator.is_available():
            with torch.inference_mode(False):
                autograd_runs()
        dispatcher.allow_fake_modes_on_threads()

    def refusal(self, op: OpOverload, args: Args, kwargs: Kwargs) -> str:
        """For a call on plain tensors. Empty if DTensor can run it."""
        self._met_batch_norm = self._met_batch_norm or "batch_norm" in op.name()
        if op.name() in _CONVOLUTIONS:
            return _BY_CHANNELS if self._met_batch_norm else ""
        key = op, flags_of([*args, *kwargs, *kwargs.values()])
        if key not in self._refusals:
            self._refusals[key] = self._ask(Sample(kernel_and_signature(op)[1], args, kwargs), op)
        return self._refusals[key]

    def _ask(self, sample: Sample, op: OpOverload) -> str:
        if lists_with_masks(sample):
            return _MASKS
        mesh = simulated_mesh(sample.device.type, (2,), 0)
        with torch.no_grad():
            with outside_modes():
                detached = [tensor.detach() for tensor in sample.tensors]
                outline = tree_map(_without_data, (sample.args, sample.kwargs))
            replicas = [
                as_dtensor(it, it.shape, REPLICATED, mesh) if it.device == sample.device else it
                for it in detached
            ]
            found = strategies.refusal(op, *sample.arguments(replicas))
        if not found:
            self.accepted.setdefault(op, []).append(Sample(sample.signature, *outline))
        return found and f"its strategy raises {found}"
