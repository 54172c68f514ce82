"""JSON text, decoded a value at a time from a buffer that slides over the file.

The standard decoder does the parsing. Unlike streaming parsers, it takes what Python and pandas write (NaN, half a
surrogate pair), and its errors have a position.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from hf_mod.model.errors import MoDError

BLOCK_CHARS = 1 << 18
MARGIN_CHARS = 16  # this near the buffer's end, a number, a literal or an escape may be cut short

DECODER = json.JSONDecoder(strict=False)  # allows raw tabs inside strings
# Between top-level values: the BOM that joined files leave, the fence around pasted JSON, and comments.
GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|```\w*|(?://|#).*)*+")
_SPACE = re.compile(r"\s*")


def invalid_json(path: Path, line: int, column: int, reason: str) -> MoDError:
    return MoDError(
        f"{path}, line {line} is not valid JSON ({reason.removesuffix(' at')} at column {column}). "
        "Fix or remove that line."
    )


class Scanner:
    """A place in a JSON file, which only moves forward."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self._stream, self._path = stream, path
        self._buffer, self._at = "", 0
        self.offset, self.line, self._column = 0, 1, 1

    def peek(self, skip: re.Pattern[str] = _SPACE) -> str:
        """Move past space, and return the next character. It is empty at the end of the file."""
        while True:
            end = space.end() if (space := skip.match(self._buffer, self._at)) else self._at
            if end + MARGIN_CHARS <= len(self._buffer) or not self._read():
                self._move(end)
                return self._buffer[end : end + 1]

    def skip_to(self, offset: int) -> None:
        while self.offset < offset and (self._at < len(self._buffer) or self._read()):
            self._move(min(len(self._buffer), self._at + offset - self.offset))

    def value(self) -> Any:
        """The next value, whole."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + MARGIN_CHARS > len(self._buffer) or error.msg.startswith("Unterminated string")
                if cut and self._read():
                    continue
                self._move(error.pos)
                raise self._error(error.msg) from error
            if end + MARGIN_CHARS <= len(self._buffer) or not self._read():
                self._move(end)
                return value

    def items(self) -> Iterator[Any]:
        """The values of the array that comes next."""
        return (self.value() for _ in self._entries("[", "]"))

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads the value after each."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._error("Expecting property name enclosed in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            if not self.peek():
                raise MoDError(
                    f"{self._path} ends at line {self.line} without its closing {closing}. "
                    "Add it, or download or export the file again."
                )
            yield
            if self.peek() not in (closing, ""):
                self._take(",")
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._error(f"Expecting '{mark}' delimiter")
        self._move(self._at + 1)

    def _move(self, to: int) -> None:
        if lines := self._buffer.count("\n", self._at, to):
            self.line, self._column = self.line + lines, to - self._buffer.rindex("\n", self._at, to)
        else:
            self._column += to - self._at
        self.offset, self._at = self.offset + to - self._at, to

    def _read(self) -> bool:
        # Doubling keeps the repeated attempts at one large value linear in its size.
        block = self._stream.read(max(BLOCK_CHARS, len(self._buffer) - self._at))
        if block:
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)

    def _error(self, reason: str) -> MoDError:
        return invalid_json(self._path, self.line, self._column, reason)
