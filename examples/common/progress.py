"""What rank 0 shows while it trains."""

import sys
import time

import torch.distributed as dist
from tqdm import tqdm


def say(text: str) -> None:
    if dist.get_rank() == 0:
        tqdm.write(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def printable(text: bytes) -> str:
    """A young model emits any byte, including those that steer a terminal."""
    decoded = text.decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in decoded)


class Progress:
    def __init__(self, done: int, steps: int | None, seconds: float | None, tokens: int) -> None:
        self._steps, self._seconds, self._tokens_per_step = steps, seconds, tokens
        self._first = done
        self._started = time.monotonic()
        self._busy = 0.0
        self.tokens_per_second = 0.0
        self._bar = tqdm(
            initial=done,
            total=steps,
            unit="step",
            disable=dist.get_rank() != 0,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    @property
    def out_of_time(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._started > self._seconds

    def update(self, step: int, loss: float, seconds: float) -> None:
        done = step - self._first
        # The first step compiles and fills caches, so it counts only while there is no other.
        self._busy = seconds if done <= 2 else self._busy + seconds
        self.tokens_per_second = self._tokens_per_step * max(done - 1, 1) / self._busy
        if self._seconds is not None:
            expected = self._first + int(done * self._seconds / (time.monotonic() - self._started))
            self._bar.total = max(step, min(expected, self._steps or expected))
        status = f"loss {loss:.3f}, {self.tokens_per_second:,.0f} tokens/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
