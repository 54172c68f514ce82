"""Files as bytes or as text, gzipped or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from hf_mod.model.errors import MoDError

from . import limits

_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a]")


class NotTextError(MoDError):
    """A file that cannot be read as text. Folders and globs pass over it, unless its suffix says that it is data."""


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
    """The text of a UTF-8, UTF-16 or UTF-32 file, without its BOM and with `\\n` for every newline."""
    with open_bytes(path) as raw:
        head = raw.read(4096)
        raw.seek(0)
        encoding = json.detect_encoding(head)  # from the first four bytes; it never guesses a code page
        if len(_CONTROL.findall(head.decode(encoding, "ignore"))) > 1 + len(head) // 50:
            raise _binary(path)
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeDecodeError as error:
            if b"\0" in head:
                raise _binary(path) from error
            before = " ".join(error.object[: error.start].decode(error.encoding, "ignore")[-30:].split())
            raise NotTextError(
                f"{path} is not valid {error.encoding.upper()}: it has the byte {error.object[error.start]:#04x} after "
                f'"{before}". Save it as UTF-8, which in Excel is "CSV UTF-8".'
            ) from error


def _binary(path: Path) -> NotTextError:
    return NotTextError(
        f"{path} is a binary file, or UTF-16 that is damaged or has no BOM. Give text in UTF-8, or Parquet."
    )


def lines(stream: TextIO, path: Path) -> Iterator[str]:
    """The lines of a table. One that is too long for a row is refused before the rest of it is read."""
    for number, line in enumerate(iter(lambda: stream.readline(limits.ROW_CHARS + 1), ""), 1):
        limits.check_size(len(line), f"{path}, line {number}")
        yield line
