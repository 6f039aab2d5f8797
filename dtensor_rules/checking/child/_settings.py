"""What a caller has set that changes a kernel's results, for another thread or process."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ThreadSettings:
    device: torch.device
    default_device: torch.device
    autocast: torch.dtype | None

    @staticmethod
    def current(device: torch.device) -> "ThreadSettings":
        kind = device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else None
        return ThreadSettings(device, torch.get_default_device(), dtype)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.autocast is not None:
                stack.enter_context(torch.autocast(self.device.type, self.autocast))
            if self.default_device.type != "cpu":
                stack.enter_context(self.default_device)
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            yield


@dataclass(frozen=True)
class ProcessSettings:
    """A fork inherits these, and a new interpreter does not."""

    default_dtype: torch.dtype
    deterministic: bool
    warn_only: bool
    matmul_precision: str

    @staticmethod
    def current() -> "ProcessSettings":
        return ProcessSettings(
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
        )

    def apply(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        if self.matmul_precision == "tf32":
            torch.set_float32_matmul_precision("high")
