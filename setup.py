"""Hands the extension to build_support; everything else is in pyproject.toml."""

import filecmp
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support import BuildError
from build_support.compile import MODULE_FILE, build
from build_support.target import require_torch
from build_support.units import ROOT

LIBRARIES = Path("dtensor_rules", "_lib")


def place(module: Path, folder: Path) -> None:
    target = folder / module.name
    if not (target.exists() and filecmp.cmp(module, target, shallow=False)):
        folder.mkdir(parents=True, exist_ok=True)
        # A rename leaves the old file intact for processes that have it mapped.
        Path(shutil.copy(module, target.with_suffix(".tmp"))).replace(target)


class BuildExtension(build_ext):  # type: ignore[misc]
    """Puts the module in a folder named after its torch, so one checkout serves several."""

    def run(self) -> None:
        try:
            torch = require_torch()
            module = build(torch)
        except BuildError as error:
            raise SystemExit(f"error: dtensor_rules: {error}") from None
        # The checkout always gets a copy: Python started there imports it, whatever is installed.
        place(module, ROOT / LIBRARIES / torch.tag)
        if not self.inplace:
            shutil.rmtree(self.build_lib / LIBRARIES, ignore_errors=True)  # a wheel holds one build
            place(module, self.build_lib / LIBRARIES / torch.tag)

    def get_outputs(self) -> list[str]:
        return [str(self.build_lib / LIBRARIES / require_torch().tag / MODULE_FILE)]

    def get_output_mapping(self) -> dict[str, str]:
        source = LIBRARIES / require_torch().tag / MODULE_FILE
        return {str(self.build_lib / source): str(source)} if self.inplace else {}


setup(ext_modules=[Extension("dtensor_rules._C", [])], cmdclass={"build_ext": BuildExtension})
