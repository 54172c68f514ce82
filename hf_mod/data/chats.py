"""Chats to text through the tokenizer's template, with a check on what the template passes over."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import TYPE_CHECKING, Any

from hf_mod.model.errors import MoDError

from .control_tokens import escape, escape_messages
from .json_values import embedded
from .messages import function_of, whole_characters
from .pieces import Chat, Message, Text
from .templates import TEMPLATE_ERRORS, Template
from .turns import answer_spans

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBES = re.compile(r"zq(\d+)qz")


def render_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> Text:
    if not tokenizer.chat_template:
        raise MoDError(
            f"{chat.where} holds chat messages, but this model's tokenizer has no chat template. "
            "Use an instruction-tuned model, or give plain text."
        )
    try:
        template, messages = Template.of(tokenizer, escape(chat.tools, tokenizer)), chat.messages
        if any("tool_calls" in message for message in messages) and (form := _argument_form(template)):
            messages = [_with_calls(each, "arguments", _arguments(each, form, chat.where)) for each in messages]
        messages = escape_messages(messages, tokenizer)
        text, tagged = template.tagged(messages)
        omitted = list(_omitted(messages, chat.where, template))
        answers = answer_spans(messages, text, tagged, template)
    except MoDError:
        raise
    except TEMPLATE_ERRORS as error:
        reason = " ".join(str(error).split())[:200]
        raise MoDError(f"{chat.where} does not fit the model's chat template ({reason}). Fix or remove it.") from error
    if chat.tally:
        chat.tally.left_out |= dict.fromkeys(f"{part} (not in the chat template)" for part in omitted)
    return Text(whole_characters(text), answers=answers, templated=True)


def _argument_form(template: Template) -> type | None:
    """Whether the template wants a call's arguments as a dict or as JSON text. None if it writes both alike."""

    def render(arguments: Any) -> str | None:
        call = {"id": "c00000000", "type": "function", "function": {"name": "f", "arguments": arguments}}
        chat: Any = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with suppress(*TEMPLATE_ERRORS):
            return template.render(chat)
        return None

    from_dict, from_text = render({"a": 1}), render('{"a": 1}')
    if from_text is None or from_dict == from_text:
        return dict if from_text is None else None
    return str if from_dict is None or str({"a": 1}) in from_dict else dict


def _arguments(message: Message, form: type, where: str) -> Iterator[Any]:
    for call in message.get("tool_calls", ()):
        given = function_of(call).get("arguments") or {}
        if isinstance(given, form):
            yield given
        elif form is str:
            yield json.dumps(given, ensure_ascii=False, default=str)
        else:
            yield embedded(given, f'{where}: a tool call\'s "arguments"')


def _with_calls(message: Message, field: str, values: Iterable[Any]) -> Message:
    """The message with another value for one field of each function that it calls."""
    calls = []
    for call, value in zip(message.get("tool_calls", ()), values, strict=False):
        function = function_of(call) | {field: value}
        calls.append(call | {"function": function} if call.get("function") else function)
    return message | {"tool_calls": calls} if calls else message


def _omitted(messages: list[Message], where: str, template: Template) -> Iterator[str]:
    """What the template passes over. Without its calls or their results a chat teaches nonsense, so that is refused."""
    if template.tools and "tools" not in template.source:
        yield "tools"
    probed, kinds = list(messages), {}
    for index, message in enumerate(messages):
        probe = f"zq{index}qz"
        if "tool_calls" in message:
            probed[index], kinds[index] = _with_calls(message, "name", repeat(probe)), "tool calls"
        elif message["role"] not in ("user", "assistant") and message["content"].strip():
            probed[index], kinds[index] = message | {"content": probe}, f'"{message["role"][:40]}" turns'
    shown = set(map(int, _PROBES.findall(template.render(probed)))) if kinds else set()
    for index in sorted(kinds.keys() - shown):
        if messages[index]["role"] != "system":
            raise MoDError(
                f"{where} has {kinds[index]}, which this model's chat template leaves out. "
                "Remove such rows, or use a model or a template that has them."
            )
        yield "system turns"
