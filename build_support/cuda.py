"""Decides whether the CUDA kernels are built, with which toolkit and for which GPUs."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

from build_support import BuildError
from build_support.target import Torch

# torch.cuda.get_arch_list() is empty without a GPU.
_PROBE = """
import sys
del sys.path[0]
import json, re, torch
gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
present = ["%d%d" % torch.cuda.get_device_capability(gpu) for gpu in gpus]
print(json.dumps([present, re.findall("sm_([0-9]+)", torch._C._cuda_getArchFlags())]))
"""
_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    home: str
    version: str
    include_dirs: list[str]
    library_dirs: list[str]
    gencode: list[str]

    @property
    def runtime(self) -> str:
        """The library that torch itself loads, so that the process holds one CUDA runtime."""
        return f"libcudart.so.{_major(self.version)}"


def _major(version: str) -> str:
    return version.split(".")[0]


def _ask(nvcc: str, *arguments: str) -> str:
    try:
        answer = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", None) or error
        raise BuildError(
            f"{nvcc} does not run: {detail}\nSet CUDA_HOME to a working toolkit, or "
            "DTENSOR_RULES_CUDA=0 to build for the CPU only."
        ) from error
    return answer.stdout + answer.stderr


def _find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which(os.path.join(home, "bin", "nvcc"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def default_architectures(
    present: Collection[str], torchs_own: Collection[str], supported: Collection[str]
) -> str:
    """A TORCH_CUDA_ARCH_LIST for the GPUs present, or else for those that torch was built for.

    A GPU that is newer than nvcc runs the PTX of the newest architecture below it.
    """
    known = sorted(map(int, supported))
    for wanted in (present, torchs_own):
        nearest = {max(a for a in known if a <= w) for w in map(int, wanted) if w >= known[0]}
        if nearest:
            return ";".join(f"{a // 10}.{a % 10}" for a in sorted(nearest)) + "+PTX"
    raise BuildError("this nvcc builds for none of torch's GPUs. Set TORCH_CUDA_ARCH_LIST.")


def _architectures(torch: Torch, supported: Collection[str]) -> str:
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip(" ;,"):
        return wanted
    probe = subprocess.run(
        [*torch.interpreter, "-c", _PROBE], capture_output=True, text=True, check=False
    )
    if probe.returncode != 0:
        raise BuildError(
            f"torch could not be asked for the GPUs:\n{probe.stderr}Set TORCH_CUDA_ARCH_LIST."
        )
    present, torchs_own = json.loads(probe.stdout.splitlines()[-1])
    return default_architectures(present, torchs_own, supported)


def gencode_flags(wanted: str, supported: Collection[str]) -> list[str]:
    """Turns a TORCH_CUDA_ARCH_LIST into nvcc flags. `supported` holds names such as "90"."""
    entries = [
        entry
        for word in re.findall(r"[^\s;,]+", wanted)
        for entry in _FAMILIES.get(word, word).split()
    ]
    targets: dict[str, bool] = {}
    for entry in entries:
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None or match[1] + match[2] not in supported:
            known = " ".join(f"{a[:-1]}.{a[-1]}" for a in sorted(supported, key=int))
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}, but this nvcc builds for {known}. "
                'Write, for example, "8.0;9.0+PTX".'
            )
        name = match[1] + match[2] + match[3]
        targets[name] = targets.get(name, False) or bool(match[4])
    return [
        f"-gencode=arch=compute_{name},code={code}_{name}"
        for name, ptx in targets.items()
        for code in (("sm", "compute") if ptx else ("sm",))
    ]


def _toolkit(torch: Torch) -> Toolkit | str:
    if torch.cuda is None:
        return f"torch {torch.version} is not a CUDA build"
    nvcc = _find_nvcc()
    if nvcc is None:
        return f"nvcc was not found; set CUDA_HOME to a CUDA {_major(torch.cuda)} toolkit"
    version = re.findall(r"release (\d+\.\d+)", _ask(nvcc, "--version"))[0]
    if _major(version) != _major(torch.cuda):
        return (
            f"{nvcc} is CUDA {version} but torch was built with CUDA {torch.cuda}; "
            f"set CUDA_HOME to a CUDA {_major(torch.cuda)} toolkit"
        )
    # nvcc may be a wrapper script, so it is asked where its toolkit lies.
    steps = _ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", steps, re.MULTILINE))
    words = shlex.split(f"{settings.get('INCLUDES', '')} {settings.get('LIBRARIES', '')}")
    includes, libraries = (
        [os.path.normpath(word[2:]) for word in words if word.startswith(flag)]
        for flag in ("-I", "-L")
    )
    home = os.path.normpath(settings.get("TOP", "/usr").strip())
    libraries.append(os.path.join(home, "lib"))
    supported = re.findall(r"sm_(\d+)\b", _ask(nvcc, "--list-gpu-code"))
    gencode = gencode_flags(_architectures(torch, supported), set(supported))
    return Toolkit(nvcc, home, version, includes, libraries, gencode)


def choose_toolkit(torch: Torch) -> Toolkit | str:
    """The toolkit to build with, or the reason why the build is for the CPU only."""
    setting = os.environ.get("DTENSOR_RULES_CUDA", "")
    if setting not in ("", "0", "1"):
        raise BuildError(f"DTENSOR_RULES_CUDA must be 0, 1 or unset, not {setting!r}")
    if setting == "0":
        return "DTENSOR_RULES_CUDA=0"
    toolkit = _toolkit(torch)
    if setting == "1" and isinstance(toolkit, str):
        raise BuildError(f"DTENSOR_RULES_CUDA=1 asks for the CUDA kernels, but {toolkit}")
    return toolkit
