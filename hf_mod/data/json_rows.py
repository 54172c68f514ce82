"""Rows from JSON and JSON Lines. The content tells which it is, since either goes by either suffix."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

from hf_mod.model.errors import MoDError

from .columns import is_chat, known_columns
from .decode import open_text, suffix
from .json_scanner import DECODER, GAP, Scanner, invalid_json
from .rows import Row

LINE_CHARS = 1 << 20  # a longer first line may be the whole file
HEAD_ITEMS = 8  # enough to tell a list of messages from a list of rows


def json_rows(path: Path, column: str | None) -> Iterator[Row]:
    with open_text(path) as stream:
        by_line = _one_per_line(stream, path)
        stream.seek(0)
        if by_line:
            for number, line in enumerate(stream, 1):
                yield from (_row(value, f"{path}, line {number}") for value in _values(line.rstrip(), path, number))
            return
        with open_text(path) as second:
            yield from _scanned_rows(Scanner(stream, path), Scanner(second, path), path, column)


def _one_per_line(stream: TextIO, path: Path) -> bool:
    lines = iter(lambda: stream.readline(LINE_CHARS), "")
    head = list(islice(filterfalse(GAP.fullmatch, lines), 2))
    if len(head) < 2 or not head[0].endswith("\n"):
        return False
    first = head[0]
    try:
        DECODER.decode(first)
    except ValueError:
        return suffix(path) != ".json" and first.strip() != "{" and not first.lstrip().startswith("[")
    return True


def _values(text: str, path: Path, line: int) -> Iterator[Any]:
    """Every value on one line."""
    end = 0
    while (gap := GAP.match(text, end)) and gap.end() < len(text):
        try:
            value, end = DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise invalid_json(path, line, error.colno, error.msg) from error
        yield value


def _scanned_rows(scanner: Scanner, scout: Scanner, path: Path, column: str | None) -> Iterator[Row]:
    """The rows of each top-level value. Whether an object wraps rows shows only at its end, so `scout` goes first."""
    while opening := scanner.peek(GAP):
        where = f"{path}, line {scanner.line}"
        wrapped = None
        if opening == "{":
            scout.skip_to(scanner.offset)
            wrapped = _wrapped_rows(scout, column)
        if wrapped is not None:
            scanner.skip_to(wrapped)
            yield from _numbered(scanner.items(), path)
            scanner.skip_to(scout.offset)
        elif opening == "[":
            items = scanner.items()
            head = list(islice(items, HEAD_ITEMS))
            yield from [_row([*head, *items], where)] if is_chat(head) else _numbered(chain(head, items), path)
        else:
            yield _row(scanner.value(), where)


def _wrapped_rows(scanner: Scanner, column: str | None) -> int | None:
    """Pass over an object. Returns the offset of the array of rows that it wraps, or None if it is itself a row."""
    names, arrays = [], []
    for name in scanner.keys():  # noqa: SIM118
        names.append(name)
        if scanner.peek() == "[":
            offset = scanner.offset
            arrays.append((offset, [item for index, item in enumerate(scanner.items()) if index < HEAD_ITEMS]))
        else:
            scanner.value()
    if len(names) > 1:  # beside other fields, a list of strings is more likely tags than rows
        arrays = [(offset, head) for offset, head in arrays if head and isinstance(head[0], dict)]
    if known_columns(names, column) or len(arrays) != 1 or is_chat(arrays[0][1]):
        return None
    return arrays[0][0]


def _numbered(items: Iterable[Any], path: Path) -> Iterator[Row]:
    return (_row(item, f"{path}, item {number}") for number, item in enumerate(items, 1))


def _row(value: Any, where: str) -> Row:
    if isinstance(value, dict):
        return where, value
    if is_chat(value):
        return where, {"messages": value}
    if value is None or isinstance(value, str):
        return where, {"text": value}
    raise MoDError(f'{where} is neither an object nor a string. Write rows like {{"text": "..."}}.')
