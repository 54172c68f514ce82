"""Rows of a table to documents."""

import io
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from hf_mod.model.errors import MoDError

from .columns import CHATS, choose_columns, is_chat, listed, normal, prompt_columns
from .pieces import Chat, Piece, cut

SAMPLE_ROWS = 100

Row = tuple[str, dict[str, Any]]  # where it is, for messages, and its cells

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")


def row_documents(rows: Iterable[Row], column: str | None, source: str) -> Iterator[Piece]:
    """One document for each row that has any text."""
    rows = (row for row in rows if not all(map(_is_blank, row[1].values())))
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    chosen = choose_columns([row for _, row in sample], column, source)
    prompts = prompt_columns(chosen)
    usual = {name for _, row in sample if any(normal(name) in chosen for name in row) for name in row}
    for where, row in chain(sample, rows):
        cells = {normal(name): cell for name, cell in row.items()}
        if len(cells) < len(row) and (twice := [name for name in chosen if list(map(normal, row)).count(name) > 1]):
            raise MoDError(f'{where} has more than one "{twice[0]}" column. Rename all but one.')
        # Writers leave out nulls, but a row with other names has its text elsewhere.
        if cells.keys().isdisjoint(chosen) and not usual.issuperset(row):
            raise MoDError(
                f'{where} has no "{chosen[0]}" column. It has: {listed(row)}. Give every row the same columns.'
            )
        filled = [name for name in chosen if not _is_blank(cells.get(name))]
        if _holds_table([cells[name] for name in filled]):
            raise MoDError(
                f'{where} holds whole columns, with many values under "{filled[0]}". Write one object for each row, '
                'as pandas does with orient="records".'
            )
        parts = [_content(cells[name], name, where) for name in filled]
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts):
            prompt = sum(len(text) + 1 for name, text in zip(filled, texts, strict=True) if name in prompts)
            yield from cut(io.StringIO("\n".join(texts)), prompt if prompts else None)
        elif texts:
            raise MoDError(f"{where} mixes plain text and chat messages. Choose one kind with --column.")
        else:
            messages = [message for part in parts if isinstance(part, list) for message in part]
            if any(not _is_blank(message["content"]) or message.get("tool_calls") for message in messages):
                yield Chat(messages, where, _parsed(cells.get("tools")) or None)


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float):
        return math.isnan(cell)  # pandas writes NaN for a missing string
    return cell is None or (isinstance(cell, list | dict) and not cell)


def _holds_table(cells: list[Any]) -> bool:
    """Whether the cells are a table stored by column: equally long lists of strings, or pandas' maps of row numbers."""
    if len(cells) > 1 and all(isinstance(cell, list) and isinstance(cell[0], str) for cell in cells):
        return all(len(cell) == len(cells[0]) > 1 for cell in cells)
    return any(isinstance(cell, dict) and all(str(key).isdigit() for key in cell) for cell in cells)


def _content(cell: Any, name: str, where: str) -> str | list[dict[str, Any]]:
    if name in CHATS and is_chat(parsed := _parsed(cell)):
        cell = parsed
    if is_chat(cell):
        return [_message(item, where) for item in cell]
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        cell = "\n".join(cell)
    if not isinstance(cell, str | int | float):
        raise MoDError(
            f'{where}: "{name}" holds a {type(cell).__name__} that is neither text nor chat messages. '
            "Choose another column with --column."
        )
    return _clean(str(cell))


def _message(item: Any, where: str) -> dict[str, Any]:
    # Arrow gives each message the keys of all the others, as nulls, and templates test for keys.
    fields = {normal(key): value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value", ""))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") is not None for part in content):
        content = "".join(str(part["text"]) for part in content)
    has_content = role and ("tool_calls" in fields or not {"content", "value"}.isdisjoint(map(normal, item)))
    if not has_content or not isinstance(content, str | int | float):
        raise MoDError(f'{where} has a message without a "role" and a text "content". Fix or remove it.')
    role = normal(unicodedata.normalize("NFKC", str(role))).rstrip(".:")  # the role decides what is an answer
    return fields | {"role": _ROLES.get(role, role), "content": _clean(str(content))}


def _parsed(cell: Any) -> Any:
    """CSV can hold a list only as JSON in a string."""
    with suppress(TypeError, ValueError):
        return json.loads(cell)
    return cell


def _clean(text: str) -> str:
    # JSON can hold half a surrogate pair, as in a post cut inside an emoji, and tokenizers raise on it.
    text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
