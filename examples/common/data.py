"""Text, and batches that depend on the step alone, however many ranks there are."""

import bz2
import codecs
import gzip
import lzma
import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch

from common.job import UsageError, gather, on_every_rank

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def _read_file(path: Path) -> bytes:
    """The same text gives the same bytes however it was saved. Unmarked bytes stay as they are."""
    try:
        data = _DECOMPRESSORS.get(path.suffix.lower(), bytes)(path.read_bytes())
        for encoding, marks in _WIDE_ENCODINGS.items():
            if data.startswith(marks):
                data = data.decode(encoding).encode()
    except IsADirectoryError:
        raise UsageError(f"--data {path} is a directory; name its files, as in {path}/*") from None
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"--data {path} cannot be read: {reason}") from None
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_text(paths: Sequence[Path]) -> bytes:
    """The files joined by newlines, or without any the language reference that help() shows."""
    pieces = [_read_file(path) for path in paths] or [text.encode() for text in topics.values()]
    if not any(pieces):
        raise UsageError(f"--data {' '.join(map(str, paths))} is empty")
    return b"\n".join(filter(None, pieces))


def shared_text(paths: Sequence[Path]) -> bytes:
    """`read_text`, once all ranks have read the same."""
    text = on_every_rank(lambda: read_text(paths))
    if len(set(gather(zlib.crc32(text)))) > 1:
        raise UsageError("the ranks read different text; give every node the same --data files")
    return text


@dataclass(frozen=True)
class Batches:
    tokens: torch.Tensor
    rows: int
    seq_len: int
    seed: int

    def __post_init__(self) -> None:
        if len(self.tokens) <= self.seq_len:
            raise UsageError(
                f"the text has only {len(self.tokens)} tokens, but --seq-len {self.seq_len} needs "
                f"at least {self.seq_len + 1}. Give more --data, or a smaller --seq-len."
            )

    def at(self, step: int) -> torch.Tensor:
        """Windows [rows, seq_len + 1]: inputs, and one token later their targets."""
        generator = random.Random(f"{self.seed} {step}")
        starts = [generator.randrange(len(self.tokens) - self.seq_len) for _ in range(self.rows)]
        return torch.stack([self.tokens[s : s + self.seq_len + 1] for s in starts]).long()
