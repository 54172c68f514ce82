"""Which columns of each row are read. A row is judged by its own filled cells, wherever in the file it is."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from hf_mod.model.errors import MoDError

from . import columns
from .cells import is_history, read_cells, read_chat, row_document
from .columns import CHATS, PROMPTS, REPLIES, first, known_columns, listed, may_be_text, normal
from .pieces import Chat, Piece, bounded
from .tally import Tally

SAMPLE_ROWS = 100
SAMPLE_CHARS = 1 << 24

Row = tuple[str, dict[str, Any]]  # where it is, for messages, and its cells


def row_documents(rows: Iterable[Row], column: str | None, source: str, tally: Tally) -> Iterator[Piece]:
    """One document for each row that has any text."""
    rows = (row for row in rows if not all(map(_is_blank, row[1].values())))
    if not (sample := list(_sample(rows, column))):
        return
    table = _Table([row for _, row in sample], column, source)
    for where, row in chain(sample, rows):
        cells = filled(row)
        names = table.columns(cells, row, where)
        check_unique(names, row, where)
        if column is None and _is_undesirable(cells, names):
            tally.skipped["rows labelled undesirable"] += 1
            continue
        parts = read_cells(cells, names, where) if column or not first(CHATS, names) else read_chat(cells, names, where)
        document, read = row_document(cells, parts, table.prompts(list(parts)), where, tally)
        if document is None:
            tally.skipped["rows without text"] += 1
            continue
        tally.add(read, (name for name in cells if name not in read))
        yield from [document] if isinstance(document, Chat) else bounded(document)


class _Table:
    """What a row cannot tell by itself: whether it is half of a pair, and whether a column is the only one of text."""

    def __init__(self, sample: list[dict[str, Any]], column: str | None, source: str) -> None:
        names = dict.fromkeys(name for row in sample for name in row)
        self._seen = set(map(normal, names))
        self._usual = {name for cells in map(filled, sample) if known_columns(cells, column) for name in cells}
        self._named = [] if column is None else columns.wanted_columns(column, self._seen)
        self._only: list[str] = []
        missing = [name for name in self._named if name not in self._seen]
        if column is None and not self._usual and not known_columns(names, None):
            self._only = list({name for row in sample for name in _texts(filled(row))})
            missing = ["text"] * (len(self._only) != 1)
        if missing:
            raise MoDError(f'{source} has no "{missing[0]}" column. It has: {listed(names)}. Choose with --column.')

    def columns(self, cells: dict[str, Any], row: dict[str, Any], where: str) -> list[str]:
        """The filled columns to read, in order. A row whose text may lie in another column is refused."""
        self._seen.update(map(normal, row))
        if self._named:
            names = [name for name in self._named if name in cells]
            if not names and not any(normal(name) in self._named for name in row):
                self._check_rest(cells, [], self._named[0], row, where)
        elif names := columns.layout(
            present := [name for name in cells if name != "history" or is_history(cells[name])]
        ):
            pass
        elif first(PROMPTS, self._seen) and first(REPLIES, self._seen) and first(PROMPTS + REPLIES, cells):
            names = columns.exchange(present)
            lacking = PROMPTS if first(REPLIES, cells) else REPLIES
            self._check_rest(cells, names, first(lacking, self._seen)[0], row, where)
            return names
        elif not (names := known_columns(cells, None)):
            names = [name for name in self._only if name in cells]
            if self._only or not known_columns(row, None):
                wanted = self._only or known_columns(self._usual, None) or ["text"]
                self._check_rest(cells, names, wanted[-1], row, where)
            return names
        if names:
            self._usual.update(cells)
        return names

    def prompts(self, names: list[str]) -> Sequence[str] | None:
        """Those of the columns that come before the answer. None for plain text."""
        if self._named:
            return columns.prompt_columns(self._named) or None
        if names == self._only or not first(PROMPTS + REPLIES, names):
            return None
        return [name for name in names if name not in REPLIES]

    def _check_rest(self, cells: dict[str, Any], read: list[str], wanted: str, row: dict[str, Any], where: str) -> None:
        rest = {name: cell for name, cell in cells.items() if name not in read and name not in self._usual}
        others = _texts(rest) or [name for name in rest if isinstance(rest[name], list | dict) and not self._only]
        if others and wanted in read:
            raise MoDError(f'{where} has text under "{others[0]}" as well as "{wanted}". Choose with --column.')
        if others:
            raise MoDError(
                f'{where} has no "{wanted}" column. It has: {listed(name for name in row if normal(name) in cells)}. '
                "Give every row the same columns, or choose with --column."
            )


def _sample(rows: Iterator[Row], column: str | None) -> Iterator[Row]:
    """The first rows, and more of them while a column that was asked for has not appeared."""
    names: set[str] = set()
    size = 0
    for count, (where, row) in enumerate(rows, 1):
        yield where, row
        names.update(row)
        size += len(str(row))
        if size > SAMPLE_CHARS or (count >= SAMPLE_ROWS and (column is None or known_columns(names, column))):
            return


def filled(row: dict[str, Any]) -> dict[str, Any]:
    return {normal(name): cell for name, cell in row.items() if not _is_blank(cell)}


def _texts(cells: dict[str, Any]) -> list[str]:
    return [name for name, cell in cells.items() if may_be_text(name, cell)]


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, float):
        return math.isnan(cell)  # pandas writes NaN for a missing string
    return cell is None or (isinstance(cell, list | dict) and not cell)


def _is_undesirable(cells: dict[str, Any], names: list[str]) -> bool:
    """Unpaired preference data, as for KTO, labels each reply good or bad."""
    label = cells.get("kto_tag", cells.get("label") if "completion" in names else None)
    return isinstance(label, bool | str) and str(label).lower() == "false"


def check_unique(names: list[str], row: dict[str, Any], where: str) -> None:
    given = list(map(normal, row))
    if twice := [name for name in names if given.count(name) > 1]:
        raise MoDError(f'{where} has more than one "{twice[0]}" column. Rename all but one.')
