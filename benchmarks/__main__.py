"""Runs suites, each in processes of its own, and prints a table for each."""

import argparse
import importlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import Row, Settings

# A suite's module in this folder, and the ranks that it runs on under torchrun, or 0 for none.
SUITES = {
    "calls": 0,
    "by_hand": 0,
    "blocks": 2,
    "kernels": 0,
    "bandwidth": 0,
    "projection": 0,
    "split": 2,
    "sequences": 2,
    "many_ranks": 0,
    "training": 2,
    "scaling": 0,
    "checking": 0,
    "importing": 0,
}
ROOT = Path(__file__).resolve().parent.parent
# glibc gives large blocks back at once, and then page faults outweigh any kernel. Every side gets
# this allocator, which keeps them as CUDA's does.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=int, default=torch.get_num_threads(), help="for all ranks together")
    add("--only", default="", metavar="REGEX", help="run only the cases that match")
    add(
        "--cpu-time", action="store_true", help="on a busy machine: time one thread by its CPU time"
    )
    add("--quick", action="store_true", help="tiny sizes, only to see that everything runs")
    add("--json", type=Path, metavar="FILE", help="add the figures to those in this file")
    add("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}. The suites are {', '.join(SUITES)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    if options.cpu_time:
        if options.device == "cuda":
            parser.error("--cpu-time cannot time a GPU")
        options.threads = 1
    return options


def _work(options: argparse.Namespace) -> None:
    (name,) = options.suites
    if SUITES[name]:
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    torch.manual_seed(0)
    reports = not SUITES[name] or dist.get_rank() == 0
    rows = []
    suite = importlib.import_module(f"benchmarks.{name}")
    # Ranks wait for each other, which takes no CPU time.
    cpu_time = options.cpu_time and not SUITES[name]
    for row in suite.run(Settings(options.device, options.quick, options.only, cpu_time)):
        rows.append(row.to_json())
        if reports:
            figures = ", ".join(f"{side} {figure}" for side, figure in row.figures.items())
            print(f"  {row.case}: {figures}. {row.note}", file=sys.stderr, flush=True)
    if reports:
        options.worker.write_text(json.dumps(rows))
    if SUITES[name]:
        dist.barrier()
        dist.destroy_process_group()


def _launch(name: str, options: argparse.Namespace) -> list[Row]:
    ranks = SUITES[name]
    command = [sys.executable]
    if ranks:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}"]
    threads = str(max(1, options.threads // max(1, ranks)))
    env = {**_KEEP_MEMORY, "GLOO_SOCKET_IFNAME": "lo", **os.environ, "OMP_NUM_THREADS": threads}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "rows.json")
        command += ["-m", "benchmarks", name, f"--worker={result}", f"--device={options.device}"]
        command += [f"--only={options.only}", *["--quick"] * options.quick]
        command += ["--cpu-time"] * options.cpu_time
        if subprocess.run(command, cwd=ROOT, env=env, check=False).returncode != 0:
            sys.exit(f"the suite {name} failed; its message is above")
        return [Row.from_json(row) for row in json.loads(result.read_text())]


def _table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(["ours", *(name for row in rows for name in row.figures)]))
    lines = [["Case", *columns, "Ratio", "Target", "Note"], ["---"] * (len(columns) + 4)]
    for row in rows:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}x"
        target = ""
        if row.target is not None and row.ratio is not None:
            target = f"{row.target:g}x {'met' if row.ratio >= row.target else 'MISSED'}"
        figures = [str(row.figures.get(name, "")) for name in columns]
        lines.append([row.case, *figures, ratio, target, row.note])
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    ratios = [row.ratio for row in rows if row.ratio]
    if len(ratios) > 8:
        text += f"\n\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}x"
    return text


def _hardware(options: argparse.Namespace) -> str:
    if options.device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    threads = "CPU time of 1 thread" if options.cpu_time else f"{options.threads} threads"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{names[0] if names else platform.machine()} ({capability}), {threads}"


def main() -> None:
    options = _parse()
    if options.worker:
        _work(options)
        return
    machine = f"{_hardware(options)}, torch {torch.__version__}"
    print(f"{machine}. Medians ± half the interquartile range. Ratio: the best peer over ours.")
    for name in options.suites or SUITES:
        print(f"\n## {name}\n", flush=True)
        if options.device == "cuda" and torch.cuda.device_count() < SUITES[name]:
            print(f"Not run: it needs {SUITES[name]} GPUs.")
            continue
        if name == "bandwidth" and options.device == "cpu" and not options.quick:
            print("Not run: it needs --device cuda.")
            continue
        rows = _launch(name, options)
        print(_table(rows), flush=True)
        if options.json:
            kept = json.loads(options.json.read_text()) if options.json.exists() else {}
            kept.setdefault(name, {}).update({row.case: row.to_json() for row in rows})
            options.json.write_text(json.dumps(kept, indent=1) + "\n")


main()
