"""Keeps experiments from the caller's random state, and finds ops whose calls do not repeat."""

import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.oracle._comparison import Found, Judge
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.sharding.internals import strict

_REPEATS_IF_RANDOM = 6
_JITTER = 1e-2  # atomic adds stay below this, even where their terms cancel


def _generators(device: torch.device) -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to get and set the state of each random number generator that a kernel may use."""
    found: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (torch.get_rng_state, torch.set_rng_state),
        (random.getstate, random.setstate),
    ]
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state))
    if device.type != "cpu":
        own = torch.get_device_module(device)
        found.append((lambda: own.get_rng_state(device), lambda s: own.set_rng_state(s, device)))
    return found


@contextlib.contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    """Restores the random state, and hides the warnings that experiments cause."""
    with contextlib.ExitStack() as stack:
        for get, restore in _generators(device):
            stack.callback(restore, get())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(strict(False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield


def _random_state(device: torch.device) -> list[bytes]:
    states = [get() for get, _ in _generators(device)]
    flat = [item for s in states for item in (s if isinstance(s, tuple) else (s.numpy(),))]
    return [item.tobytes() if hasattr(item, "tobytes") else b"%d" % hash(item) for item in flat]


def draws_numbers(reference: Reference) -> bool:
    """Whether the call advances a default generator."""
    sample = reference.sample
    before = _random_state(sample.device)
    reference.again(sample.tensors)
    return _random_state(sample.device) != before


def require_repeatable(reference: Reference) -> None:
    sample = reference.sample
    before = _random_state(sample.device)
    outcome = reference.again(sample.tensors)
    draws = _random_state(sample.device) != before
    for _ in range(_REPEATS_IF_RANDOM if draws else 1):
        for label, expected in reference.outcome.items():
            judge = Judge(sample.tensors, 0.0 if draws else _JITTER)
            if not (text := judge.difference(Found(outcome.get(label)), expected)):
                continue
            cure = (
                "It draws random numbers: equal seeds would repeat values in every shard, and "
                "unequal seeds would make replicas differ. Add `random` to the rule."
                if draws
                else "It has a generator or a state of its own, or returns memory that it has not "
                "written. Pass such state as arguments, and initialise every result."
            )
            raise RuleViolation(
                f"{sample.signature.name}: two equal calls in one process differ. "
                f"The second time, {label} {text}.\n{cure}"
            )
        if draws:
            outcome = reference.again(sample.tensors)
