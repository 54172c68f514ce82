"""Keeping a control token that a message spells out as ordinary text, so that only the chat template can end a turn.

A mark goes inside each such token before the template is applied. The tokenizer then finds no control token there, and
drops the mark. Transformers' `sanitize_control_tokens` gives no offsets, which training needs, passes over the keys of
tool schemas, and raises where a vocabulary holds the control token as a piece.
"""

from __future__ import annotations

import copy
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import regex
from tokenizers import pre_tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use
ASSISTANT_TAGS = frozenset(("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"))


def escape(value: Any, tokenizer: PreTrainedTokenizerBase, kept: frozenset[str] = frozenset()) -> Any:
    """A JSON value with the control tokens in its strings and keys marked, except for those in `kept`."""
    starts = _starts(tokenizer, str(tokenizer.chat_template), kept)

    def marked(value: Any) -> Any:
        if isinstance(value, str):
            return starts.sub(rf"\g<0>{MARK}", value.replace(MARK, "\ufffd"), concurrent=True)
        if isinstance(value, dict):
            return {marked(key): marked(item) for key, item in value.items()}
        return [marked(item) for item in value] if isinstance(value, list) else value

    return marked(value)


def escape_messages(messages: list[dict[str, Any]], tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """The assistant's own text keeps the tags in which a model writes its reasoning and its calls."""
    escaped = escape(messages, tokenizer)
    for message, result in zip(messages, escaped, strict=True):
        if message["role"] == "assistant" and "content" in message:
            result["content"] = escape(message["content"], tokenizer, ASSISTANT_TAGS)
    return escaped


def tokenize_escaped(tokenizer: PreTrainedTokenizerBase, texts: list[str], **options: Any) -> Any:
    """As a call of the tokenizer that adds no special tokens. Offsets count the marks."""
    # verbose=False drops the warning about the model's maximum length, which callers check for themselves.
    options |= {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    if not any(MARK in text for text in texts):
        return tokenizer(texts, **options)
    if tokenizer.is_fast:
        return _dropping_marks(tokenizer)(texts, **options)
    parts = (tokenizer(text.split(MARK), **options)["input_ids"] for text in texts)
    return {"input_ids": [[token for ids in each for token in ids] for each in parts]}


@lru_cache(8)
def _starts(tokenizer: PreTrainedTokenizerBase, template: str, kept: frozenset[str]) -> regex.Pattern[str]:
    """Matches the first character of a special token, or of an added token that the template writes."""
    named = getattr(tokenizer, "chat_control_tokens", None) or ()
    tokens = set(tokenizer.all_special_tokens) | {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or token.content in named or (token.content in template and _is_tag(token.content))
    }
    spelt = [f"{regex.escape(token[0])}(?={regex.escape(token[1:])})" for token in tokens - kept if len(token) > 1]
    return regex.compile("|".join(spelt) or "(?!)")


def _is_tag(token: str) -> bool:
    """Added tokens also hold runs of spaces and plain words, which a template may have by chance."""
    return bool(regex.search(r"\w", token)) and not regex.match(r"\s*\w", token)


@lru_cache(2)
def _dropping_marks(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy that cuts the text at each mark as its last step before the vocabulary, so no piece can span one."""
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    steps = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    seen = steps[0].pre_tokenize_str(MARK)[-1][0] if steps else MARK
    mark = MARK if MARK in seen else seen[-len(MARK.encode()) :]  # a byte-level step writes a letter for each byte
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.Split(mark, "removed")])
    return tokenizer
