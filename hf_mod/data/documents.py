"""The documents of all sources, in order."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hf_mod.model.errors import MoDError

from .arrow_rows import hub_rows, parquet_rows, saved_rows
from .csv_rows import csv_rows
from .decode import NotTextError, open_text, suffix
from .json_rows import json_rows
from .pieces import Piece, streamed
from .rows import Row, row_documents
from .sources import CSV_SUFFIXES, DATA_SUFFIXES, JSON_SUFFIXES, Data, Hub, find_files, parse_sources
from .tally import Tally

_ADVICE = {
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".pptx"), "Export it as plain text."),
    **dict.fromkeys((".xls", ".xlsx", ".ods"), "Export it as CSV."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "Unpack it first."),
    ".arrow": "Give the folder that save_to_disk wrote.",
}


class Source(NamedTuple):
    documents: Iterator[Piece]  # read on demand
    tally: Tally


def check_data(data: Data, *, column: str | None = None) -> None:
    """Raise a `MoDError` unless every source exists and can be read as far as its first document."""
    for source in open_sources(data, column):
        next(source.documents)


def open_sources(data: Data, column: str | None) -> list[Source]:
    # All paths are looked up before anything is read, so that a typo never waits for the network.
    return [_open(source, column) for source in parse_sources(data)]


def _open(source: Path | Hub, column: str | None) -> Source:
    tally = Tally(str(source))
    if isinstance(source, Hub):
        pieces = row_documents(hub_rows(source), column, str(source), tally)
    else:
        pieces = _read_files(find_files(source, tally), source, column, tally)
    return Source(_not_empty(pieces, source, column), tally)


def _not_empty(pieces: Iterator[Piece], source: Path | Hub, column: str | None) -> Iterator[Piece]:
    if (first := next(pieces, None)) is None:
        if isinstance(source, Path) and not source.is_file():
            raise MoDError(
                f"{source} has no text: it is empty, or holds no text, JSON, CSV or Parquet. Give other data."
            )
        place = f' in "{column}"' if column else ""
        raise MoDError(f"{source} has no text{place}: it is empty or blank. Give other data.")
    yield first
    yield from pieces


def _read_files(files: list[Path], source: Path, column: str | None, tally: Tally) -> Iterator[Piece]:
    for path in files:
        try:
            yield from _read_file(path, column, tally)
        except NotTextError:
            if path == source or suffix(path) in DATA_SUFFIXES:
                raise
            tally.skipped["files that are not Unicode text"] += 1


def _read_file(path: Path, column: str | None, tally: Tally) -> Iterator[Piece]:
    if (rows := file_rows(path, column)) is not None:
        yield from row_documents(rows, column, str(path), tally)
        return
    with open_text(path) as stream:
        yield from streamed(stream.read)


def file_rows(path: Path, column: str | None) -> Iterator[Row] | None:
    """None for plain text."""
    kind = suffix(path)
    if path.is_dir() or kind == ".parquet":
        return saved_rows(path) if path.is_dir() else parquet_rows(path)
    if kind in _ADVICE:
        raise NotTextError(f"{path} is a {kind} file, which cannot be read as text. {_ADVICE[kind]}")

    def rows() -> Iterator[Row]:
        with open_text(path) as stream:
            yield from (json_rows if kind in JSON_SUFFIXES else csv_rows)(stream, path, column)

    return rows() if kind in JSON_SUFFIXES | CSV_SUFFIXES else None
