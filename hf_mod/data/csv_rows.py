"""Rows from CSV and TSV. Every cell stays a string, so `NA` and `007` survive."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from hf_mod.model.errors import MoDError

from . import limits
from .columns import is_number, is_row, listed, normal
from .decode import lines
from .rows import Row

_HEADER_FIRST = "The header must be the first line: remove any title, comment or code fence above it"


def csv_rows(stream: TextIO, path: Path, column: str | None) -> Iterator[Row]:
    records = _records(stream, path)
    where, header = next(records, ("", []))
    below = list(islice(records, 1))
    if below and not is_row(header, column) and not _is_header(header, below[0][1]):
        raise MoDError(
            f'{where} ("{listed(filter(None, header))}") may be a title or data. {_HEADER_FIRST}, or add one. '
            "If this is the header, name its column with --column."
        )
    names, width = _unique(header), max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    for where, cells in chain(below, records):
        if [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:  # joined files repeat their header
            continue
        if len(cells) < width or any(map(str.strip, cells[len(header) :])):
            raise MoDError(
                f"{where} has {len(cells)} cells where the header has {len(header)}. {_HEADER_FIRST}. "
                "A cell that holds the separator or a line break needs double quotes."
            )
        yield where, dict(zip(names, cells, strict=False))


def _records(stream: TextIO, path: Path) -> Iterator[tuple[str, list[str]]]:
    """The records that are not blank, each with the line where it starts."""
    header = next(filter(str.strip, lines(stream, path)), "")
    separator = max("\t;|,", key=header.count)  # a tab if there is one column, in which a comma is then text
    stream.seek(0)
    csv.field_size_limit(limits.ROW_CHARS)
    reader = csv.reader(
        lines(stream, path), delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True
    )
    where = f"{path}, line 1"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield where, cells
            where = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_long(where) from error
        raise MoDError(
            f'{where} has a stray or unclosed quote. Put the cell in double quotes, and write "" for a quote inside it.'
        ) from error


def _unique(header: list[str]) -> list[str]:
    """Names that keep every cell in a dict. Repeats differ in trailing spaces only, so they still count as repeats."""
    seen: Counter[str] = Counter()
    names = []
    for index, name in enumerate(header, 1):
        names.append(name + " " * seen[name] if normal(name) else f"column {index}")
        seen[name] += 1
    return names


def _is_header(cells: list[str], below: list[str]) -> bool:
    """Whether a first line of unknown names is surely the header. A title would make one column of a whole table."""
    if cells[0].strip() and not any(map(str.strip, cells[1:])):
        return len(cells) == 1 and cells[0].strip().isidentifier() and not re.search(r"[,;|][^\s\d]", below[0])
    if any(cell.strip() and not name.strip() for name, cell in zip(cells[1:], below[1:], strict=False)):
        return False  # names of groups; pandas leaves only the first column without a name
    return not any(_is_value(cell) for cell in cells if cell.strip())


def _is_value(cell: str) -> bool:
    """Whether a cell is a number or a sentence, and so hardly a column's name."""
    return is_number(cell) or len(cell.split()) > 4 or (" " in cell.strip() and cell.rstrip().endswith((".", "!", "?")))
