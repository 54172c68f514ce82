"""Rows from CSV and TSV. Every cell stays a string, so `NA` and `007` survive."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple, TextIO

from hf_mod.model.errors import MoDError

from .columns import known_columns, normal
from .decode import open_text, suffix
from .rows import SAMPLE_ROWS, Row

_NOT_A_ROW = re.compile(r"sep=.?|```\w*")  # Excel's hint, and the fence around a pasted table


class _Layout(NamedTuple):
    """One way to read the file."""

    dialect: dict[str, Any]
    line: int  # of the header
    header: list[str]
    known: bool  # the header names the text
    regular: bool  # the first rows all fit the header


def csv_rows(path: Path, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # the default refuses cells over 128 KiB
    with open_text(path) as stream:
        layouts = [layout for dialect in _dialects(path) if (layout := _layout(stream, dialect, path, column))]
        if not layouts:
            # Either the file is blank, or its first line is broken and reading it says so.
            next(_records(stream, _dialects(path)[0], path), None)
            return
        # csv.Sniffer counts characters, which the commas in prose defeat.
        layout = max(layouts, key=lambda each: (each.known, not each.known and _filled(each.header) > 1, each.regular))
        header = layout.header
        if not layout.known and column is None and any(map(_is_sentence, header)):
            raise MoDError(
                f'{path}, line {layout.line} looks like data, not a header. Add a header line with a "text" column, '
                "or choose with --column."
            )
        names = _unique(header)
        for line, cells in _records(stream, layout.dialect, path):
            if line <= layout.line or cells == header:  # joined files repeat their header
                continue
            if not _fits(cells, header):
                raise MoDError(
                    f"{path}, line {line} has {len(cells)} cells where the header has {len(header)}. Fix it: "
                    f"a cell that holds {layout.dialect['delimiter']!r} or a line break needs double quotes."
                )
            yield f"{path}, line {line}", dict(zip(names, cells, strict=False))


def _dialects(path: Path) -> list[dict[str, Any]]:
    quoted: list[dict[str, Any]] = [{"delimiter": delimiter} for delimiter in ",;\t|"]
    # Much TSV is written without quoting, so a cell may start with a quotation mark.
    tabs: list[dict[str, Any]] = [{"delimiter": "\t"}, {"delimiter": "\t", "quoting": csv.QUOTE_NONE}]
    return tabs + quoted if suffix(path) == ".tsv" else quoted


def _records(stream: TextIO, dialect: dict[str, Any], path: Path) -> Iterator[tuple[int, list[str]]]:
    """The non-empty records from the top of the file, each with the line where it starts."""
    stream.seek(0)
    reader = csv.reader(stream, strict=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if _filled(cells) and not _NOT_A_ROW.fullmatch("".join(cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise MoDError(
            f'{path}, line {line} has a stray or unclosed quote. Close it, and write "" for a quote inside a cell.'
        ) from error


def _layout(stream: TextIO, dialect: dict[str, Any], path: Path, column: str | None) -> _Layout | None:
    sample: list[tuple[int, list[str]]] = []
    parsed = False
    with suppress(MoDError):
        sample.extend(islice(_records(stream, dialect, path), SAMPLE_ROWS))
        parsed = True
    if not sample:
        return None
    index = _header_index(sample, column)
    (line, header), body = sample[index], [cells for _, cells in sample[index + 1 :]]
    # Typed as `a, b`: every second cell has the space, unless it was quoted.
    second = [cells[1] for cells in (header, *body) if len(cells) > 1 and cells[1]]
    spaced = all(cell[0] == " " or {dialect["delimiter"], '"', "\n"} & set(cell) for cell in second)
    if second and second[0][0] == " " and spaced and "skipinitialspace" not in dialect:
        return _layout(stream, dialect | {"skipinitialspace": True}, path, column)
    regular = parsed and all(_fits(cells, header) for cells in body)
    return _Layout(dialect, line, header, bool(known_columns(header, column)), regular)


def _header_index(sample: list[tuple[int, list[str]]], column: str | None) -> int:
    """Where the header is, below any titles: those have fewer cells than the table, or a blank line under them."""
    width = min(2, median_low(_filled(cells) for _, cells in sample))
    for index, (line, cells) in enumerate(sample[:10]):
        above = sample[index - 1]
        if known_columns(cells, column) and (
            index == 0 or line > above[0] + 1 or _filled(above[1]) < max(2, _filled(cells))
        ):
            return index
    for index, ((line, cells), (next_line, _)) in enumerate(pairwise(sample[:10])):
        narrow = _filled(cells) + (not cells[0]) < width  # pandas leaves the first header cell empty
        title = cells[0].startswith("# ") or (" " in cells[0].strip() and next_line > line + 1)
        if not narrow and not (title and _filled(cells) == 1):
            return index
    return 0


def _unique(header: list[str]) -> list[str]:
    """Names that keep every cell in a dict. Repeats differ in trailing spaces only, so they still count as repeats."""
    return [
        name + " " * header[:index].count(name) if normal(name) else f"column {index + 1}"
        for index, name in enumerate(header)
    ]


def _fits(cells: list[str], header: list[str]) -> bool:
    named = max(index for index, name in enumerate(header, 1) if name.strip())
    return len(cells) >= named and not _filled(cells[len(header) :])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 4 or (" " in cell.strip() and cell.rstrip().endswith((".", "!", "?")))
