"""How much each source gives, and which parts of it when only a sample is wanted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from .encode import as_texts
from .pieces import Chat, Piece, Text, cut

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STRETCH_CHARS = 16_384  # several windows, so that few have a seam
TOKENS_PER_STRETCH = 512  # wanted, not held: about one window is taken from each
FEWEST_STRETCHES = 32
SCANNED_STRETCHES = 6_000  # about 100 million characters


def equal_shares(sizes: Sequence[int], limit: int) -> list[int]:
    """What each source keeps. A remainder goes to the first ones, so a new source raises no share."""
    if sum(sizes) <= limit:
        return list(sizes)
    left, level = limit, 0
    for rank, size in enumerate(sorted(sizes)):
        level = left // (len(sizes) - rank)
        if size > level:
            break
        left -= size
    shares = np.minimum(sizes, level)
    shares[np.flatnonzero(shares < sizes)[: limit - shares.sum()]] += 1
    return shares.tolist()


def spread(
    sources: Sequence[Iterable[Piece]], tokenizer: PreTrainedTokenizerBase, tokens: int
) -> tuple[list[list[Piece]], str]:
    """Evenly spaced stretches of each source, found without tokenising, with ample room for `tokens` tokens.

    Also returns what they were taken from, in words, or nothing if they are all of the data.
    """
    count = max(FEWEST_STRETCHES, len(sources), -(-tokens // TOKENS_PER_STRETCH))
    scanned = max(count, SCANNED_STRETCHES // len(sources))
    streams = [_stretches(source, tokenizer) for source in sources]
    found = [_thinned(islice(stream, scanned), count) for stream in streams]
    shares = equal_shares([len(stretches) for stretches, _ in found], count)
    documents = [_joined(stretches, share) for (stretches, _), share in zip(found, shares, strict=True)]
    if any(next(stream, None) for stream in streams):
        chars = sum(chars for _, chars in found)
        return documents, f"the first {chars:,} characters of the data"
    whole = sum(_chars(piece) for pieces in documents for piece in pieces) == sum(chars for _, chars in found)
    return documents, "" if whole else "the data"


def _stretches(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[Piece]]:
    """Consecutive pieces of about `STRETCH_CHARS` together. Only a document longer than that is cut."""
    stretch: list[Piece] = []
    size = 0
    for whole in pieces:
        parts: Iterable[Piece] = [whole]
        if _chars(whole) > STRETCH_CHARS:
            parts = (part for text in as_texts(whole, tokenizer) for part in cut(text, STRETCH_CHARS))
        for part in parts:
            stretch.append(part)
            size += _chars(part)
            if size >= STRETCH_CHARS * 0.9:  # a cut falls a little short
                yield stretch
                stretch, size = [], 0
    if stretch:
        yield stretch


def _thinned(stretches: Iterable[list[Piece]], count: int) -> tuple[list[tuple[int, list[Piece]]], int]:
    """Every so many stretches with their numbers, `count` of them at least, and the characters in all of them."""
    kept: list[tuple[int, list[Piece]]] = []
    step, chars = 1, 0
    for number, stretch in enumerate(stretches):
        chars += sum(map(_chars, stretch))
        if number % step == 0:
            kept.append((number, stretch))
        if len(kept) == 8 * count:
            kept, step = kept[::2], 2 * step
    return kept, chars


def _joined(stretches: list[tuple[int, list[Piece]]], count: int) -> list[Piece]:
    """The pieces of `count` evenly spaced stretches. After a gap, a piece starts a document."""
    pieces: list[Piece] = []
    previous = -1
    for index in range(count):
        number, (head, *rest) = stretches[(2 * index + 1) * len(stretches) // (2 * count)]
        pieces += [head._replace(context="") if isinstance(head, Text) and number != previous + 1 else head, *rest]
        previous = number
    return pieces


def _chars(piece: Piece) -> int:
    if isinstance(piece, Chat):
        return len(str(piece.tools or "")) + sum(len(str(value)) for each in piece.messages for value in each.values())
    return len(piece.text)
