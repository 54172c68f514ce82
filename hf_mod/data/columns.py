"""Which columns of a table hold its text."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from hf_mod.model.errors import MoDError

CHATS = ("messages", "conversations", "conversation", "chat")
_TEXTS = ("content", "body", "document", "article", "sentence", "paragraph", "passage", "story")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
_REPLIES = ("completion", "response", "answer", "output", "solution")
_ID = re.compile(r"(.*_)?(id|uid|uuid|url)")
_NUMBER = re.compile(r"[-+\d\s.,:/%]*")


def normal(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\n\xa0\ufeff")).casefold()


def known_columns(names: Collection[str], column: str | None) -> list[str]:
    """The columns that `column` asks for, or else those of a well-known layout. Empty if they are not there."""
    present = {normal(name) for name in names}
    if column is not None:
        wanted = _wanted(column, present)
        return wanted if present.issuperset(wanted) else []

    def among(candidates: Iterable[str]) -> list[str]:
        return [name for name in candidates if name in present]

    if whole := among(("text", *CHATS)):
        return whole[:1]
    if (prompts := among(_PROMPTS)) and (replies := among(_REPLIES)):
        return among(dict.fromkeys(("system", prompts[0], "input", "context", replies[0])))
    texts = among(_TEXTS)
    return texts if len(texts) == 1 else []


def choose_columns(sample: Sequence[Mapping[str, Any]], column: str | None, source: str) -> list[str]:
    """The normal names of the columns to read, judged by the first rows."""
    names = list(dict.fromkeys(name for row in sample for name in row))
    if known := known_columns(names, column):
        return known
    present = {normal(name) for name in names}
    missing = "text"
    if column is None:
        candidates = {normal(name) for row in sample for name, cell in row.items() if _may_be_text(name, cell)}
        if len(candidates) == 1:
            return list(candidates)
    else:
        missing = next(name for name in _wanted(column, present) if name not in present)
    raise MoDError(f'{source} has no "{missing}" column. It has: {listed(names)}. Choose with --column.')


def prompt_columns(chosen: Sequence[str]) -> Sequence[str]:
    """The chosen columns that come before the completion. Empty if they are all plain text."""
    for index, name in enumerate(chosen):
        if name in _REPLIES:
            return chosen[:index]
    return chosen[:-1] if any(name in _PROMPTS for name in chosen[:-1]) else []


def listed(names: Iterable[str]) -> str:
    """Column names for a message of one line."""
    return ", ".join(" ".join(name.split())[:40] for name in list(names)[:30])


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(
        isinstance(item, dict) and ("role" in map(normal, item) or {"from", "value"} <= item.keys()) for item in cell
    )


def _may_be_text(name: str, cell: Any) -> bool:
    # CSV has no types, so its numbers and dates are strings too.
    return is_chat(cell) or (isinstance(cell, str) and not _NUMBER.fullmatch(cell) and not _ID.fullmatch(normal(name)))


def _wanted(column: str, present: Collection[str]) -> list[str]:
    return [normal(column)] if normal(column) in present else [normal(name) for name in column.split(",")]
