"""Documents to token ids and their marks, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .chats import render_chat
from .control_tokens import tokenize_escaped
from .marks import ANSWER, SEPARATOR, START
from .pieces import Chat, Piece, Span, Text, bounded, cut
from .turns import shared_length

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

BATCH_CHARS = 400_000
BATCH_PIECES = 1_000
SLOW_ANSWERS, SLOW_CHARS = 32, 2_000


class Run(NamedTuple):
    """Consecutive tokens."""

    ids: list[int]
    marks: bytes
    plain: bool = True  # False in a chat, or a prompt with its completion


def encode(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[Run]:
    """The tokens of the documents. A separator, which is a run of its own, follows each that does not end itself."""
    bos, eos, separator = prepended_bos(tokenizer), tokenizer.eos_token, separator_ids(tokenizer)
    pending: list[Run] = []
    texts = (text for each in pieces for text in as_texts(each, tokenizer))
    for piece, ids, marks in _marked(texts, tokenizer):
        plain = piece.answers is None
        if not piece.context:
            yield from pending
            skip = int(piece.templated and ids[:1] == [bos])  # the windows supply BOS
            marks[skip : skip + 1] |= START
        else:
            # Encoded after its context, a piece gets no dummy prefix space from SentencePiece.
            context = _ids(tokenizer, piece.context)
            skip = len(context)
            if ids[:skip] != context:
                alone = _marked([piece._replace(context="")], tokenizer)
                skip, (_, ids, marks) = 0, next(alone)
        yield Run(ids[skip:], marks[skip:].tobytes(), plain)
        # ChatML puts a newline after its EOS.
        if piece.templated and eos and (piece.context + piece.text).rstrip().endswith(eos):
            pending = []
        else:
            mark = SEPARATOR | (int(marks[-1]) & ANSWER if ids else 0)  # after an answer, it is the end of the turn
            pending = [Run(separator, bytes([mark] * len(separator)), plain)]
    yield from pending


def as_texts(piece: Piece, tokenizer: PreTrainedTokenizerBase) -> Iterable[Text]:
    text = render_chat(piece, tokenizer) if isinstance(piece, Chat) else piece
    # Without offsets, each answer costs a pass over its piece.
    if text.answers and len(text.answers) > SLOW_ANSWERS and not tokenizer.is_fast:
        return cut(text, SLOW_CHARS)
    return bounded(text) if isinstance(piece, Chat) else [text]


def separator_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return _ids(tokenizer, "\n\n") if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def prepended_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    # Having a BOS is not enough: GPT-2 has one and never prepends it.
    bos = tokenizer.bos_token_id
    return bos if tokenizer("a")["input_ids"][:1] == [bos] != _ids(tokenizer, "a")[:1] else None


def _marked(pieces: Iterable[Text], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[Text, list[int], np.ndarray]]:
    """The ids and marks of each piece, its context included."""
    for batch in _batches(pieces):
        with_offsets = tokenizer.is_fast and any(piece.answers for piece in batch)
        texts = [piece.context + piece.text for piece in batch]
        encoded = _tokenize(tokenizer, texts, with_offsets)
        for index, (piece, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
            marks = np.full(len(ids), ANSWER if piece.answers is None else 0, dtype=np.uint8)
            answers = [(len(piece.context) + start, len(piece.context) + end) for start, end in piece.answers or ()]
            if answers and with_offsets:
                marks[_overlapping(encoded["offset_mapping"][index], answers)] = ANSWER
            else:
                # Tokenizers written in Python give no offsets.
                for span in answers:
                    first, last = (shared_length(_ids(tokenizer, texts[index][:at]), ids) for at in span)
                    marks[first:last] = ANSWER
            yield piece, ids, marks


def _overlapping(tokens: list[Span], answers: list[Span]) -> np.ndarray:
    """Which tokens share a character with an answer. Only the first answer that ends after a token's start can."""
    starts, ends = np.array(tokens).reshape(-1, 2).T
    opens, closes = np.array(answers).T
    return np.append(opens, np.inf)[np.searchsorted(closes, starts, side="right")] < ends


def _batches(pieces: Iterable[Text]) -> Iterator[list[Text]]:
    batch: list[Text] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return _tokenize(tokenizer, [text], False)["input_ids"][0]


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], offsets: bool) -> BatchEncoding:
    return tokenize_escaped(tokenizer, texts, return_offsets_mapping=offsets)
