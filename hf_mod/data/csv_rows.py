"""Rows from CSV and TSV. Every cell stays a string, so `NA` and `007` survive."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple, TextIO

from hf_mod.model.errors import MoDError

from . import limits
from .columns import known_columns, normal
from .decode import lines
from .rows import SAMPLE_ROWS, Row

TOP_LINES = 10  # the header is among these
SNIFFED_CHARS = 2_000

_NOT_A_ROW = re.compile(r"\s*(sep=.?|```\w*|)\s*")  # Excel's hint, the fence around a pasted table, or nothing


class _Line(NamedTuple):
    """A line at the top of the file, read as if it were the header."""

    number: int
    dialect: dict[str, Any]
    cells: list[str]


def csv_rows(stream: TextIO, path: Path, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # the default refuses cells over 128 KiB
    filled = (_sniffed(number, line) for number, line in enumerate(lines(stream, path), 1))
    if not (top := list(islice((line for line in filled if _is_row(line.cells)), TOP_LINES))):
        return
    start, dialect, _ = _header(top, column)
    if dialect["delimiter"] == "\t" and not _is_quoted(_records(stream, start, dialect, path)):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _records(stream, start, dialect, path)
    _, header = next(records)
    if column is None and not known_columns(header, None) and any(map(_is_sentence, header)):
        raise MoDError(
            f'{path}, line {start} looks like data, not a header. Add a header line with a "text" column, '
            "or choose with --column."
        )
    names, named = _unique(header), max(index for index, name in enumerate(header, 1) if name.strip())
    for line, cells in records:
        if cells == header:  # joined files repeat their header
            continue
        if len(cells) < named or _filled(cells[len(header) :]):
            raise MoDError(
                f"{path}, line {line} has {len(cells)} cells where the header has {len(header)}. Fix it: "
                f"a cell that holds {dialect['delimiter']!r} or a line break needs double quotes."
            )
        yield f"{path}, line {line}", dict(zip(names, cells, strict=False))


def _sniffed(number: int, line: str) -> _Line:
    # One line at a time: over several, the commas in prose defeat the sniffer.
    line, sniffer = line[:SNIFFED_CHARS].rstrip("\n"), csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]
    dialect: dict[str, Any]
    try:
        found = sniffer.sniff(line, "".join(sniffer.preferred))
        dialect = {"delimiter": found.delimiter, "skipinitialspace": bool(found.skipinitialspace)}
    except csv.Error:
        dialect = {"delimiter": "\x1f"}  # one column, in which a comma is text
    return _Line(number, dialect, [] if _NOT_A_ROW.fullmatch(line) else next(csv.reader([line], **dialect)))


def _header(top: list[_Line], column: str | None) -> _Line:
    """The first line below any titles: those have fewer cells than the table, or a blank line under them."""
    for above, line in zip([None, *top], top, strict=False):
        apart = not above or line.number > above.number + 1 or _filled(above.cells) < max(2, _filled(line.cells))
        if apart and known_columns(line.cells, column):
            return line
    width = min(2, median_low(_filled(line.cells) for line in top))
    for (number, dialect, cells), below in pairwise(top):
        # pandas leaves the first header cell empty. A sentence with a comma in it is no header.
        narrow = _filled(cells) + (not cells[0]) < width and not any(map(_is_sentence, below.cells))
        title = cells[0].startswith("# ") or (" " in cells[0].strip() and below.number > number + 1)
        if not narrow and not (title and _filled(cells) == 1):
            return _Line(number, dialect, cells)
    return top[0]


def _records(stream: TextIO, start: int, dialect: dict[str, Any], path: Path) -> Iterator[tuple[int, list[str]]]:
    """The non-empty records from a line on, each with the line where it starts."""
    line, size = start, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for text in islice(lines(stream, path), start - 1, None):
            size += len(text)
            limits.check_size(size, f"{path}, line {line}")
            yield text

    stream.seek(0)
    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            if _is_row(cells):
                yield line, cells
            line, size = start + reader.line_num, 0
    except csv.Error as error:
        raise MoDError(
            f'{path}, line {line} has a stray or unclosed quote. Close it, and write "" for a quote inside a cell.'
        ) from error


def _is_quoted(records: Iterator[tuple[int, list[str]]]) -> bool:
    """Much TSV is written without quoting, so a cell may start with a quotation mark."""
    try:
        for _ in islice(records, SAMPLE_ROWS):
            pass
    except MoDError:
        return False
    return True


def _unique(header: list[str]) -> list[str]:
    """Names that keep every cell in a dict. Repeats differ in trailing spaces only, so they still count as repeats."""
    seen: Counter[str] = Counter()
    names = []
    for index, name in enumerate(header, 1):
        names.append(name + " " * seen[name] if normal(name) else f"column {index}")
        seen[name] += 1
    return names


def _is_row(cells: list[str]) -> bool:
    return not _NOT_A_ROW.fullmatch("".join(cells).strip())


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 4 or (" " in cell.strip() and cell.rstrip().endswith((".", "!", "?")))
