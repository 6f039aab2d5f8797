"""setuptools' build backend, which also asks for torch when the target environment has none."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from build_support import BuildError
from build_support.target import torch_to_fetch


def _missing_torch() -> list[str]:
    try:
        return torch_to_fetch()
    except BuildError as error:
        raise SystemExit(f"error: dtensor_rules: {error}") from None


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_missing_torch()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return get_requires_for_build_wheel(config_settings)
