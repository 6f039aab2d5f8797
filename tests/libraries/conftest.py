"""Without a GPU, run this folder by itself: TRITON_INTERPRET=1 pytest tests/libraries."""

import pytest
import torch

from tests.libraries import triton_on_cpu

if triton_on_cpu.INTERPRETED:
    triton_on_cpu.install()
elif not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def exact_products(monkeypatch):
    """On a GPU, Triton would multiply float32 as TF32."""
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
