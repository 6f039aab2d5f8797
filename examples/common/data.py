"""Text, and batches that depend on the step alone, however many ranks there are."""

import random
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import fsspec  # type: ignore[import-untyped]
import torch

from common.job import UsageError, gather, on_every_rank


def _read_file(path: Path, encoding: str) -> bytes:
    """The same text gives the same UTF-8 bytes however it was saved."""
    try:
        # fsspec would read the first of them, and say nothing.
        if path.suffix.lower() == ".zip" and (count := len(zipfile.ZipFile(path).filelist)) != 1:
            raise ValueError(f"it has {count} entries and must have one; unpack it")
        with fsspec.open(path.absolute(), "rt", compression="infer", encoding=encoding) as file:
            text: str = file.read()
        return text.removeprefix("\N{BYTE ORDER MARK}").encode()
    except IsADirectoryError:
        raise UsageError(f"--data {path} is a directory; name its files, as in {path}/*") from None
    except UnicodeError as error:
        raise UsageError(
            f"--data {path} is not {encoding} text ({error}). Name its encoding with --encoding, "
            "such as utf-16 or cp1252, or convert it to plain text."
        ) from None
    except Exception as error:  # each decompressor has its own
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"--data {path} cannot be read: {reason}") from None


def read_text(paths: Sequence[Path], encoding: str) -> bytes:
    """The files joined by newlines, or without any the language reference that help() shows."""
    pieces = [_read_file(path, encoding) for path in paths] or [t.encode() for t in topics.values()]
    if not any(pieces):
        raise UsageError(f"--data {' '.join(map(str, paths))} is empty")
    return b"\n".join(filter(None, pieces))


def shared_text(paths: Sequence[Path], encoding: str) -> bytes:
    """`read_text`, once all ranks have read the same."""
    text = on_every_rank(lambda: read_text(paths, encoding))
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
