"""Telling an answer's reasoning, content and tool calls apart as its text arrives.

The parts do not depend on how the text is cut into pieces, so a whole reply is the sum of a streamed one.
"""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from hf_mod.chat.call_formats import Call, CallFormat, Schemas

Tags = tuple[str, str]


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str  # for a call, its arguments
    name: str = ""


class AnswerParser:
    """White space beside a tag belongs to the format, and goes. A call that cannot be read stays in the content.

    Reasoning counts only at the answer's start. So does a call, unless `text_before_calls`.
    """

    def __init__(
        self,
        tags: Tags | None = None,
        reasoning: bool = False,
        calls: CallFormat | None = None,
        schemas: Schemas | None = None,
        text_before_calls: bool = True,
    ) -> None:
        self.tags, self.calls, self.schemas = tags, calls, schemas or {}
        self.opener = calls.opener if calls and text_before_calls else ""
        self.state = self._reasoning if reasoning else self._start if tags else self._answer
        self.held, self.ended, self.after_tag = "", False, reasoning

    @property
    def in_reasoning(self) -> bool:
        return self.state == self._reasoning

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self.held, self.ended, parts, state = self.held + text, last, list[Part](), None
        while state != self.state:
            state = self.state
            if self.after_tag:
                self.held = self.held.lstrip()
                self.after_tag = not self.held
            parts += state()
        return [part for part in parts if part.text]

    def _start(self) -> Iterator[Part]:
        assert self.tags
        if opens := self._opens(self.tags[0]):
            self._pass(self.tags[0], self._reasoning)
        elif opens is not None:
            self.state = self._answer
        yield from ()

    def _reasoning(self) -> Iterator[Part]:
        assert self.tags
        yield Part("reasoning", self._take_until(self.tags[1]))
        if self._opens(self.tags[1]):
            self._pass(self.tags[1], self._answer)

    def _answer(self) -> Iterator[Part]:
        opens = self._opens(self.calls.opener or "{") if self.calls else False
        if opens is not None:
            self.state = self._call if opens else self._content
        yield from ()

    def _content(self) -> Iterator[Part]:
        yield Part("content", self._take_until(self.opener))
        if self.opener and self._opens(self.opener):
            self.state = self._call

    def _call(self) -> Iterator[Part]:
        calls, end = self._read_calls()
        if calls:
            yield from (Part("call", call.arguments, call.name) for call in calls)
            self.held, self.after_tag, self.state = self.held[end:], True, self._answer
        elif self.ended:
            yield Part("content", self.held)
            self.held = ""

    def _read_calls(self) -> tuple[list[Call], int]:
        """The calls that the held text begins with, and where they end. A closer may also stand inside a string."""
        assert self.calls
        closer, start = self.calls.closer, self.held.index(self.calls.opener) + len(self.calls.opener)
        end = start
        while closer and (end := self.held.find(closer, end + 1)) > 0:
            if calls := self.calls.read(self.held[start:end], self.schemas):
                return calls, end + len(closer)
        return self.calls.read(self.held[start:], self.schemas) if self.ended else [], len(self.held)

    def _opens(self, tag: str) -> bool | None:
        """Whether the tag comes next, after any white space. None while that is still open."""
        text = self.held.lstrip()
        return True if text.startswith(tag) else None if tag.startswith(text) and not self.ended else False

    def _pass(self, tag: str, state: Any) -> None:
        self.held, self.after_tag, self.state = self.held.lstrip().removeprefix(tag), True, state

    def _take_until(self, tag: str) -> str:
        """Gives up the text that can no longer turn out to be the tag, or the white space before it."""
        end = len(self.held)
        if tag and (tag in self.held or not self.ended):
            begun = (end - size for size in range(len(tag) - 1, 0, -1) if self.held.endswith(tag[:size]))
            end = len(self.held[: self.held.index(tag) if tag in self.held else next(begun, end)].rstrip())
        text, self.held = self.held[:end], self.held[end:]
        return text


class DeclaredParser:
    """For a tokenizer that declares its own format as a `response_template`, which Transformers reads."""

    in_reasoning = False

    def __init__(self, tokenizer: Any, prompt_ids: list[int], tools: list[Any]) -> None:
        self.parser = tokenizer.get_response_parser(prefix=prompt_ids, tools=tools or None)
        self.unread, self.failed = "", False

    def feed(self, text: str, last: bool = False) -> list[Part]:
        if self.failed:
            return [Part("content", text)] if text else []
        self.unread += text
        try:
            events = self.parser.feed(text) + (self.parser.finalize()[1] if last else [])
            parts = [part for event in events for part in self._parts(event)]
        except (ValueError, LookupError, TypeError):
            self.failed = True
            return [Part("content", self.unread)]
        self.unread = "" if parts else self.unread
        return parts

    def _parts(self, event: dict[str, Any]) -> Iterator[Part]:
        field = event["field"]
        if event["type"] == "region_chunk" and field != "tool_calls":
            self.in_reasoning = field != "content"
            yield Part("reasoning" if self.in_reasoning else "content", event["text"])
        elif event["type"] == "region_close" and field == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                yield Part("call", arguments if isinstance(arguments, str) else json.dumps(arguments), name)
