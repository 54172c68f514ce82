"""Where in a rendered chat the assistant speaks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from .pieces import Message, Span
from .templates import TEMPLATE_ERRORS, Template

WHOLE_MESSAGES = 32  # in a longer chat, rendering all of it again for each turn would take quadratic time
_PROBE = "\ue000answer\ue001"
_BEFORE = "zqbeforeqz"
_SETTINGS_CHARS = 200  # at either end of a system prompt, where templates look for switches such as /no_think


def answer_spans(messages: list[Message], text: str, tagged: list[Span], template: Template) -> list[Span]:
    """The characters of each assistant turn that is to be learnt, with its end-of-turn token.

    `tagged` is what the template itself marks with `{% generation %}`.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    muted = {index for index in turns if messages[index].get("weight") == 0}
    found = {} if tagged and not muted else dict(_turns(turns, messages, text, template))
    if not tagged:
        return sorted(span for index, span in found.items() if index not in muted and span != (0, 0))
    silent = bytearray(len(text))
    for start, end in (found[index] for index in muted):
        silent[start:end] = b"\1" * (end - start)
    # Templates differ in whether the tags take in the end-of-turn token.
    closed = re.compile(rf"(?:{template.end_of_turn})\s*\Z")
    return [
        (start, end if closed.search(text, start, end) else _close(text, end, template))
        for start, end in tagged
        if silent.find(1, start, end) < 0
    ]


def shared_length(part: Sequence[Any], whole: Sequence[Any]) -> int:
    """The length of the common prefix, by bisection: comparing slices is far faster than a loop over the items."""
    low, high = 0, min(len(part), len(whole))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if part[low:middle] == whole[low:middle] else (low, middle - 1)
    return low


def _turns(turns: list[int], messages: list[Message], text: str, template: Template) -> Iterator[tuple[int, Span]]:
    if len(messages) <= WHOLE_MESSAGES:
        yield from ((index, _turn(index, messages, text, template)) for index in turns)
        return
    users = (index if message["role"] == "user" else -1 for index, message in enumerate(messages))
    asked = [None if index < 0 else index for index in accumulate(users, max)]
    brief, end = template.with_one_tool(), 0
    for index in turns:
        span = None
        with suppress(*TEMPLATE_ERRORS):
            span = _found(*_excerpt(index, messages, asked[index], asked[-1]), text, end, brief)
        span = span or _turn(index, messages, text, template)
        end = max(end, span[1])
        yield index, span


def _excerpt(index: int, messages: list[Message], asked: int | None, last: int | None) -> tuple[int, list[Message]]:
    """A turn with the few messages that decide how templates write it, and its place among them."""
    start, stop = index - 1, index + 1
    while start > 0 and messages[start]["role"] == "tool":
        start -= 1
    while stop < len(messages) and messages[stop]["role"] == "tool":
        stop += 1
    places = {asked, *range(max(0, start), min(stop + 1, len(messages)))}
    places.add(0 if messages[0]["role"] == "system" else None)
    if stop < len(messages) and messages[stop]["role"] != "user" and (last or 0) > stop:
        places.add(last)  # reasoning is often kept only after the last question
    kept = sorted(place for place in places if place is not None)
    excerpt = []
    for place in kept:
        message, content = messages[place], messages[place]["content"]
        if message["role"] != "assistant":
            content = content[:_SETTINGS_CHARS] + content[_SETTINGS_CHARS:][-_SETTINGS_CHARS:]
        excerpt.append(
            message | {"content": _BEFORE if place == index - 1 and message["role"] != "assistant" else content}
        )
    return kept.index(index), excerpt


def _found(index: int, excerpt: list[Message], text: str, after: int, template: Template) -> Span | None:
    """Where the text next has what the excerpt has for this turn, header included."""
    short = template.render(excerpt)
    start, end = _turn(index, excerpt, short, template)
    if start == end == 0:
        return 0, 0
    header = short[:start].rpartition(_BEFORE)[2] if _BEFORE in short[:start] else ""
    at = text.find(header + short[start:end], after)
    return None if at < 0 else (at + len(header), at + len(header) + end - start)


def _turn(index: int, messages: list[Message], text: str, template: Template) -> Span:
    """One assistant turn: the part of the text that changes when that message is replaced."""
    before, message, after = messages[:index], messages[index], messages[index + 1 :]
    # The turns after a tool call may depend on it, so it is found by rendering the chat up to it.
    if before and message.get("tool_calls") and text.startswith(through := template.render([*before, message])):
        return shared_length(template.render(before, add_generation_prompt=True), text), len(through.rstrip())
    # That does not work in general: many templates write the last turn unlike earlier ones.
    head, found, tail = template.render([*before, {"role": "assistant", "content": _PROBE}, *after]).partition(_PROBE)
    if not found:  # the template leaves this turn out
        return 0, 0
    start = shared_length(head, text)
    return start, _close(text, max(start, len(text) - shared_length(tail[::-1], text[::-1])), template)


def _close(text: str, end: int, template: Template) -> int:
    """The end of an answer, moved past the end-of-turn token if one follows."""
    match = re.compile(rf"\s*(?:{template.end_of_turn})").match(text, end)
    return match.end() if match else end
