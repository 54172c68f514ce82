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
    prompt: int | None = None  # how many characters of `text` come before the completion; None for plain text


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    where: str
    tools: list[Any] | None = None


Piece = Text | Chat
Span = tuple[int, int]  # of characters


def cut(stream: TextIO, prompt: int | None = None) -> Iterator[Text]:
    """One document: whole if it is short enough, and nothing if it is blank."""
    text = stream.read(WHOLE_CHARS + 1)
    if len(text) <= WHOLE_CHARS:
        if text.strip():
            yield Text(text, prompt=prompt)
        return
    context = ""
    while text:
        end = len(text)
        if end > PIECE_CHARS:
            matches = (boundary.match(text, 0, PIECE_CHARS) for boundary in _BOUNDARIES)
            end = next((match.end() for match in matches if match), PIECE_CHARS)
        yield Text(text[:end], context, prompt and min(prompt, end))
        prompt = prompt and max(0, prompt - end)
        context, text = text[:end][-CONTEXT_CHARS:], text[end:]
        if len(text) <= PIECE_CHARS:
            text += stream.read(PIECE_CHARS + 1)
