"""`make test-libraries` runs this folder, by itself and in Triton's interpreter."""

import pytest
import torch

from tests.libraries import triton_on_cpu

if triton_on_cpu.INTERPRETED:
    triton_on_cpu.install()
elif not torch.cuda.is_available():
    raise pytest.UsageError("without a GPU, these tests need TRITON_INTERPRET=1")


@pytest.fixture(autouse=True)
def exact_products(monkeypatch):
    """On a GPU, Triton would multiply float32 as TF32."""
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")


@pytest.fixture
def uncompiled():
    """Some fallback kernels of bitsandbytes compile themselves for every shape."""
    with torch.compiler.set_stance("force_eager"):
        yield
