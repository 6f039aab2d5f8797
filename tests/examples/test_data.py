"""How the examples read their text."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest
import torch

from common.data import Batches, read_text
from common.job import UsageError

TEXT = "naïve\ntext"


def zipped(*texts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, text in enumerate(texts):
            archive.writestr(f"text{index}", text)
    return buffer.getvalue()


READABLE = {
    "windows.txt": ("naïve\r\ntext".encode("utf-8-sig"), "utf-8"),
    "old [mac].txt": ("naïve\rtext".encode(), "utf-8"),
    "wide.txt": (TEXT.encode("utf-16"), "utf-16"),
    "western.txt": (TEXT.encode("cp1252"), "cp1252"),
    "text.zip": (zipped(TEXT), "utf-8"),
    "text.GZ": (gzip.compress(TEXT.encode()), "utf-8"),
    "text.bz2": (bz2.compress(TEXT.encode()), "utf-8"),
    "text.xz": (lzma.compress(TEXT.encode("utf-32")), "utf-32"),
}
UNREADABLE = {
    "wide.txt": (TEXT.encode("utf-16"), "utf-8", "is not utf-8 text .*0xff.*--encoding"),
    "paper.pdf": (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "utf-8", "0xe2 in position 10"),
    "renamed.txt": (gzip.compress(b"text"), "utf-8", "is not utf-8 text"),
    "text.txt": (b"text", "utf-9", "unknown encoding: utf-9"),
    "cut.gz": (gzip.compress(b"text")[:-9], "utf-8", "cannot be read: Compressed file ended"),
    "plain.zip": (b"text", "utf-8", "cannot be read: File is not a zip file"),
    "two.zip": (zipped("one", "two"), "utf-8", "has 2 entries and must have one"),
}


@pytest.mark.parametrize("name", READABLE)
def test_text_reads_the_same_however_it_was_saved(tmp_path, name):
    saved, encoding = READABLE[name]
    (tmp_path / name).write_bytes(saved)
    assert read_text([tmp_path / name] * 2, encoding) == f"{TEXT}\n{TEXT}".encode()


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_is_no_text_is_refused_with_the_cause(tmp_path, name):
    saved, encoding, message = UNREADABLE[name]
    (tmp_path / name).write_bytes(saved)
    with pytest.raises(UsageError, match=f"--data .*{message}"):
        read_text([tmp_path / name], encoding)


def test_a_directory_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is a directory; name its files"):
        read_text([tmp_path], "utf-8")


def test_batches_are_those_of_the_first_release(tmp_path):
    """A resumed checkpoint goes on with the rows that its run would have had."""
    lines = "".join(f"naïve {number}\r\n" for number in range(50))
    (tmp_path / "text.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    tokens = torch.tensor(list(read_text([tmp_path / "text.gz"] * 2, "utf-8")))
    rows = Batches(tokens, rows=3, seq_len=11, seed=0).at(6)
    assert [bytes(row) for row in rows.tolist()] == [
        b"2\nna\xc3\xafve 13\n",
        b"e 23\nna\xc3\xafve ",
        b"a\xc3\xafve 16\nna\xc3",
    ]
