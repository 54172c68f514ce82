"""The tokens of all sources, kept on disk within a limit that the sources share."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from hf_mod.arguments.signatures import checked
from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import note

from .documents import open_sources
from .encode import Run, encode, prepended_bos, separator_ids
from .marks import ANSWER, SEPARATOR
from .pieces import Piece
from .shares import equal_shares, spread
from .sources import Data
from .tokens import Tokens

TOKEN_LIMIT = 50_000_000


@checked
def load_tokens(
    data: Data,
    tokenizer: Any,
    *,
    column: str | None = None,
    limit: int = TOKEN_LIMIT,
    sample: int | None = None,
) -> Tokens:
    """Up to `limit` tokens of the data, with EOS between documents, mapped from unlinked temporary files.

    Each source gives its first tokens, up to an equal share of the limit. What a small one leaves goes to the others.
    A caller that will use only `sample` tokens gets several times that many, spread evenly over the data.
    One line on standard error says what was read and what was left out.
    """
    if limit < 1:
        raise MoDError(f"The token limit must be at least 1, not {limit}.")
    if sample is not None and sample < 1:
        raise MoDError(f"A sample must have at least 1 token, not {sample}.")
    sources = open_sources(data, column)
    documents: Sequence[Iterable[Piece]] = [source.documents for source in sources]
    sampled = ""
    if sample is not None:
        documents, sampled = spread(documents, tokenizer, sample)
    sizes: list[int] = []
    with _temporary_files() as (id_file, mark_file):
        for pieces in documents:
            # Later sources can only lower this one's share. One token beyond it shows that the source goes on.
            most = equal_shares([*sizes, limit], limit)[-1] + 1
            size, closing = _write(encode(pieces, tokenizer), id_file, mark_file, most, len(sizes) + 1 == len(sources))
            sizes.append(size)
        ids, marks = _mapped(id_file, np.int32), _mapped(mark_file, np.uint8)
    shares = equal_shares(sizes, limit)
    _trim(ids, marks, sizes, shares, separator_ids(tokenizer))
    ids.flags.writeable = marks.flags.writeable = False
    count, closing = sum(shares), closing if shares[-1] == sizes[-1] else ()
    sentences = [sentence for source in sources for sentence in source.tally.sentences()]
    if sampled:
        sentences.append(f"Using a sample of {count:,} tokens, spread evenly over {sampled}.")
    elif shares != sizes:
        sentences.append(f"Using the first {count:,} tokens of the data.")
    if sentences:
        note(" ".join(sentences))
    return Tokens(ids[:count], prepended_bos(tokenizer), bool(sampled) or shares != sizes, marks[:count], closing)


@contextmanager
def _temporary_files() -> Iterator[tuple[BinaryIO, BinaryIO]]:
    try:
        with tempfile.TemporaryFile() as id_file, tempfile.TemporaryFile() as mark_file:
            yield id_file, mark_file
    except OSError as error:
        raise MoDError(
            f"The tokens cannot be stored in {tempfile.gettempdir()} ({error.strerror or error}). "
            "Free some space there, or set TMPDIR to another folder."
        ) from error


def _write(
    runs: Iterable[Run], id_file: BinaryIO, mark_file: BinaryIO, most: int, last: bool
) -> tuple[int, tuple[int, ...]]:
    """Append up to `most` tokens. Returns their number, and what ends the last answer but was not written."""
    size = 0
    held = Run([], b"")
    for run in runs:
        ids, marks, held = held.ids + run.ids, held.marks + run.marks, Run([], b"")
        if last and run.marks and run.marks[0] & SEPARATOR:  # none follows the very last document
            held = Run(ids, marks, run.plain)
            continue
        id_file.write(np.asarray(ids[: most - size], dtype=np.int32).tobytes())
        mark_file.write(marks[: most - size])
        size += len(ids)
        if size >= most:
            return most, ()
    return size, tuple(held.ids) if not held.plain and held.marks[0] & ANSWER else ()


def _mapped(file: BinaryIO, dtype: type) -> np.ndarray:
    file.flush()
    # The map outlives the handle. An empty file cannot be mapped.
    return np.memmap(file, dtype=dtype, mode="r+") if file.tell() else np.empty(0, dtype=dtype)


def _trim(ids: np.ndarray, marks: np.ndarray, sizes: list[int], shares: list[int], separator: list[int]) -> None:
    """Move each source's share down over what the sources before it lose."""
    read = written = 0
    for index, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        if written < read:
            # Between overlapping, contiguous slices NumPy moves the memory without a copy.
            ids[written : written + share] = ids[read : read + share]
            marks[written : written + share] = marks[read : read + share]
        read, written = read + size, written + share
        if len(separator) < share < size and index + 1 < len(sizes):
            ids[written - len(separator) : written] = separator
            marks[written - len(separator) : written] = SEPARATOR  # not an answer: the document does not end here
