"""Which columns of a table hold its text."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

CHATS = ("messages", "conversations", "conversation", "chat")
SYSTEMS = ("system", "system_prompt", "system_message")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
_ANSWERS = ("completion", "response", "answer", "output", "solution")
REPLIES = (*_ANSWERS, "reply", *CHOSEN)
_REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
_TEXTS = ("content", "body", "document", "article", "sentence", "paragraph", "passage", "story")
_ID = re.compile(r"(.*_)?(id|uid|uuid|url)")
_NUMBER = re.compile(r"[-+\d\s.,:/%]*(?:(?<=\d)[eE][-+]?\d+)?")


@lru_cache(4096)
def normal(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\n\xa0\ufeff")).casefold()


def first(candidates: Iterable[str], present: Collection[str]) -> list[str]:
    return [name for name in candidates if name in present][:1]


def known_columns(names: Iterable[str], column: str | None) -> list[str]:
    """The columns that `column` asks for, or else those of a well-known layout. Empty if they are not there."""
    present = {normal(name) for name in names}
    if column is not None:
        wanted = wanted_columns(column, present)
        return wanted if present.issuperset(wanted) else []
    texts = [name for name in _TEXTS if name in present]
    return layout(present) or (texts if len(texts) == 1 else [])


def is_row(names: Collection[str], column: str | None) -> bool:
    """Whether these are the names of a row that has a text or a prompt."""
    return bool(known_columns(names, column) or (column is None and first(PROMPTS, set(map(normal, names)))))


def layout(present: Collection[str]) -> list[str]:
    """The columns of a text, a chat, a prompt with its reply, or a preference pair, in the order of reading."""
    if "text" in present:
        return ["text"]
    if chat := first(CHATS, present):
        return first(SYSTEMS, present) + chat + _reply(present)
    if _reply(present) and (first(PROMPTS, present) or _preference(present)):
        return exchange(present)
    return []


def exchange(present: Collection[str]) -> list[str]:
    """Whatever there is of a prompt and its reply."""
    prompt = ("history", *first(PROMPTS, present), "input", "context")
    return first(SYSTEMS, present) + [name for name in dict.fromkeys(prompt) if name in present] + _reply(present)


def _reply(present: Collection[str]) -> list[str]:
    return _preference(present) or first(REPLIES, present)


def _preference(present: Collection[str]) -> list[str]:
    return first(CHOSEN, present) if first(_REJECTED, present) else []


def prompt_columns(chosen: Sequence[str]) -> Sequence[str]:
    """Which of the columns that --column names come before the completion. Empty if they are all plain text."""
    for index, name in enumerate(chosen):
        if name in _ANSWERS:
            return chosen[:index]
    return chosen[:-1] if any(name in PROMPTS for name in chosen[:-1]) else []


def wanted_columns(column: str, present: Collection[str]) -> list[str]:
    return [normal(column)] if normal(column) in present else [normal(name) for name in column.split(",")]


def listed(names: Iterable[str]) -> str:
    """Column names for a message of one line."""
    names = list(names)
    more = f" and {len(names) - 30:,} more" * (len(names) > 30)
    return ", ".join(" ".join(name.split())[:40] for name in names[:30]) + more


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in map(normal, item) or {"from", "value"} <= item.keys())


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(map(is_message, cell))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def may_be_text(name: str, cell: Any) -> bool:
    # CSV has no types, so its numbers and dates are strings too.
    return is_chat(cell) or (isinstance(cell, str) and not is_number(cell) and not _ID.fullmatch(name))
