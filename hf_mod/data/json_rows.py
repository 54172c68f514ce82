"""Rows from JSON and JSON Lines. Either goes by either suffix: `datasets` saves JSON Lines as `.json`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from hf_mod.model.errors import MoDError

from . import limits
from .columns import is_chat, is_row
from .decode import lines, suffix
from .json_values import json_values
from .rows import Row

BLOCK_CHARS = 1_000_000


def json_rows(stream: TextIO, path: Path, column: str | None) -> Iterator[Row]:
    by_line = _is_json_lines(stream, path)
    stream.seek(0)
    if by_line:
        for number, line in enumerate(lines(stream, path), 1):
            where = f"{path}, line {number}"
            yield from (_row(value, where) for value in json_values(line.rstrip(), where))
        return
    text = "".join(islice(iter(lambda: stream.read(BLOCK_CHARS), ""), limits.JSON_CHARS // BLOCK_CHARS))
    if stream.read(1):
        raise MoDError(f"{path} is JSON of over {limits.JSON_CHARS:,} characters. Save it as JSON Lines or Parquet.")
    items = (item for value in json_values(text, str(path), whole_file=True) for item in _items(value, column))
    yield from (_row(item, f"{path}, item {number}") for number, item in enumerate(items, 1))


def _is_json_lines(stream: TextIO, path: Path) -> bool:
    """Whether the first line is a whole value with more below it, or the suffix says so and that line agrees."""
    head = list(islice(filter(str.strip, iter(lambda: stream.readline(limits.ROW_CHARS), "")), 2))
    if len(head) < 2:
        return suffix(path) != ".json" and "".join(head).lstrip().startswith("{")
    try:
        return bool(list(json_values(head[0], "")))
    except MoDError:
        return suffix(path) != ".json" and head[0].strip() != "{" and not head[0].lstrip().startswith("[")


def _items(value: Any, column: str | None) -> list[Any]:
    """The rows of an array, of a table stored by column, or of an object that only wraps them. Else it is one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not is_chat(value[:1]) else [value]
    lists = {name: cell for name, cell in value.items() if isinstance(cell, list) and not is_chat(cell)}
    if is_row(value, column):
        by_column = len(lists) == len(value) and len(set(map(len, lists.values()))) == 1
        return (
            [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
            if by_column
            else [value]
        )
    # Beside other fields, a list of strings is more likely tags than rows.
    wrapped = [cell for cell in lists.values() if len(value) == 1 or (cell and isinstance(cell[0], dict))]
    return wrapped[0] if len(wrapped) == 1 else [value]


def _row(value: Any, where: str) -> Row:
    limits.check_depth(value, where)
    if isinstance(value, dict):
        return where, value
    if is_chat(value):
        return where, {"messages": value}
    if value is None or isinstance(value, str):
        return where, {"text": value}
    raise MoDError(f'{where} is neither an object nor a string. Write rows like {{"text": "..."}}.')
