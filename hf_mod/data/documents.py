"""The documents of all sources, in order."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hf_mod.model.errors import MoDError

from .arrow_rows import hub_rows, parquet_rows, saved_rows
from .csv_rows import csv_rows
from .decode import NotTextError, open_text, suffix
from .json_rows import json_rows
from .pieces import Piece, cut
from .rows import row_documents
from .sources import CSV_SUFFIXES, DATA_SUFFIXES, JSON_SUFFIXES, Data, Hub, find_files, parse_sources

_ADVICE = {
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".pptx"), "Export it as plain text."),
    **dict.fromkeys((".xls", ".xlsx", ".ods"), "Export it as CSV."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "Unpack it first."),
    ".arrow": "Give the folder that save_to_disk wrote.",
}


def check_data(data: Data, *, column: str | None = None) -> None:
    """Raise a `MoDError` unless every source exists and can be read as far as its first document."""
    for documents in open_sources(data, column):
        next(documents)


def read_documents(data: Data, column: str | None) -> Iterator[Piece]:
    return chain.from_iterable(open_sources(data, column))


def open_sources(data: Data, column: str | None) -> list[Iterator[Piece]]:
    """The documents of each source, read on demand."""
    # All paths are looked up before anything is read, so that a typo never waits for the network.
    return [
        _not_empty(
            row_documents(hub_rows(source), column, str(source))
            if isinstance(source, Hub)
            else _read_files(find_files(source), source, column),
            source,
            column,
        )
        for source in parse_sources(data)
    ]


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


def _read_files(files: list[Path], source: Path, column: str | None) -> Iterator[Piece]:
    for path in files:
        try:
            yield from _read_file(path, column)
        except NotTextError:
            if path == source or suffix(path) in DATA_SUFFIXES:
                raise


def _read_file(path: Path, column: str | None) -> Iterator[Piece]:
    kind = suffix(path)
    if path.is_dir():
        rows = saved_rows(path)
    elif kind == ".parquet":
        rows = parquet_rows(path)
    elif kind in JSON_SUFFIXES:
        rows = json_rows(path, column)
    elif kind in CSV_SUFFIXES:
        rows = csv_rows(path, column)
    elif kind in _ADVICE:
        raise NotTextError(f"{path} is a {kind} file, which cannot be read as text. {_ADVICE[kind]}")
    else:
        with open_text(path) as stream:
            yield from cut(stream)
        return
    yield from row_documents(rows, column, str(path))
