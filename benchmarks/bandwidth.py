"""Each op in bfloat16 under a CUDA graph, at sizes that leave L2, as a share of copy bandwidth."""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.gpu_peers import OVERWRITE, PEERS, WAIT_FOR_THE_GPU
from benchmarks.harness import Figure, Row, Settings, assert_close, race
from benchmarks.kernels import training_step
from tests.op_comparison import as_list
from tests.op_table import BY_NAME, Op

DTYPE = torch.bfloat16
TARGET_SHARE = 0.9
# Compiling the peers takes most of the time. Cases that start later than this go without them.
PEER_SECONDS = 7 * 60
# Eager needs about this many times the memory of its input.
HEADROOM = 18
HIDDEN = 4096

Step = Callable[[], list[torch.Tensor]]


@dataclass(frozen=True)
class Family:
    """An op, and the rows and width of its logits or its first argument in each case."""

    name: str
    # The least that forward must read and write, in multiples of that. Zero for a matrix product.
    traffic: float
    sizes: tuple[tuple[int, int], ...]


_MODEL, _ODD_MODEL, _LONGEST = (32768, 4096), (32768, 4099), (8192, 262144)
_GPT2, _LLAMA3 = (8192, 50257), (8192, 128256)
FAMILIES = (
    # The first case is a norm of 32 heads for each of 32k tokens.
    Family(
        "rms_norm", 2, ((2**20, 128), _MODEL, _ODD_MODEL, (16384, 16384), (8192, 65536), _LONGEST)
    ),
    Family("softmax", 2, ((32768, 1024), _MODEL, _GPT2, _LLAMA3, _LONGEST)),
    Family("cross_entropy", 1, ((16384, 32000), _GPT2, _LONGEST)),
    Family("token_log_probs", 1, (_GPT2, _LLAMA3)),
    Family("linear_cross_entropy", 0, (_LLAMA3,)),
    Family("linear_token_log_probs", 0, (_LLAMA3,)),
    Family("add_rms_norm", 4, (_MODEL,)),
    Family("log_softmax", 2, (_LLAMA3,)),
    Family("swiglu", 3, ((16384, 14336),)),
    Family("rope", 2, (_MODEL,)),
    Family("add", 3, (_MODEL,)),
)


def _operands(settings: Settings, name: str, rows: int, width: int) -> list[torch.Tensor]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPE, device=settings.device)

    target = torch.randint(width, (rows,), device=settings.device)
    if name.startswith("linear_"):
        hidden = 16 if settings.quick else HIDDEN
        return [draw(rows, hidden), draw(width, hidden) / hidden**0.5, target]
    if name == "rope":
        head = math.gcd(width, 128)
        return [draw(rows, width // head, head), draw(rows, 1, head // 2), draw(rows, 1, head // 2)]
    if name in ("cross_entropy", "token_log_probs"):
        return [draw(rows, width), target]
    matrices = [draw(rows, width) for _ in range(2 if name.startswith(("add", "swiglu")) else 1)]
    return [*matrices, draw(width)] if name.endswith("rms_norm") else matrices


def _some_rows(results: list[torch.Tensor]) -> list[torch.Tensor]:
    rows = [torch.atleast_1d(result.detach()) for result in results]
    return [torch.cat([it[:: max(1, len(it) // 256)], it[-1:]]) for it in rows]


def _measure(
    settings: Settings, step: Step, capture: bool = True
) -> tuple[Figure, list[torch.Tensor]]:
    """The time of a step, and some rows of what the timed code gives.

    Contenders do not take turns, since the memory of all their graphs would not fit.
    """
    call: Callable[[], object] = step
    results = step()
    if capture and settings.device == "cuda":
        del results
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = step()
        call = graph.replay
    return race(settings, {"step": call}, rounds=5)["step"], _some_rows(results)


def _copy_seconds(settings: Settings, elements: float) -> float:
    """Of a copy that reads and writes so many in all. Past 1 GB each way, time grows in step."""
    source = torch.ones(min(int(elements / 2), 2**29), dtype=DTYPE, device=settings.device)
    sink = torch.empty_like(source)
    figure, _ = _measure(settings, lambda: [sink.copy_(source)])
    return figure.value * elements / (2 * source.numel())


def _step(op: Op, function: Callable[..., Any], tensors: list[torch.Tensor], both: bool) -> Step:
    step = training_step(op, function, tensors, {})
    # The tensors now require gradients, so forward saves what it would in training.
    return step if both else lambda: as_list(function(*tensors))


def _on_copies(function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    return function(*(tensor.clone() for tensor in tensors))


def _contenders(settings: Settings, op: Op, with_peers: bool) -> dict[str, Callable[..., Any]]:
    functions = {"ours": op.function, "eager": op.peer}
    if with_peers:
        torch.compiler.reset()
        backend = "aot_eager" if settings.quick else "inductor"
        functions[backend] = torch.compile(op.peer, backend=backend, dynamic=False)
        for name, (package, own) in PEERS.items():
            if op.name in own and settings.device == "cuda" and importlib.util.find_spec(package):
                functions[name] = own[op.name]
    return functions


def measure_row(
    settings: Settings,
    case: str,
    op: Op,
    functions: dict[str, Callable[..., Any]],
    tensors: list[torch.Tensor],
    *,
    both: bool,
    traffic: float,
) -> Row:
    """A peer that fails or differs is named in the note. It is an error if eager differs."""
    ours, expected = _measure(settings, _step(op, functions["ours"], tensors, both))
    figures, notes = {"ours": ours}, []
    if traffic:
        share = _copy_seconds(settings, traffic * tensors[0].numel()) / ours.value
        verdict = "met" if share >= TARGET_SHARE else "MISSED"
        notes.append(f"{share:.0%} of copy bandwidth ({TARGET_SHARE:.0%} {verdict})")
    for name in [name for name in functions if name != "ours"]:
        capture = (name, op.name) not in WAIT_FOR_THE_GPU
        try:
            function, own = functions[name], tensors
            if overwrites := (name, op.name) in OVERWRITE:
                own = [tensor.detach().clone() for tensor in tensors]
            figure, found = _measure(settings, _step(op, function, own, both), capture)
            if overwrites:
                found = _some_rows(_step(op, partial(_on_copies, function), tensors, both)())
            assert_close(found, expected, f"{case}, {name}")
        except Exception as error:
            if name == "eager" and not isinstance(error, torch.OutOfMemoryError):
                raise
            notes.append(f"{name} failed: {repr(error)[:80]}")
        else:
            figures[name] = figure
            notes += [] if capture else [f"{name} ran without a graph"]
    return Row(case, figures, 1.0, "; ".join(notes))


def _fitting(settings: Settings, rows: int, width: int) -> tuple[int, int]:
    if settings.quick:
        return 8, 32 + width % 8
    memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    while rows * width * DTYPE.itemsize * HEADROOM > memory:
        rows //= 2
    return rows, width


def run(settings: Settings) -> Iterator[Row]:
    if settings.device == "cuda":
        # Capture needs a side stream, and backward runs on the stream of its forward.
        torch.cuda.set_stream(torch.cuda.Stream())
    start = time.monotonic()
    for family in FAMILIES:
        op = BY_NAME[family.name]
        for size in family.sizes[:1] if settings.quick else family.sizes:
            rows, width = _fitting(settings, *size)
            cases = {
                f"{op} {rows}x{width} forward": False,
                f"{op} {rows}x{width} forward and backward": True,
            }
            if not any(map(settings.wants, cases)):
                continue
            functions = _contenders(settings, op, time.monotonic() - start < PEER_SECONDS)
            tensors = _operands(settings, op.name, rows, width)
            for case, both in cases.items():
                traffic = op.traffic if both and family.traffic else family.traffic
                if settings.wants(case):
                    yield measure_row(
                        settings, case, op, functions, tensors, both=both, traffic=traffic
                    )
            del tensors
