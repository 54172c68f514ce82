"""Documents to token ids, in bounded memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import TemplateError

from hf_mod.errors import MoDError

from .documents import read_documents
from .pieces import Chat, Piece, Text
from .sources import Data
from .tokens import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BATCH_CHARS = 400_000
BATCH_PIECES = 1_000


def load_tokens(
    data: Data, tokenizer: PreTrainedTokenizerBase, *, column: str | None = None, limit: int = 50_000_000
) -> Tokens:
    """The first `limit` tokens of the data, with EOS between documents, mapped from an unlinked temporary file."""
    if limit < 1:
        raise MoDError(f"The token limit must be at least 1, not {limit}.")
    count = 0
    with tempfile.TemporaryFile() as spill:
        for ids in _joined(read_documents(data, column), tokenizer):
            spill.write(np.asarray(ids[: limit - count], dtype=np.int32).tobytes())
            count += len(ids)
            if count > limit:
                break
        spill.flush()
        # The map outlives the handle. An empty file cannot be mapped.
        mapped = np.memmap(spill, dtype=np.int32, mode="r") if count else np.empty(0, dtype=np.int32)
    return Tokens(mapped, bos=_prepended_bos(tokenizer), truncated=count > limit)


def _joined(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    bos, eos = _prepended_bos(tokenizer), tokenizer.eos_token_id
    separator = _encode(tokenizer, "\n\n")[0] if eos is None else [eos]
    pending: list[int] = []
    for batch in _batches(pieces, tokenizer):
        for (piece, text), ids in zip(batch, _encode(tokenizer, *(text for _, text in batch)), strict=True):
            if isinstance(piece, Chat):
                yield pending + (ids[1:] if ids[:1] == [bos] else ids)  # the windows supply BOS
                # ChatML puts a newline after its EOS.
                pending = [] if eos is not None and text.rstrip().endswith(tokenizer.eos_token) else separator
            elif piece.context:
                # Encoded after its context, a piece gets no dummy prefix space from SentencePiece.
                context = _encode(tokenizer, piece.context)[0]
                yield ids[len(context) :] if ids[: len(context)] == context else _encode(tokenizer, piece.text)[0]
            else:
                yield pending + ids
                pending = separator


def _batches(pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[tuple[Piece, str]]]:
    batch: list[tuple[Piece, str]] = []
    size = 0
    for piece in pieces:
        text = piece.context + piece.text if isinstance(piece, Text) else _render(piece, tokenizer)
        batch.append((piece, text))
        size += len(text)
        if size >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _render(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        raise MoDError(
            f"{chat.where} holds chat messages, but this model's tokenizer has no chat template. "
            "Use an instruction-tuned model, or give plain text."
        )
    try:
        return tokenizer.apply_chat_template(chat.messages, tools=chat.tools, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise MoDError(f"{chat.where} does not fit the model's chat template ({reason}). Fix or remove it.") from error


def _encode(tokenizer: PreTrainedTokenizerBase, *texts: str) -> list[list[int]]:
    # verbose=False drops the warning about the model's maximum length, which windows make moot.
    return tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _prepended_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    # Having a BOS is not enough: GPT-2 has one and never prepends it.
    bos = tokenizer.bos_token_id
    return bos if tokenizer("a")["input_ids"][:1] == [bos] != _encode(tokenizer, "a")[0][:1] else None
