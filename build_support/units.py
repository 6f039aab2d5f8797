"""Which files make up the extension, and the flags for each. Paths are relative to ROOT."""

import platform
import sysconfig
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from build_support.cuda import Toolkit
from build_support.target import Torch

ROOT = Path(__file__).resolve().parent.parent

_TORCH_FREE = ["csrc/notation", "csrc/plan", "csrc/program", "csrc/clauses"]
# Headers take most of the time, so each of these folders is compiled as one file. Names must
# therefore differ between the files of one, anonymous namespaces included.
JOINED = ["csrc/python", "csrc/runtime", "csrc/ops", "csrc/dispatch", *_TORCH_FREE]
COMMON_FLAGS = ["-std=c++20", "-DNDEBUG", "-Icsrc", "-Idtensor_rules/include"]
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-Wall", "-Wextra"]
# Neither flag changes a result, and loops with sqrt or a select vectorise only with them.
_KERNEL_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math"]
# GCC interleaves independent chains of arithmetic only when asked. Clang does not take these.
GCC_SCHEDULING = ["-fschedule-insns", "-fsched-pressure"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
# GCC 12 warns about its own AVX-512 intrinsics.
_QUIET = ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]
_X86_INSTRUCTION_SETS = {"AVX2": _AVX2, "AVX512": _AVX512 + _QUIET}


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: list[str]
    variant: str = ""

    @property
    def is_cuda(self) -> bool:
        return self.source.suffix == ".cu"


def _sources(*patterns: str) -> list[Path]:
    return [path.relative_to(ROOT) for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def system_includes(*folders: str | Path) -> list[str]:
    # Naming /usr/include again breaks the standard library's #include_next.
    return [word for f in folders if str(f) != "/usr/include" for word in ("-isystem", str(f))]


def list_units(torch: Torch, toolkit: Toolkit | None) -> list[Unit]:
    """Every source with its flags, in link order.

    The linker keeps the first copy of an inline function, so portable code comes before AVX2 and
    AVX2 before AVX-512.
    """
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    standalone = [*COMMON_FLAGS, *_HOST_FLAGS]
    headers = torch.root / "include"
    host = [*standalone, "-fopenmp", *system_includes(headers, headers / "torch/csrc/api/include")]
    if x86:
        host.append("-DDTENSOR_RULES_X86")
    glue = [*host, "-O2"]
    if toolkit:
        glue += ["-DDTENSOR_RULES_WITH_CUDA", *system_includes(*toolkit.include_dirs)]
    python = [*glue, *system_includes(sysconfig.get_path("include"))]

    engine = _sources(*(f"{folder}/*.cpp" for folder in _TORCH_FREE))
    units = [Unit(source, [*standalone, "-O2"]) for source in engine]
    units += [
        Unit(source, glue)
        for source in _sources("csrc/ops/*.cpp", "csrc/dispatch/*.cpp", "csrc/runtime/*.cpp")
    ]
    units += [Unit(source, python) for source in _sources("csrc/python/*.cpp")]
    if toolkit:
        flags = [*COMMON_FLAGS, "-O3", "--expt-relaxed-constexpr", *toolkit.gencode]
        flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-DDTENSOR_RULES_WITH_CUDA"]
        units += [Unit(source, flags) for source in _sources("csrc/kernels/cuda/*.cu")]
    for name, switches in {"DEFAULT": [], **(_X86_INSTRUCTION_SETS if x86 else {})}.items():
        flags = [*host, *_KERNEL_FLAGS, f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]
        flags += [*switches, *GCC_SCHEDULING]
        units += [Unit(s, flags, name) for s in _sources("csrc/kernels/cpu/*.cpp")]
    return units


def join(units: list[Unit], folders: Collection[str], into: Path) -> list[Unit]:
    """Puts first, for each of `folders`, a file in `into` that includes all of its units."""
    joined = []
    (ROOT / into).mkdir(parents=True, exist_ok=True)
    for folder in map(Path, folders):
        if members := [unit for unit in units if unit.source.parent == folder]:
            source = into / f"{folder.name}.cpp"
            text = "".join(f'#include "{it.source.relative_to("csrc")}"\n' for it in members)
            # A new time stamp would have it compiled again.
            if not (ROOT / source).exists() or (ROOT / source).read_text() != text:
                (ROOT / source).write_text(text)
            joined.append(replace(members[0], source=source))
    return joined + [unit for unit in units if str(unit.source.parent) not in folders]
