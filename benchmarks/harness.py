"""Times contenders side by side, and holds what was measured."""

import dataclasses
import gc
import itertools
import re
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_UNITS = {
    "s": (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)),
    "B": (("MB", 1e6), ("kB", 1e3), ("B", 1.0)),
}


@dataclass(frozen=True)
class Settings:
    device: str
    # Small sizes and few rounds: this shows that the suite runs, and its figures mean nothing.
    quick: bool
    # Only cases whose name matches this regular expression.
    only: str = ""
    # Count the time that this process runs, which other work on the machine disturbs less.
    cpu_time: bool = False

    def wants(self, case: str) -> bool:
        return re.search(self.only, case) is not None


@dataclass(frozen=True)
class Figure:
    """Less is better. `spread` is half the interquartile range, as a share of the value."""

    value: float
    unit: str = "s"
    spread: float | None = None

    def __str__(self) -> str:
        units = _UNITS.get(self.unit, ((self.unit, 1.0),))
        name, size = next((unit for unit in units if self.value >= unit[1]), units[-1])
        scaled = self.value / size
        text = f"{scaled:.3g} {name}" if scaled < 1000 else f"{scaled:,.0f} {name}"
        return text if self.spread is None else f"{text} ±{self.spread:.0%}"


@dataclass(frozen=True)
class Row:
    """One case. `figures` has "ours" and the peers; `target` is the least `ratio` that will do."""

    case: str
    figures: Mapping[str, Figure]
    target: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The best peer's figure over ours."""
        peers = [figure.value for name, figure in self.figures.items() if name != "ours"]
        return min(peers) / self.figures["ours"].value if peers else None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Row":
        figures = {name: Figure(**figure) for name, figure in fields["figures"].items()}
        return Row(**{**fields, "figures": figures})


def cpu_seconds() -> float:
    """With the children that have ended, which is where `verify` and `infer` do their work."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _clock(settings: Settings) -> float:
    if settings.device == "cuda":
        torch.cuda.synchronize()
    return cpu_seconds() if settings.cpu_time else time.perf_counter()


def _time(settings: Settings, call: Callable[[], object], repeats: int) -> float:
    """Seconds per call. Among several ranks it is the slowest one's, so that all agree."""
    together = dist.is_initialized() and dist.get_backend() != "fake"
    if together:
        dist.barrier()
    start = _clock(settings)
    for _ in range(repeats):
        call()
    seconds = (_clock(settings) - start) / repeats
    if together:
        slowest = torch.tensor(seconds, device=settings.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        seconds = slowest.item()
    return seconds


def race(
    settings: Settings,
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 11,
    turn_seconds: float = 0.02,
) -> dict[str, Figure]:
    """The median time of each contender. They take turns, so that noise meets all alike.

    Check their results first: this does not look at them.
    """
    repeats = {}
    for name, call in contenders.items():
        once = _time(settings, call, 1)
        if once < 2:
            once = _time(settings, call, 1)
        repeats[name] = 1 if settings.quick else max(1, round(turn_seconds / once))
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    gc.disable()
    try:
        for turn in range(2 if settings.quick else rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                samples[name].append(_time(settings, contenders[name], repeats[name]))
    finally:
        gc.enable()
    return {name: summarise(values) for name, values in samples.items()}


def summarise(samples: list[float], unit: str = "s") -> Figure:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Figure(median, unit, (high - low) / 2 / median)


def peak_memory(settings: Settings, call: Callable[[], object]) -> Figure:
    """The most that torch's allocator holds during `call`, beyond what it held before."""
    if settings.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return Figure(torch.cuda.max_memory_allocated() - before, "B")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return Figure(max(itertools.accumulate(event.nbytes() for event in events)), "B")


def assert_close(found: list[torch.Tensor], expected: list[torch.Tensor], what: str) -> None:
    """Guards against timing a wrong result. The tests hold the tight tolerances."""
    for a, b in zip(found, expected, strict=True):
        tolerance = 0.05 if min(a.element_size(), b.element_size()) == 2 else 1e-3
        error = (a.double() - b.double()).norm().item()
        if not error <= tolerance * b.double().norm().item():
            raise AssertionError(f"{what}: results differ by {error:.3g}")
