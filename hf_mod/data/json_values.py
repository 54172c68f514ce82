"""JSON text to values, within the limits on a row: from a string with `json`, or from a stream with `ijson`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from hf_mod.model.errors import MoDError

from . import limits

BLOCK_CHARS = 1 << 16

# Between top-level values: the BOM that joined files leave, the fence around pasted JSON, and comments.
GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|```\w*|(?://|#).*)*+")
_DECODER = json.JSONDecoder(strict=False)  # allows raw tabs inside strings
# What people and Python write but ijson refuses. None of these patterns can match the ordinary text of a string.
_MENDS: tuple[tuple[re.Pattern[str], Any], ...] = (
    (re.compile(r"\n[ \t\ufeff]*(?:```\w*|(?://|#).*|\x1a|\ufeff)"), "\n"),
    (re.compile(r",(?=[ \t]*\n\s*[\]}])"), ""),
    (re.compile(r'":(?<=\w":) ?(?:NaN|-?Infinity)'), '":null'),
    (re.compile(r'":(?<=\w":) ?(-?9\d{18}|-?\d{20,}+)(?![\d.eE])'), r'":"\1"'),  # a hash may pass 63 bits
    # Half a surrogate pair. Whole pairs and escaped backslashes are matched to step over them.
    (
        re.compile(r"(?i)\\(?:(\\|ud[89ab]\w\w\\ud[c-f]\w\w)|ud[89a-f]\w\w)"),
        lambda match: match[0] if match[1] else "\ufffd",
    ),
)
_DEEPER = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}

Event = tuple[str, Any]


def string_values(text: str, where: str) -> Iterator[Any]:
    """Every value in the text."""
    end = 0
    while (gap := GAP.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise _invalid(where, f"{error.msg.removesuffix(' at')} at column {error.colno}") from error
        except ValueError as error:
            raise _invalid(where, "a number has too many digits") from error
        except RecursionError as error:
            raise limits.too_deep(where) from error
        if text.count("[", gap.end(), end) + text.count("{", gap.end(), end) > limits.DEPTH:
            limits.check_depth(value, where)
        yield value


def embedded(cell: Any, where: str) -> Any:
    """The value of JSON that is held in a string, as CSV and OpenAI's files have it. Other cells stay as they are."""
    if not isinstance(cell, str):
        return cell
    values = list(string_values(cell, where))
    return values[0] if len(values) == 1 else values


class Stream:
    """The events of a JSON file, and the values that they make up."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self._stream, self._path, self._line = stream, path, 0
        self.size = 0  # characters parsed since the last row; the reader of rows resets it
        self.events = self._events()

    @property
    def where(self) -> str:
        return f"{self._path}, line {max(1, self._line)}"

    def value(self, event: Event) -> Any:
        """The value that starts with this event."""
        builder, depth = ijson.ObjectBuilder(), 0
        while True:
            builder.event(*event)
            depth += _DEEPER.get(event[0], 0)
            if depth > limits.DEPTH:
                raise limits.too_deep(self.where)
            if not depth:
                return builder.value
            event = next(self.events)

    def entries(self) -> Iterator[Event]:
        """The first event of each item or key of what has just been opened. The caller reads the rest of it."""
        while (event := next(self.events))[0] not in ("end_array", "end_map"):
            yield event

    def _events(self) -> Iterator[Event]:
        found = ijson.sendable_list()
        parser = ijson.basic_parse_coro(found, multiple_values=True, allow_comments=True, use_float=True)
        started = False
        for block in self._blocks():
            for line in block.splitlines(keepends=True):  # by line, to know where an error is
                self.size += len(line)
                limits.check_size(self.size, self.where)
                try:
                    parser.send(line.encode())
                except ijson.JSONError as error:
                    reason = re.sub(r"(?s)^.*?error: |\.?(\n|\\n).*", "", str(error))
                    raise _invalid(self.where, reason) from error
                started |= bool(found)
                yield from found
                found.clear()
                self._line += line.endswith("\n")
        try:
            parser.close()
        except ijson.JSONError as error:
            if started:
                raise MoDError(f"{self._path} ends in the middle of a value. Download or export it again.") from error
        yield from found

    def _blocks(self) -> Iterator[str]:
        """The mended text, cut before a comma or a brace, which no mend spans."""
        held = "\n"
        # ijson scans an unfinished string again with each block. Blocks that double keep that linear.
        while block := self._stream.read(min(max(BLOCK_CHARS, self.size + len(held)), limits.ROW_CHARS // 8)):
            text = held + block
            at = max(0, *(text.rfind(mark, 0, -BLOCK_CHARS // 16) for mark in ",{"))
            held = text[at:]
            limits.check_size(len(held), self.where)
            yield _mended(text[:at])
        yield _mended(held)


def _mended(text: str) -> str:
    for pattern, replacement in _MENDS:
        text = pattern.sub(replacement, text)
    return text


def _invalid(where: str, reason: str) -> MoDError:
    return MoDError(f"{where} is not valid JSON ({reason}). Fix or remove that line.")
