"""Which kernels have a rule in a module of `dtensor_rules.contrib`."""

import functools
import importlib
from collections.abc import Iterable

from dtensor_rules.checking.survey._calls import RecordedKernel
from dtensor_rules.doctor._isolation import run_isolated
from dtensor_rules.sharding.internals import rules

# By an op's namespace, or a class's package.
_MODULES = {
    "aten": "aten",
    "torchvision": "torchvision",
    "torch_scatter": "torch_scatter",
    "bitsandbytes": "bitsandbytes",
    "liger_kernel": "liger",
    "fla": "fla",
}
# For ops whose strategy in torch fails on some calls.
_REPLACEMENTS = {
    "aten::convolution": "aten.convolution",
    "aten::convolution_backward": "aten.convolution",
    "aten::_grouped_mm": "aten.grouped_mm",
}


def _ruled_after_import(module: str) -> list[str]:
    importlib.import_module(module)
    return list(rules())


def shipped_modules(kernels: Iterable[RecordedKernel]) -> dict[str, str]:
    """By the name of a kernel without a rule, the module that would give it one."""

    @functools.cache
    def covered(module: str) -> list[str]:
        # The import fails beside another version of the library, and nothing is covered then.
        return run_isolated(functools.partial(_ruled_after_import, module)).value or []

    found: dict[str, str] = {}
    for kernel in kernels:
        package = kernel.op.namespace if kernel.op else kernel.name.partition(".")[0]
        own = _REPLACEMENTS.get(kernel.name) or _MODULES.get(package)
        if own and kernel.subject not in rules():
            module = f"dtensor_rules.contrib.{own}"
            found |= {kernel.name: module} if kernel.name in covered(module) else {}
    return found
