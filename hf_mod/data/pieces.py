"""What the readers hand to the tokenizer: documents, in pieces of bounded size."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .tally import Tally

WHOLE_CHARS = 4_000_000  # tokenizers need over 100 bytes of memory a character, so longer documents are cut
PIECE_CHARS = 100_000
CONTEXT_CHARS = 32

# The last place where tokenizers split anyway: before a space between words or, in scripts without spaces, at a line.
_BOUNDARIES = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))

Span = tuple[int, int]  # of characters
Message = dict[str, Any]


class Text(NamedTuple):
    text: str
    context: str = ""  # the end of the previous piece; empty at the start of a document
    answers: Sequence[Span] | None = None  # in order; None for plain text
    templated: bool = False  # a rendered chat, which may bring its own BOS and EOS


class Chat(NamedTuple):
    messages: list[Message]
    where: str
    tools: list[Any] | None = None
    tally: Tally | None = None  # told what the template leaves out


Piece = Text | Chat


def bounded(document: Text) -> Iterable[Text]:
    return [document] if len(document.text) <= WHOLE_CHARS else cut(document, PIECE_CHARS)


def streamed(read: Callable[[int], str]) -> Iterator[Text]:
    """One plain document of any size, and nothing if it is blank."""
    rest = Text(read(WHOLE_CHARS + 1))
    if len(rest.text) > WHOLE_CHARS:
        while True:
            *pieces, rest = cut(rest, PIECE_CHARS)
            yield from pieces
            if not (more := read(PIECE_CHARS + 1)):
                break
            rest = rest._replace(text=rest.text + more)
    if rest.context or rest.text.strip():
        yield rest


def cut(whole: Text, size: int) -> Iterator[Text]:
    """Pieces of at most `size` characters, each with its context and its part of the answers."""
    text, context, spans, _ = whole
    start = 0
    while start < len(text):
        end = len(text)
        if end - start > size:
            matches = (boundary.match(text, start, start + size) for boundary in _BOUNDARIES)
            end = next((match.end() for match in matches if match), start + size)
        answers = None if spans is None else list(_within(spans, start, end))
        yield Text(text[start:end], context, answers, whole.templated)
        context, start = text[max(start, end - CONTEXT_CHARS) : end], end


def _within(spans: Sequence[Span], start: int, end: int) -> Iterator[Span]:
    for index in range(bisect_right(spans, start, key=lambda span: span[1]), len(spans)):
        first, last = spans[index]
        if first >= end:
            return
        yield max(first, start) - start, min(last, end) - start
