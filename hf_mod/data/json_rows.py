"""Rows from JSON and JSON Lines. The content tells which it is, since either goes by either suffix."""

from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

from hf_mod.model.errors import MoDError

from .columns import is_chat, known_columns
from .decode import lines, suffix
from .json_values import GAP, Stream, string_values
from .rows import Row

WHOLE_CHARS = 1 << 20  # a longer first line may be the whole file, and a longer list in an object its rows


def json_rows(stream: TextIO, path: Path, column: str | None) -> Iterator[Row]:
    by_line = _one_per_line(stream, path)
    stream.seek(0)
    if by_line:
        for number, line in enumerate(lines(stream, path), 1):
            where = f"{path}, line {number}"
            yield from (_row(value, where) for value in string_values(line.rstrip(), where))
        return
    json = Stream(stream, path)
    for event in json.events:
        where = json.where
        if event[0] == "start_map":
            yield from _object_rows(json, path, column)
        elif event[0] == "start_array":
            items = map(json.value, json.entries())
            head = list(islice(items, 1))
            yield from [_row([*head, *items], where)] if is_chat(head) else _numbered(chain(head, items), json, path)
        else:
            yield _row(event[1], where)
        json.size = 0


def _one_per_line(stream: TextIO, path: Path) -> bool:
    head = list(islice(filterfalse(GAP.fullmatch, iter(lambda: stream.readline(WHOLE_CHARS), "")), 2))
    if len(head) < 2 or not head[0].endswith("\n"):
        return False
    try:
        list(string_values(head[0], ""))
    except MoDError:
        return suffix(path) != ".json" and head[0].strip() != "{" and not head[0].lstrip().startswith("[")
    return True


def _object_rows(json: Stream, path: Path, column: str | None) -> Iterator[Row]:
    """An object is one row, unless it only wraps a list of them. A long list is read before the object ends."""
    where, streamed = json.where, None
    fields: dict[str, Any] = {}
    for _, name in json.entries():
        if (event := next(json.events))[0] != "start_array":
            fields[name] = json.value(event)
            continue
        items, tried = map(json.value, json.entries()), False
        fields[name] = head = []
        for item in items:
            head.append(item)
            if not tried and json.size > WHOLE_CHARS:
                tried = True
                if _wrapped(fields, column) == name:
                    streamed = name
                    yield from _numbered(chain(head, items), json, path)
    wrapped = _wrapped(fields, column)
    if streamed is None:
        yield from [(where, fields)] if wrapped is None else _numbered(fields[wrapped], json, path)
    elif wrapped != streamed:
        raise MoDError(f'{where} holds more than the rows under "{streamed}". Save each list of rows as its own file.')


def _wrapped(fields: dict[str, Any], column: str | None) -> str | None:
    """The name of the one list of rows in an object that is not a row itself."""
    lists = [name for name, value in fields.items() if isinstance(value, list)]
    if len(fields) > 1:  # beside other fields, a list of strings is more likely tags than rows
        lists = [name for name in lists if fields[name] and isinstance(fields[name][0], dict)]
    return None if known_columns(fields, column) or len(lists) != 1 or is_chat(fields[lists[0]]) else lists[0]


def _numbered(items: Iterable[Any], json: Stream, path: Path) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        json.size = 0
        yield _row(item, f"{path}, item {number}")


def _row(value: Any, where: str) -> Row:
    if isinstance(value, dict):
        return where, value
    if is_chat(value):
        return where, {"messages": value}
    if value is None or isinstance(value, str):
        return where, {"text": value}
    raise MoDError(f'{where} is neither an object nor a string. Write rows like {{"text": "..."}}.')
