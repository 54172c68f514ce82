"""Rows from Parquet, `save_to_disk` folders and the Hub. Their libraries are slow to import, so that waits for use."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_mod.model.errors import MoDError

from .columns import is_message
from .decode import open_bytes
from .limits import check_size
from .rows import Row
from .sources import Hub

BATCH_ROWS = 256
BATCH_BYTES = 1 << 24


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as raw:
        try:
            file = pq.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 20)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
            check_size(row_bytes // 4, str(path))  # before it is unpacked; a character has up to 4 bytes
            batches = file.iter_batches(min(BATCH_ROWS, 1 + BATCH_BYTES // (1 + row_bytes)))
            yield from _numbered((row for batch in batches for row in batch.to_pylist()), path)
        except (pa.ArrowException, UnicodeDecodeError, OverflowError) as error:
            raise MoDError(f"{path} is not valid Parquet ({_reason(error)}). Download or export it again.") from error


def saved_rows(path: Path) -> Iterator[Row]:
    import datasets

    try:
        saved = datasets.load_from_disk(str(path.resolve()))
    except (OSError, ValueError, LookupError) as error:
        raise MoDError(f"{path} is an empty or damaged data set ({_reason(error)}). Save it again.") from error
    # As Arrow, images and audio stay undecoded.
    batches = _split(saved, path, f"{path / 'SPLIT'}").with_format("arrow").iter(BATCH_ROWS)
    yield from _numbered((row for batch in batches for row in batch.to_pylist()), path)


def hub_rows(hub: Hub) -> Iterator[Row]:
    import datasets

    try:
        loaded = datasets.load_dataset(hub.name, hub.config, split=hub.split, streaming=True)
        yield from _numbered(_split(loaded, hub, f"hf:{hub.name}:{hub.config or ''}:SPLIT"), hub)
    except MoDError:
        raise
    except Exception as error:  # datasets, the Hub client and its HTTP library share no narrower base
        raise MoDError(
            f"{hub} could not be read from the Hub ({_reason(error)}). Check the connection and the name, "
            "written hf:NAME[:CONFIG[:SPLIT]], or give the path of a local file."
        ) from error


def _split(loaded: Any, source: Path | Hub, example: str) -> Any:
    if not isinstance(loaded, Mapping):
        return loaded
    if "train" not in loaded and len(loaded) != 1:
        raise MoDError(f'{source} has no "train" split. It has: {", ".join(loaded)}. Choose with --data {example}.')
    return loaded["train" if "train" in loaded else next(iter(loaded))]


def _numbered(rows: Iterable[dict[str, Any]], source: Path | Hub) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield f"{source}, row {number}", {name: _without_nulls(cell) for name, cell in row.items()}


def _without_nulls(cell: Any) -> Any:
    """Arrow gives each message, tool and call the keys of all the others, as nulls."""
    if isinstance(cell, dict):
        meant = ("content", "value") if is_message(cell) else ()  # a null there is an empty message
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None or key in meant}
    return list(map(_without_nulls, cell)) if isinstance(cell, list) and cell and isinstance(cell[0], dict) else cell


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
