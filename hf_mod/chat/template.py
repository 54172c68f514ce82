"""Applying a chat template, so that all of a conversation reaches the model and its text stays text."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from hf_mod.data.control_tokens import escape, escape_messages, tokenize_escaped
from hf_mod.data.templates import TEMPLATE_ERRORS
from hf_mod.model.errors import MoDError

Message = dict[str, Any]

_PROBES = re.compile(r"zq(\d+)qz")  # stands in for a field, to show whether the template writes it
_ASKED = {"role": "user", "content": "a"}
_TOOL = {
    "type": "function",
    "function": {"name": "zq0qz", "description": "b", "parameters": {"type": "object", "properties": {}}},
}


class ChatTemplate:
    """Messages are in Transformers' form: each has a text as its content, and a call's arguments are a dict."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.source = tokenizer, str(tokenizer.chat_template)

    def encode(self, messages: list[Message], tools: list[Any] | None = None, **options: Any) -> list[int]:
        """The ids of a prompt. What the template would leave out is refused. `options` go to the template."""
        if not self.tokenizer.chat_template:
            raise MoDError("This model has no chat template, so it cannot take messages. Use /v1/completions.")
        if tools and not self.takes_tools:
            raise MoDError("tools: This model's chat template leaves tools out, so the model would never see them.")
        messages = escape_messages([self._adapted(message) for message in messages], self.tokenizer)
        tools, options = escape([tools or None, {"add_generation_prompt": True} | options], self.tokenizer)
        try:
            text = self._render(messages, tools, **options)
            omitted = next(self._omitted(messages, tools, options), None)
        except TEMPLATE_ERRORS as error:
            raise MoDError(f"The model's chat template cannot take these messages: {error}") from None
        if omitted:
            raise MoDError(f"{omitted}: This model's chat template leaves that out, so the model would never see it.")
        return tokenize_escaped(self.tokenizer, [text])["input_ids"][0]

    def check_variables(self, variables: dict[str, Any]) -> None:
        """A variable from a request must not take the place of the template, the messages or a special token."""
        taken = {*inspect.signature(self.tokenizer.apply_chat_template).parameters, *self.tokenizer.special_tokens_map}
        if names := sorted(variables.keys() & (taken | {"messages", "conversations", "self"})):
            raise MoDError(f"chat_template_kwargs.{names[0]}: That is not a variable that a request may set.")

    @cached_property
    def takes_tools(self) -> bool:
        with suppress(*TEMPLATE_ERRORS):
            return "zq0qz" in self._render([_ASKED], [_TOOL], add_generation_prompt=True)
        return False

    def _render(self, messages: list[Message], tools: list[Any] | None, **options: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and not re.search("""["']developer["']""", self.source):
            return message | {"role": "system"}
        if "tool_calls" in message:
            return message | {"tool_calls": [self._call(call, **call["function"]) for call in message["tool_calls"]]}
        return message

    def _call(self, call: dict[str, Any], name: str, arguments: Any) -> dict[str, Any]:
        arguments = arguments if self._takes_dicts else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": {"name": name, "arguments": arguments}}

    @cached_property
    def _takes_dicts(self) -> bool:
        """Some templates want a call's arguments as JSON text, and would write a dict in Python's notation."""
        call = {"id": "c00000000", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        with suppress(*TEMPLATE_ERRORS):
            return "{'a': 1}" not in self._render(
                [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}], None
            )
        return False

    def _omitted(self, messages: list[Message], tools: list[Any] | None, options: dict[str, Any]) -> Iterator[str]:
        """The fields that the template passes over. It may leave out earlier reasoning, as models are trained so."""
        places: list[str] = []

        def probe(place: str) -> str:
            places.append(place)
            return f"zq{len(places)}qz"

        probed = []
        for index, message in enumerate(messages):
            place, changes = f"messages.{index}", dict[str, Any]()
            if message["content"].strip():
                changes["content"] = probe(f"{place}.content (role {message['role']})")
            if "name" in message and message["role"] != "tool":  # a result's name only repeats its call's
                changes["name"] = probe(f"{place}.name")
            if calls := message.get("tool_calls"):
                changes["tool_calls"] = [self._call(call, probe(f"{place}.tool_calls"), {}) for call in calls]
            probed.append(message | changes)
        shown = set(_PROBES.findall(self._render(probed, tools and [_TOOL], **options)))
        return (place for number, place in enumerate(places, 1) if str(number) not in shown)
