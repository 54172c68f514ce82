"""Bytes to text: compression, encodings and newlines."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from hf_mod.model.errors import MoDError

BLOCK_BYTES = 1 << 20
SNIFF_BLOCKS = 64

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as errors="surrogateescape" decodes it


class NotTextError(MoDError):
    """A file that is no data at all, which folders and globs pass over."""


def suffix(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for `a.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as raw:
            # By content, because browsers unpack downloads and leave the name.
            yield cast(BinaryIO, gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MoDError(f"{path} is a damaged or incomplete gzip file. Download or compress it again.") from error
    except OSError as error:
        raise MoDError(f"{path} cannot be read ({error.strerror or error}). Check it and its permissions.") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, without a BOM and with `\\n` for every newline."""
    with open_bytes(path) as raw:
        encoding = _encoding(raw, path)
        raw.seek(0)
        stream = io.TextIOWrapper(raw, encoding)
        try:
            yield stream
        except UnicodeDecodeError as error:
            stream.seek(0)
            wide = encoding.startswith(("utf-16", "utf-32"))  # these cannot escape their bad bytes
            stream.reconfigure(errors="replace" if wide else "surrogateescape")
            bad = re.compile("\ufffd") if wide else _BAD_BYTE
            line = next((number for number, text in enumerate(stream, 1) if bad.search(text)), 1)
            name = "Windows-1252" if encoding == "cp1252" else encoding.removesuffix("-sig").upper()
            raise MoDError(f"{path}, line {line} is not valid {name}. Fix it, or save the file as UTF-8.") from error


def _encoding(raw: BinaryIO, path: Path) -> str:
    block = raw.read(BLOCK_BYTES)
    for mark, encoding in _MARKS.items():
        if block.startswith(mark):
            return encoding
    # Mostly Latin UTF-16 without a mark has a zero in every other byte.
    for encoding, high in (("utf-16-le", block[1::2]), ("utf-16-be", block[::2])):
        if high.count(0) > 0.7 * len(high) and not _is_binary(block.decode(encoding, "ignore").encode()):
            return encoding
    if _is_binary(block):
        raise NotTextError(f"{path} is a binary file. Give plain text, JSON, JSON Lines, CSV, TSV or Parquet.")
    # Only bytes outside ASCII tell UTF-8 from Windows-1252, and the first may come late.
    for _ in range(SNIFF_BLOCKS):
        if not block or not block.isascii():
            break
        block = raw.read(BLOCK_BYTES)
    text = (block + raw.read(4)).decode("utf-8", "surrogateescape")
    bad = len(_BAD_BYTE.findall(text))
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    if good >= bad:
        return "utf-8"
    # Western text has its accents one or two at a time. Cyrillic and East Asian code pages have long runs.
    if sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block))) > bad / 2:
        raise MoDError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return "cp1252"


def _is_binary(block: bytes) -> bool:
    head = block[:8192]
    # One NUL is no proof: database exports leave them in text.
    return head.startswith(b"%PDF-") or b"\0\0\0" in head or len(_CONTROL.findall(head)) > len(head) / 20
