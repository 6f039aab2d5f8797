"""Checks the CUDA kernels and the engine on real GPUs, with the installed torch and no network.

Run it from the root of the checkout, as `make gpu-check` does. The stages come most telling first,
and each is meant to take under 10 minutes on 16 cores. `--dry-run` runs a few cases of each on the
CPU, which checks this script and not the kernels.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short"]
VALUES = "tests/unit/test_ops_values.py"
# Files of tests/distributed by stage. A file goes to the first with a pattern that matches it.
DISTRIBUTED = {
    "distributed-ops": ["fused_ops", "losses", "packed_linear", "torchvision"],
    "distributed-compile": ["compile*"],
    "distributed-random": ["differential*"],
    "distributed-engine": ["*"],
}
STAGES = [
    "build",
    "kernels",
    "distributed-ops",
    "distributed-engine",
    "example",
    "distributed-compile",
    "memcheck",
    "racecheck",
    "distributed-random",
    "benchmark",
]


def distributed_files(stage):
    def stage_of(path):
        patterns = ((name, it) for name, own in DISTRIBUTED.items() for it in own)
        return next(name for name, it in patterns if path.match(f"test_{it}.py"))

    paths = sorted(Path("tests/distributed").glob("test_*.py"))
    return [str(path) for path in paths if stage_of(path) == stage]


def sanitizer(tool):
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or f"{home}/bin/compute-sanitizer"
    # Torch's allocator would hide an overrun inside one of its large blocks.
    prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, f"--tool={tool}"]
    return [*prefix, "--error-exitcode=1", "--kernel-name", "kns=dtensor_rules"]


def command(stage, gpus):
    """Without GPUs, the command of a dry run."""
    device = "cuda" if gpus else "cpu"
    pytest = PYTEST if gpus else [*PYTEST, "--first-only"]
    if stage == "build":
        return [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"]
    if stage == "kernels":
        return [*pytest, *map(str, sorted(Path("tests/unit").glob("test_ops_*.py"))), "-k", device]
    if stage in DISTRIBUTED:
        backend = f"--distributed-backend={'cuda' if gpus else 'gloo'}"
        return [*pytest, backend, *distributed_files(stage)]
    if stage in ("memcheck", "racecheck"):
        chosen = f"{device} and (test_values_and_gradients or long_rows) and float32"
        tests = [*pytest, VALUES, "tests/unit/test_ops_cuda.py", "-k", chosen]
        return [*sanitizer(stage), *tests] if gpus else tests
    if stage == "example":
        torchrun = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        example = ["examples/train_llama.py", f"--device={device}", "--steps=5", "--check"]
        return [*torchrun, f"--nproc-per-node={gpus or 2}", *example]
    size = [] if gpus else ["--quick"]
    return [PYTHON, "-m", "benchmarks", f"--device={device}", "bandwidth", *size]


def describe_ranks(gpus):
    if gpus == 0:
        return "Dry run: ranks run on the CPU over gloo."
    if gpus == 1:
        return "1 GPU: the ranks of a test share it over gloo, so NCCL runs only on one rank."
    return f"{gpus} GPUs: tests of up to {gpus} ranks run on NCCL, and larger ones share over gloo."


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)} (all)")
    parser.add_argument("--dry-run", action="store_true", help="run on the CPU")
    options = parser.parse_intermixed_args(argv)
    if unknown := set(options.stages).difference(STAGES):
        parser.error(f"there is no stage {min(unknown)}. The stages are {', '.join(STAGES)}.")
    return options


def main(argv=None):
    options = parse(argv)
    if not (options.dry_run or torch.cuda.is_available()):
        sys.exit(
            f"torch {torch.__version__} sees no GPU. ARGS=--dry-run runs the steps on the CPU."
        )
    needed = ("pytest", "setuptools", "numpy", "tqdm")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        sys.exit(f"{PYTHON} lacks {', '.join(missing)}. Run `pip install {' '.join(missing)}`.")
    gpus = 0 if options.dry_run else torch.cuda.device_count()
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    env = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    if gpus:
        env["DTENSOR_RULES_CUDA"] = "1"
    print(describe_ranks(gpus))
    summary, failed = [], False
    # The build always comes first, so that no stage tests an old one.
    for stage in (it for it in STAGES if it in ("build", *(options.stages or STAGES))):
        print(f"== {stage}", flush=True)
        start = time.monotonic()
        passed = subprocess.run(command(stage, gpus), env=env, check=False).returncode == 0
        seconds = time.monotonic() - start
        summary.append(f"{'ok' if passed else 'FAILED':7}{seconds:5.0f} s  {stage}")
        failed |= not passed
        if failed and stage == "build":
            break
    print("\n".join(["== summary", describe_ranks(gpus), *summary]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
