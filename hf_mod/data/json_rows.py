"""Rows from JSON and JSON Lines. The content tells which it is, since either goes by either suffix."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_mod.errors import MoDError

from .columns import is_chat, known_columns
from .decode import open_text, suffix
from .rows import Row

_DECODER = json.JSONDecoder(strict=False)  # allows raw tabs inside strings
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # joined files leave a BOM between values


def json_rows(path: Path, column: str | None) -> Iterator[Row]:
    with open_text(path) as stream:
        lines = ((number, line) for number, line in enumerate(stream, 1) if line.strip())
        head = list(islice(lines, 2))
        if len(head) == 2 and _one_per_line(head[0][1], path):
            for number, line in chain(head, lines):
                yield from (_row(value, where) for where, value in _values(line.rstrip(), path, number))
            return
        stream.seek(0)
        for where, value in _values(stream.read(), path, 1):
            items = _items(value, column)
            if items is None:
                yield _row(value, where)
            else:
                yield from (_row(item, f"{path}, item {number}") for number, item in enumerate(items, 1))


def _one_per_line(first: str, path: Path) -> bool:
    try:
        _DECODER.decode(first)
    except ValueError:
        return suffix(path) != ".json" and first.strip() != "{" and not first.lstrip().startswith("[")
    return True


def _values(text: str, path: Path, line: int) -> Iterator[tuple[str, Any]]:
    """Every top-level value of a text that starts at `line`."""
    first, start, end = line, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise MoDError(
                f"{path}, line {first + error.lineno - 1} is not valid JSON "
                f"({error.msg.removesuffix(' at')} at column {error.colno}). Fix or remove that line."
            ) from error
        yield f"{path}, line {line}", value


def _items(value: Any, column: str | None) -> list[Any] | None:
    """The rows inside an array, or inside an object that wraps one. None if the value is itself a row."""
    if isinstance(value, list):
        return None if is_chat(value) else value
    if not isinstance(value, dict) or known_columns(value, column):
        return None
    lists = [cell for cell in value.values() if isinstance(cell, list)]
    if len(value) > 1:  # beside other fields, a list of strings is more likely tags than rows
        lists = [cell for cell in lists if cell and isinstance(cell[0], dict)]
    return _items(lists[0], column) if len(lists) == 1 else None


def _row(value: Any, where: str) -> Row:
    if isinstance(value, dict):
        return where, value
    if is_chat(value):
        return where, {"messages": value}
    if value is None or isinstance(value, str):
        return where, {"text": value}
    raise MoDError(f'{where} is neither an object nor a string. Write rows like {{"text": "..."}}.')
