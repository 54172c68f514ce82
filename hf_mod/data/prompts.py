"""Prompts to answer, each with the right answers that its file gives."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hf_mod.model.errors import MoDError

from .arrow_rows import hub_rows
from .cells import read_cells
from .columns import CHATS, PROMPTS, REPLIES, SYSTEMS, first, listed, may_be_text, wanted_columns
from .decode import open_text
from .documents import file_rows
from .limits import check_size
from .messages import clean
from .pieces import WHOLE_CHARS, Message
from .rows import Row, filled
from .sources import Data, Hub, find_files, parse_sources

DOCUMENTS = "context", "document", "passage", "article"
REFERENCES = "reference", "references", "answers", "expected", "target", *REPLIES


class Prompt(NamedTuple):
    messages: list[Message]  # they end with the one to answer
    references: list[str]
    where: str
    unread: tuple[str, ...] = ()  # its row's other columns that hold text


def read_prompts(data: Data, column: str | None) -> Iterator[Prompt]:
    for source in parse_sources(data):
        if isinstance(source, Hub):
            yield from _from_rows(hub_rows(source), column)
            continue
        for file in find_files(source):
            rows = file_rows(file, column)
            yield from _from_text(file, column) if rows is None else _from_rows(rows, column)


def _from_text(file: Path, column: str | None) -> Iterator[Prompt]:
    """Blank lines part the prompts. Without any, each line is one."""
    if column is not None:
        raise MoDError(f"{file} is plain text, and has no columns. Leave out --column.")
    with open_text(file) as stream:
        text = stream.read(WHOLE_CHARS + 1)
    if len(text) > WHOLE_CHARS:
        raise MoDError(f"{file} has over {WHOLE_CHARS:,} characters. Give fewer prompts, or give them as JSON Lines.")
    text = clean(text).strip()
    parts = re.split(r"\n\s*\n", text)
    for number, part in enumerate(parts if len(parts) > 1 else text.split("\n") * bool(text), 1):
        yield Prompt([{"role": "user", "content": part.strip()}], [], f"{file}, prompt {number}")


def _from_rows(rows: Iterator[Row], column: str | None) -> Iterator[Prompt]:
    for where, row in rows:
        if not (cells := filled(row)):
            continue
        names, answer = _columns(cells, column), first(REFERENCES, cells)
        if not names or not cells.keys() >= set(names):
            raise MoDError(f'{where} has no "{column or "prompt"}". It has: {listed(cells)}. Choose with --column.')
        system, answer = first(SYSTEMS, cells.keys() - set(names)), [name for name in answer if name not in names]
        messages = _messages(read_cells(cells, system + names, where))
        check_size(sum(len(message["content"]) for message in messages), where)
        references = _references(cells[answer[0]], where) if answer else []
        if messages[-1]["role"] == "assistant":
            said = messages.pop()["content"]
            references = references or [said]
        if not any(message["role"] == "user" for message in messages):
            raise MoDError(f"{where} has no message from a user to answer.")
        unread = (name for name in cells if name not in (*system, *names, *answer) and may_be_text(name, cells[name]))
        yield Prompt(messages, references, where, tuple(unread))


def _columns(cells: dict[str, Any], column: str | None) -> list[str]:
    if column is not None:
        return wanted_columns(column, cells)
    if asked := first(PROMPTS, cells):
        return first(CHATS, cells) or list(dict.fromkeys([*first(DOCUMENTS, cells), *asked, *first(["input"], cells)]))
    return first((*CHATS, "text"), cells)


def _messages(parts: dict[str, Any]) -> list[Message]:
    """Texts in a row of columns are one message."""
    messages: list[Message] = []
    joins = False
    for name, part in parts.items():
        if not isinstance(part, str):
            messages += part
        elif joins and name not in SYSTEMS:
            messages[-1]["content"] += f"\n\n{part}"
        else:
            messages.append({"role": "system" if name in SYSTEMS else "user", "content": part})
        joins = isinstance(part, str) and name not in SYSTEMS
    return messages


def _references(cell: Any, where: str) -> list[str]:
    """One answer or several, also as SQuAD or a chat holds them."""
    if isinstance(cell, dict) and (key := first(("text", "content"), cell)):
        return _references(cell[key[0]], where)
    if isinstance(cell, list):
        return [text for each in cell for text in _references(each, where)]
    if not isinstance(cell, str | int | float):
        raise MoDError(f"{where} has a reference answer that is neither text, a number nor a list of those.")
    return [clean(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))]
