"""Surveys models of transformers and torchvision, and then runs each on two ranks.

The batch is a DTensor that is split by rows, and parameters and buffers are replicas. Each model
runs with stock DTensor and with its survey's file, beside one process. Run it with
`python -m benchmarks.models`. The exit status is 1 if a number is wrong with the file.
"""

import argparse
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from benchmarks.model_zoo import MODELS, Workload, build

RUNS, WRONG = "runs", "WRONG"
# Of a tensor's largest value. The models run in float64, but compute some parts in float32.
_TOLERANCE = 1e-5
_FLOOR = 1e-2  # of the median of those, for gradients that are zero but for rounding


def _widened(name: str) -> Workload:
    made = build(name)
    made.model.to(made.widest)
    made.batch = {
        k: t.to(made.widest) if t.is_floating_point() else t for k, t in made.batch.items()
    }
    return made


def _step(workload: Workload) -> dict[str, torch.Tensor]:
    torch.manual_seed(1)
    loss = workload.loss(workload.model, **workload.batch)
    loss.backward()
    named = {name: it.grad for name, it in workload.model.named_parameters() if it.grad is not None}
    found = {"the loss": loss.detach(), **named}
    return {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in found.items()}


def _replicate(model: torch.nn.Module, mesh: DeviceMesh) -> None:
    """Unlike `distribute_module`, it keeps tied weights tied."""
    replicas = {it: distribute_tensor(it, mesh) for it in (*model.parameters(), *model.buffers())}
    replicas |= {
        it: torch.nn.Parameter(replicas[it], it.requires_grad) for it in model.parameters()
    }
    for part in model.modules():
        own = *part.named_parameters(recurse=False), *part.named_buffers(recurse=False)
        for name, tensor in own:
            setattr(part, name, replicas[tensor])


def _cause(error: BaseException) -> str:
    text = str(error).strip()
    if missing := re.search(r"Operator (\S+) does not have a sharding strategy", text):
        return f"no strategy for `{missing[1].removesuffix('.default')}`"
    if failed := re.search(r"Sharding propagation failed for ([\w.]+)", text):
        return f"cannot place `{failed[1].removesuffix('.default')}`"
    return f"{type(error).__name__}: {textwrap.shorten(text, 90)}"


def outcome(name: str, mesh: DeviceMesh) -> str:
    """`runs` if the loss and all gradients are those of one process."""
    expected, workload = _step(_widened(name)), _widened(name)
    _replicate(workload.model, mesh)
    workload.batch = {k: distribute_tensor(t, mesh, [Shard(0)]) for k, t in workload.batch.items()}
    try:
        with implicit_replication():
            found = _step(workload)
    except Exception as error:
        traceback.print_exc()
        return _cause(error)
    if found.keys() != expected.keys():
        return f"{WRONG}: {min(found.keys() ^ expected.keys())} has a gradient on one side only"
    scales = {label: float(value.abs().max()) for label, value in expected.items()}
    floor = _FLOOR * statistics.median(scales.values())
    errors = {
        k: float((found[k] - expected[k]).abs().max()) / max(scales[k], floor) for k in scales
    }
    print(f"The largest error is {max(errors.values()):.1e}.", file=sys.stderr)
    wrong = [label for label, error in errors.items() if not error <= _TOLERANCE]
    return f"{WRONG}: {wrong[0]} is off by {errors[wrong[0]]:.1e}" if wrong else RUNS


def _survey(name: str, folder: Path) -> None:
    import dtensor_rules as dr

    workload, start = build(name), time.perf_counter()
    with dr.survey() as found:
        workload.loss(workload.model, **workload.batch).backward()
    seconds = time.perf_counter() - start
    print(found)
    found.write(folder / "rules.py")
    (folder / "survey.json").write_text(json.dumps({"new": len(found.new), "seconds": seconds}))


def _rank(name: str, folder: Path) -> None:
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    results = {"stock": outcome(name, mesh)}
    runpy.run_path(str(folder / "rules.py"))
    results["surveyed"] = outcome(name, mesh)
    if dist.get_rank() == 0:
        (folder / "ranks.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def measure(name: str, folder: Path) -> dict[str, object]:
    """The survey and the ranks have processes of their own, whose output goes to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    found: dict[str, object] = {}
    for stage, launcher in (("survey", []), ("ranks", [*torchrun, "--nproc-per-node=2"])):
        command = [sys.executable, *launcher, "-m", "benchmarks.models", name]
        command += [f"--stage={stage}", f"--keep={folder}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        (folder / f"{stage}.log").write_text(done.stdout + done.stderr)
        if done.returncode:
            sys.exit(f"{name}: the stage {stage} has failed.\n{done.stderr[-4000:]}")
        found |= json.loads((folder / f"{stage}.json").read_text())
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the rules and the logs")
    parser.add_argument("--stage", choices=("survey", "ranks"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}. The models are {', '.join(MODELS)}.")
    if options.stage:
        warnings.simplefilter("ignore")
        (_survey if options.stage == "survey" else _rank)(options.names[0], options.keep)
        return 0
    print("| Model | Kind | Stock DTensor | New rules | Survey | With the survey's file |")
    print("| --- " * 6 + "|")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or MODELS:
            rows.append(it := measure(name, Path(options.keep or scratch, name).resolve()))
            cells = it["stock"], it["new"], f"{it['seconds']:.0f} s", it["surveyed"]
            print(f"| {name} | {MODELS[name][0]} | {' | '.join(map(str, cells))} |", flush=True)
    stock, surveyed = (sum(row[key] == RUNS for row in rows) for key in ("stock", "surveyed"))
    print(f"\nOf {len(rows)} models on torch {torch.__version__}, {stock} run with stock DTensor")
    print(f"and {surveyed} with the survey's file.")
    return int(any(str(row["surveyed"]).startswith(WRONG) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
