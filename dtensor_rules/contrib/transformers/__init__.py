"""Puts the fused norm, SwiGLU, RoPE and loss into a Hugging Face model."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"dtensor_rules.contrib.transformers needs transformers 5 or newer ({error}). "
        "Run `pip install 'transformers>=5'`.",
        name=error.name,
    ) from error

from dtensor_rules.contrib.transformers._fuse import fuse
from dtensor_rules.contrib.transformers._report import Part, Report, report

__all__ = ["Part", "Report", "fuse", "report"]
