"""Chats to text through the tokenizer's template, and where in that text the assistant speaks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from hf_mod.model.errors import MoDError

from .pieces import Chat, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would give a run that is resumed tomorrow other tokens.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime(2024, 7, 26)
_GENERATION = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PROBE = "\ue000answer\ue001"


def render_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[Span]]:
    """The chat's text, and the characters of each assistant turn with its end-of-turn token."""
    if not tokenizer.chat_template:
        raise MoDError(
            f"{chat.where} holds chat messages, but this model's tokenizer has no chat template. "
            "Use an instruction-tuned model, or give plain text."
        )
    try:
        text = _render(chat.messages, chat, tokenizer)
        spans = _tagged_turns(chat, tokenizer) or [
            _turn(index, text, chat, tokenizer)
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant"
        ]
    except (TemplateError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise MoDError(f"{chat.where} does not fit the model's chat template ({reason}). Fix or remove it.") from error
    return text, spans


def shared_length(part: Sequence[Any], whole: Sequence[Any]) -> int:
    """The length of the common prefix."""
    if whole[: len(part)] == part:
        return len(part)
    return next((index for index, (a, b) in enumerate(zip(part, whole, strict=False)) if a != b), len(whole))


def _render(messages: list[dict[str, Any]], chat: Chat, tokenizer: PreTrainedTokenizerBase, **options: bool) -> str:
    template = _template(chat, tokenizer)
    return tokenizer.apply_chat_template(messages, tools=chat.tools, chat_template=template, tokenize=False, **options)


def _template(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> str:
    template = tokenizer.get_chat_template(tools=chat.tools)
    return _TODAY.sub(lambda call: call[1] + _DATE.strftime(call[2]) + call[1], template)


def _tagged_turns(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> list[Span]:
    """What the template itself marks with `{% generation %}`."""
    from transformers.utils.chat_template_utils import render_jinja_template

    template = _template(chat, tokenizer)
    if not _GENERATION.search(template):
        return []
    (text,), (spans,) = render_jinja_template(
        [chat.messages],
        tools=chat.tools,
        chat_template=template,
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map,
    )
    # Templates differ in whether the tags take in the end-of-turn token.
    closed = re.compile(rf"(?:{_end_of_turn(tokenizer)})\s*\Z")
    return [(start, end if closed.search(text, start, end) else _close(text, end, tokenizer)) for start, end in spans]


def _turn(index: int, text: str, chat: Chat, tokenizer: PreTrainedTokenizerBase) -> Span:
    """One assistant turn: the part of the text that changes when that message is replaced."""
    before, message, after = chat.messages[:index], chat.messages[index], chat.messages[index + 1 :]
    # The turns after a tool call may depend on it, so it is found by rendering the chat up to it.
    if (
        before
        and message.get("tool_calls")
        and text.startswith(through := _render([*before, message], chat, tokenizer))
    ):
        return shared_length(_render(before, chat, tokenizer, add_generation_prompt=True), text), len(through.rstrip())
    # That does not work in general: many templates write the last turn unlike earlier ones.
    probed = _render([*before, {"role": "assistant", "content": _PROBE}, *after], chat, tokenizer)
    head, found, tail = probed.partition(_PROBE)
    if not found:  # the template leaves this turn out
        return 0, 0
    start = shared_length(head, text)
    return start, _close(text, max(start, len(text) - shared_length(tail[::-1], text[::-1])), tokenizer)


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> str:
    # It is not always the EOS: Gemma has <end_of_turn>, and Phi has <|end|>.
    return r"<[^\s<>]+>" + (f"|{re.escape(tokenizer.eos_token)}" if tokenizer.eos_token else "")


def _close(text: str, end: int, tokenizer: PreTrainedTokenizerBase) -> int:
    """The end of an answer, moved past the end-of-turn token if one follows."""
    match = re.compile(rf"\s*(?:{_end_of_turn(tokenizer)})").match(text, end)
    return match.end() if match else end
