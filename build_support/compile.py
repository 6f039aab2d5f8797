"""Writes a ninja file for the extension and runs it."""

import functools
import importlib
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from build_support import BuildError
from build_support.cuda import Toolkit, choose_toolkit
from build_support.target import Torch
from build_support.units import GCC_SCHEDULING, JOINED, ROOT, Unit, join, list_units

MODULE_FILE = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
_BYTES_PER_JOB = 2 << 30

_RULES = """\
rule compile
  command = $line
  depfile = $out.d
  deps = gcc
  description = $label
rule link
  command = $line
  description = link $out
"""


def job_count() -> int:
    if setting := os.environ.get("MAX_JOBS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise BuildError(f"MAX_JOBS must be a positive integer, not {setting!r}")
        return int(setting)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _compiler() -> list[str]:
    compiler = _words("CXX") or ["g++" if shutil.which("g++") else "c++"]
    if not shutil.which(compiler[0]):
        raise BuildError(f"the compiler {compiler[0]} was not found. Install g++, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python.h was not found. Install Python's headers (python3-dev).")
    return compiler


@functools.cache
def _is_clang(*cxx: str) -> bool:
    version = subprocess.run([*cxx, "--version"], capture_output=True, text=True, check=False)
    return "clang" in version.stdout


def _ninja() -> str:
    try:
        folder = importlib.import_module("ninja").BIN_DIR
    except ImportError:
        folder = None
    program = shutil.which("ninja", path=folder) or shutil.which("ninja")
    if program is None:
        raise BuildError("ninja was not found. Run `pip install ninja`.")
    return program


def _compile_line(unit: Unit, output: Path, cxx: list[str], toolkit: Toolkit | None) -> list[str]:
    if toolkit and unit.is_cuda:
        host = ["-ccbin", cxx[-1]] if len(_words("CXX")) == 1 else []
        line = [toolkit.nvcc, *host, *unit.flags, *_words("NVCC_FLAGS")]
    else:
        flags = [f for f in unit.flags if f not in GCC_SCHEDULING or not _is_clang(*cxx)]
        line = [*cxx, *flags, *_words("CXXFLAGS")]
    if shutil.which("ccache") and "ccache" not in line[0]:
        line.insert(0, "ccache")
    return [*line, "-MD", "-MF", f"{output}.d", "-c", str(unit.source), "-o", str(output)]


def _link_flags(torch: Torch, cxx: list[str], toolkit: Toolkit | None) -> list[str]:
    flags = ["-shared", f"-L{torch.root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    if toolkit:
        flags += [f"-L{folder}" for folder in toolkit.library_dirs]
        flags += ["-lc10_cuda", "-ltorch_cuda", f"-l:{toolkit.runtime}"]
    # With GCC no OpenMP runtime is linked: its symbols resolve to the runtime that libtorch_cpu
    # loads, so the kernels share torch's threads. Clang's calls need its own runtime.
    if _is_clang(*cxx):
        flags.append("-fopenmp")
    return flags + _words("LDFLAGS")


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _line(words: list[str]) -> str:
    return f"  line = {shlex.join(words).replace('$', '$$')}"


def build(torch: Torch) -> Path:
    """Compiles what changed, and returns the extension module."""
    choice = choose_toolkit(torch)
    toolkit = choice if isinstance(choice, Toolkit) else None
    devices = f"CPU only ({choice})"
    if toolkit:
        targets = " ".join(flag.rpartition("=")[2] for flag in toolkit.gencode)
        devices = f"CPU and CUDA {toolkit.version} ({targets})"
    print(
        f"dtensor_rules: building for torch {torch.version} in {torch.root}: {devices}", flush=True
    )

    # Paths stay relative, so that ccache serves every checkout.
    folder = Path("build", f"{torch.tag}-{sysconfig.get_config_var('SOABI')}")
    cxx = _compiler()
    units = join(list_units(torch, toolkit), JOINED, folder)
    objects = [folder / unit.variant / f"{unit.source.name}.o" for unit in units]
    lines = [f"builddir = {_path(folder)}", _RULES]
    for unit, output in zip(units, objects, strict=True):
        lines.append(f"build {_path(output)}: compile {_path(unit.source)}")
        lines.append(_line(_compile_line(unit, output, cxx, toolkit)))
        lines.append(f"  label = {unit.source.name} {unit.variant}")
    module = folder / MODULE_FILE
    link = [*cxx, *map(str, objects), *_link_flags(torch, cxx, toolkit), "-o", str(module)]
    lines += [f"build {_path(module)}: link {' '.join(map(_path, objects))}", _line(link), ""]

    (ROOT / folder / "build.ninja").write_text("\n".join(lines))
    command = [_ninja(), "-f", str(folder / "build.ninja"), "-j", str(job_count())]
    if subprocess.run(command, cwd=ROOT, check=False).returncode != 0:
        raise BuildError("compiling failed; the compiler's message is above")
    return ROOT / module
