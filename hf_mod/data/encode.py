"""Documents to token ids and their marks, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .chats import render_chat, shared_length
from .marks import ANSWER, SEPARATOR, START
from .pieces import Chat, Piece, Span

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

BATCH_CHARS = 400_000
BATCH_PIECES = 1_000


class Run(NamedTuple):
    """Consecutive tokens."""

    ids: list[int]
    marks: bytes
    plain: bool = True  # False in a chat, or a prompt with its completion


class _Rendered(NamedTuple):
    piece: Piece
    text: str
    answers: list[Span] | None  # None for plain text


def encode(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[Run]:
    """The tokens of the documents. A separator, which is a run of its own, follows each that does not end itself."""
    bos, separator = prepended_bos(tokenizer), separator_ids(tokenizer)
    pending: list[Run] = []
    for (piece, text, answers), ids, marks in _marked(pieces, tokenizer):
        if isinstance(piece, Chat) or not piece.context:
            yield from pending
            skip = int(isinstance(piece, Chat) and ids[:1] == [bos])  # the windows supply BOS
            marks[skip : skip + 1] |= START
        else:
            # Encoded after its context, a piece gets no dummy prefix space from SentencePiece.
            context = _ids(tokenizer, piece.context)
            skip = len(context)
            if ids[:skip] != context:
                alone = _marked([piece._replace(context="")], tokenizer)
                skip, (_, ids, marks) = 0, next(alone)
        yield Run(ids[skip:], marks[skip:].tobytes(), answers is None)
        # ChatML puts a newline after its EOS.
        if isinstance(piece, Chat) and tokenizer.eos_token and text.rstrip().endswith(tokenizer.eos_token):
            pending = []
        else:
            mark = SEPARATOR | (int(marks[-1]) & ANSWER if ids else 0)  # after an answer, it is the end of the turn
            pending = [Run(separator, bytes([mark] * len(separator)), answers is None)]
    yield from pending


def separator_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return _ids(tokenizer, "\n\n") if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def prepended_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    # Having a BOS is not enough: GPT-2 has one and never prepends it.
    bos = tokenizer.bos_token_id
    return bos if tokenizer("a")["input_ids"][:1] == [bos] != _ids(tokenizer, "a")[:1] else None


def _marked(
    pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase
) -> Iterator[tuple[_Rendered, list[int], np.ndarray]]:
    for batch in _batches(pieces, tokenizer):
        with_offsets = tokenizer.is_fast and any(each.answers for each in batch)
        encoded = _tokenize(tokenizer, [each.text for each in batch], with_offsets)
        for index, (each, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
            marks = np.full(len(ids), ANSWER if each.answers is None else 0, dtype=np.uint8)
            if each.answers and with_offsets:
                starts, ends = np.array(encoded["offset_mapping"][index]).reshape(-1, 2).T
                for start, end in each.answers:
                    marks[(ends > start) & (starts < end)] = ANSWER
            elif each.answers:
                # Tokenizers written in Python give no offsets.
                for span in each.answers:
                    first, last = (shared_length(_ids(tokenizer, each.text[:at]), ids) for at in span)
                    marks[first:last] = ANSWER
            yield each, ids, marks


def _batches(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[_Rendered]]:
    batch: list[_Rendered] = []
    size = 0
    for piece in pieces:
        batch.append(_render(piece, tokenizer))
        size += len(batch[-1].text)
        if size >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _render(piece: Piece, tokenizer: PreTrainedTokenizerBase) -> _Rendered:
    if isinstance(piece, Chat):
        return _Rendered(piece, *render_chat(piece, tokenizer))
    text = piece.context + piece.text
    return _Rendered(piece, text, None if piece.prompt is None else [(len(piece.context) + piece.prompt, len(text))])


def _ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return _tokenize(tokenizer, [text], False)["input_ids"][0]


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], offsets: bool) -> BatchEncoding:
    # verbose=False drops the warning about the model's maximum length, which windows make moot.
    return tokenizer(
        texts, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=offsets, verbose=False
    )
