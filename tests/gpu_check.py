"""Checks the CUDA kernels on real GPUs, with the installed torch and no network.

Run it from the root of the checkout, as `make gpu-check` does. `--dry-run` runs the same steps on
the CPU at small sizes, which checks this script and not the kernels.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time

import torch

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q"]
UNIT = [f"tests/unit/test_ops_{name}.py" for name in ("values", "dispatch", "errors", "cuda")]


def sanitizer_steps(device):
    tests = [*PYTEST, UNIT[0], "-k", f"{device} and test_values_and_gradients and float32"]
    if device == "cpu":
        return {"the sanitizer's tests, without it": tests}
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")
    # Torch's allocator would hide an overrun inside one of its large blocks.
    prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program or "compute-sanitizer"]
    prefix += ["--error-exitcode=1", "--kernel-name", "kns=dtensor_rules"]
    return {
        f"compute-sanitizer {tool}": [*prefix, f"--tool={tool}", *tests]
        for tool in ("memcheck", "racecheck")
    }


def steps(device):
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = ["examples/train_llama.py", f"--device={device}", "--steps=5", "--check"]
    bench = [PYTHON, "-m", "benchmarks", f"--device={device}", "kernels"]
    return {
        "build": [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"],
        "tests against float64": [*PYTEST, *UNIT, "-k", device],
        **sanitizer_steps(device),
        "the example": [*torchrun, f"--nproc-per-node={gpus or 2}", *example],
        "benchmark": [*bench, "--only=bfloat16" if gpus else "--quick"],
    }


def cuda_build_settings():
    gpus = range(torch.cuda.device_count())
    present = {"{}.{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus}
    return {"DTENSOR_RULES_CUDA": "1", "TORCH_CUDA_ARCH_LIST": ";".join(sorted(present))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="run on the CPU")
    device = "cpu" if parser.parse_args().dry_run else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} sees no GPU. ARGS=--dry-run runs the steps on the CPU."
        )
    needed = ("pytest", "setuptools", "numpy", "tqdm")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        sys.exit(f"{PYTHON} lacks {', '.join(missing)}. Run `pip install {' '.join(missing)}`.")
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    env = {**(cuda_build_settings() if device == "cuda" else {}), **os.environ, "PYTHONPATH": path}
    summary, failed = [], False
    for name, command in steps(device).items():
        print(f"== {name}", flush=True)
        start = time.monotonic()
        passed = subprocess.run(command, env=env, check=False).returncode == 0
        summary.append(f"{'ok' if passed else 'FAILED':7}{time.monotonic() - start:5.0f} s  {name}")
        failed |= not passed
        if failed and name == "build":
            break
    print("\n".join(["== summary", *summary]))
    sys.exit(failed)


if __name__ == "__main__":
    main()
