"""Each op, forward plus backward, beside eager, Inductor and a copy of the bytes it must move."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.harness import Row, Settings, assert_close, race
from tests.op_comparison import as_list, is_floating
from tests.op_table import OPS, Op, Sample

_TARGETS = {"add": 1.0, "token_log_probs": 2.0}


def training_step(
    op: Op, function: Callable[..., Any], tensors: list[torch.Tensor], kwargs: dict[str, Any]
) -> Callable[[], list[torch.Tensor]]:
    """Runs both passes, and gives the results and the gradients."""
    trained = [t.requires_grad_() for t in tensors[: op.trained] if is_floating(t)]
    generator = torch.Generator(tensors[0].device).manual_seed(0)
    upstream = [
        torch.randn(r.shape, generator=generator, device=r.device).to(r.dtype)
        for r in as_list(function(*tensors, **kwargs))
    ]

    def step() -> list[torch.Tensor]:
        results = as_list(function(*tensors, **kwargs))
        return [*results, *torch.autograd.grad(results, trained, upstream)]

    return step


def _require_vector_code() -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():
        raise RuntimeError("Inductor's compiler probe failed, so it would write scalar code.")


def _row(settings: Settings, case: str, op: Op, sample: Sample, dtype: torch.dtype) -> Row:
    torch.compiler.reset()
    backend = "aot_eager" if settings.quick else "inductor"
    functions = {
        "ours": op.function,
        "eager": op.peer,
        backend: torch.compile(op.peer, backend=backend, fullgraph=True, dynamic=False),
    }
    tensors = sample.tensors(dtype, settings.device)
    steps = {name: training_step(op, f, tensors, sample.kwargs) for name, f in functions.items()}
    wide = [t.detach().float() if is_floating(t) else t for t in tensors]
    expected = training_step(op, op.reference, wide, sample.kwargs)()
    for name, step in steps.items():
        assert_close(step(), expected, f"{case}, {name}")
    del wide, expected

    # A copy reads half of its traffic and writes the other half.
    source = torch.ones(
        int(tensors[0].numel() * op.traffic / 2), dtype=dtype, device=settings.device
    )
    sink = torch.empty_like(source)
    figures = race(settings, {**steps, "copy": lambda: sink.copy_(source)})
    share = figures["ours"].value / figures.pop("copy").value
    note = f"{1 / share:.0%} of copy bandwidth" if source.is_cuda else f"{share:.2f}x a copy"
    return Row(case, figures, _TARGETS.get(op.name, 1.2), note)


def run(settings: Settings) -> Iterator[Row]:
    if settings.device == "cpu" and not settings.quick:
        _require_vector_code()
    for dtype in (torch.bfloat16,) if settings.quick else (torch.float32, torch.bfloat16):
        for op in OPS:
            for sample in (op.typical,) if settings.quick else op.timed:
                shape = "x".join(map(str, sample.shapes[0]))
                case = f"{op} {shape} {str(dtype).removeprefix('torch.')}"
                if settings.wants(case):
                    yield _row(settings, case, op, sample, dtype)
