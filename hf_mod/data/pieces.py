"""What the readers hand to the tokenizer: documents, in pieces of bounded size."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

WHOLE_CHARS = 4_000_000  # tokenizers need over 100 bytes of memory a character, so longer documents are cut
PIECE_CHARS = 100_000
CONTEXT_CHARS = 32

# The last place where tokenizers split anyway: before a space between words or, in scripts without spaces, at a line.
_BOUNDARIES = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


class Text(NamedTuple):
    text: str
    context: str = ""  # the end of the previous piece; empty at the start of a document


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    where: str
    tools: list[Any] | None = None


Piece = Text | Chat


def cut(stream: TextIO) -> Iterator[Text]:
    """One document: whole if it is short enough, and nothing if it is blank."""
    text = stream.read(WHOLE_CHARS + 1)
    if len(text) <= WHOLE_CHARS:
        if text.strip():
            yield Text(text)
        return
    context = ""
    while text:
        end = len(text)
        if end > PIECE_CHARS:
            matches = (boundary.match(text, 0, PIECE_CHARS) for boundary in _BOUNDARIES)
            end = next((match.end() for match in matches if match), PIECE_CHARS)
        yield Text(text[:end], context)
        context, text = text[:end][-CONTEXT_CHARS:], text[end:]
        if len(text) <= PIECE_CHARS:
            text += stream.read(PIECE_CHARS + 1)
