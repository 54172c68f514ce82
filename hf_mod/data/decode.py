"""Bytes to text: compression, encodings and newlines."""

import codecs
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from charset_normalizer import from_bytes

from hf_mod.model.errors import MoDError

from . import limits

BLOCK_BYTES = 1 << 18
ASCII_BLOCKS = 256

# How odd, on the library's scale, text may look in each encoding. The most trusted one that fits is taken: by looks
# alone, valid UTF-8 sometimes loses to Windows-1252 or UTF-16. The first two are tried only after their BOM.
ENCODINGS = {"utf_32": math.inf, "utf_16": math.inf, "utf_8": 2.5, "cp1252": 0.5, "utf_16_le": 0.2, "utf_16_be": 0.2}
_WHOLE_CHARACTERS = re.compile(rb"\A(?:.*[\0-\x7f]{2})?", re.DOTALL)  # two ASCII bytes end a character in all of them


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
        encoding = _encoding(_sample(raw), path)
        raw.seek(0)
        stream = io.TextIOWrapper(raw, "utf_8_sig" if encoding == "utf_8" else encoding)
        try:
            yield stream
        except UnicodeDecodeError as error:
            raw.seek(0)
            name = "Windows-1252" if encoding == "cp1252" else encoding.upper().replace("_", "-")
            line = _bad_line(raw, encoding)
            raise MoDError(f"{path}, line {line} is not valid {name}. Fix it, or save the file as UTF-8.") from error


def lines(stream: TextIO, path: Path) -> Iterator[str]:
    """The lines of a table. One that is too long for a row is refused before the rest of it is read."""
    for number, line in enumerate(iter(lambda: stream.readline(limits.ROW_CHARS + 1), ""), 1):
        limits.check_size(len(line), f"{path}, line {number}")
        yield line


def _encoding(sample: bytes, path: Path) -> str:
    matches = from_bytes(sample, cp_isolation=list(ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    fitting = [match.encoding for match in matches if match.chaos < ENCODINGS[match.encoding]]
    if sample.startswith(b"%PDF-") or (not fitting and b"\0" in sample):
        raise NotTextError(f"{path} is a binary file. Give plain text, JSON, JSON Lines, CSV, TSV or Parquet.")
    if not fitting:
        raise MoDError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return max(fitting, key=ENCODINGS.__getitem__)


def _sample(raw: BinaryIO) -> bytes:
    """Whole characters from the first place that says anything about the encoding: an accent may come late."""
    sample = b""
    for sample in islice(iter(lambda: raw.read(BLOCK_BYTES), b""), ASCII_BLOCKS):
        if not sample.isascii():
            break
    if more := raw.read(BLOCK_BYTES):
        whole = _WHOLE_CHARACTERS.findall(sample + more)[0]
        return whole + bytes(-len(whole) % 4)
    return sample


def _bad_line(raw: BinaryIO, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with suppress(UnicodeDecodeError):
        while part := raw.readline(BLOCK_BYTES):
            line += decoder.decode(part).count("\n")
    return line
