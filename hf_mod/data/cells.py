"""The chosen cells of one row, joined into a text or a chat."""

import re
from collections.abc import Sequence
from itertools import accumulate, cycle
from typing import Any

from hf_mod.model.errors import MoDError

from .columns import CHATS, CHOSEN, PROMPTS, REPLIES, SYSTEMS, first, is_chat, is_message
from .json_values import embedded
from .limits import check_size
from .literals import literal
from .messages import clean, read_messages, read_tools
from .pieces import Chat, Message, Piece, Span, Text
from .tally import Tally
from .turns import shared_length

_ROLES = {
    **dict.fromkeys(SYSTEMS, "system"),
    **dict.fromkeys((*PROMPTS, "context"), "user"),
    **dict.fromkeys(REPLIES, "assistant"),
}
_MESSAGES_IN_A_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_WHOLE_WORDS = re.compile(r"\A(?:.*\s)?", re.DOTALL)

Part = str | list[Message]


def read_cells(cells: dict[str, Any], names: list[str], where: str) -> dict[str, Part]:
    """The text or the messages in each of the named cells."""
    if _holds_table([cells[name] for name in names if name != "history"]):
        raise MoDError(
            f'{where} holds whole columns, with many values under "{names[0]}". Write one object for each row, '
            'as pandas does with orient="records".'
        )
    return {name: _part(cells[name], name, where) for name in names}


def read_chat(cells: dict[str, Any], names: list[str], where: str) -> dict[str, Part]:
    """A chat with the system prompt beside it. The reply beside it is read only if the chat does not end with one."""
    parts = read_cells(cells, [name for name in names if name not in REPLIES], where)
    chat = parts[first(CHATS, parts)[0]]
    answered = isinstance(chat, str) or chat[-1]["role"] == "assistant"
    return parts if answered else parts | read_cells(cells, first(REPLIES, names), where)


def row_document(
    cells: dict[str, Any], parts: dict[str, Part], prompts: Sequence[str] | None, where: str, tally: Tally
) -> tuple[Piece | None, list[str]]:
    """The row's document, or None if it has no text, and the columns that went into it."""
    check_size(sum(len(text) for part in parts.values() for text in _texts(part)), where)
    if all(isinstance(part, str) or _is_pairs(cells[name]) for name, part in parts.items()):
        text = _plain(parts, prompts, cells.get("rejected"))
        return text if text.text.strip() else None, list(parts)
    messages = _messages(parts, where)
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        return None, []
    # OpenAI's preference files hold the tools, with the messages, under "input".
    holder = cells["input"] if "input" in parts and isinstance(cells["input"], dict) else cells
    tools = first(("tools", "functions"), holder)
    return Chat(messages, where, read_tools(holder[tools[0]], where) if tools else None, tally), [*parts, *tools]


def is_history(cell: Any) -> bool:
    """Whether a cell holds the earlier turns of a chat."""
    return is_chat(cell) or _is_pairs(cell)


def _is_pairs(cell: Any) -> bool:
    """Alpaca's history is a list of [instruction, reply]."""
    return isinstance(cell, list) and all(
        isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in cell
    )


def _holds_table(cells: list[Any]) -> bool:
    """Whether the cells are a table stored by column: equally long lists of strings, or pandas' maps of row numbers."""
    if len(cells) > 1 and all(isinstance(cell, list) and isinstance(cell[0], str) for cell in cells):
        return all(len(cell) == len(cells[0]) > 1 for cell in cells)
    return any(isinstance(cell, dict) and all(str(key).isdigit() for key in cell) for cell in cells)


def _part(cell: Any, name: str, where: str) -> Part:
    if (
        isinstance(cell, str)
        and name in (*CHATS, *CHOSEN, "prompt", "completion")
        and _MESSAGES_IN_A_STRING.match(cell)
    ):
        cell = embedded(literal(cell), f'{where}: "{name}"')
    if isinstance(cell, dict) and is_chat(cell.get("messages")):
        cell = cell["messages"]
    if is_message(cell):
        cell = [cell]
    if name == "history" and _is_pairs(cell):
        texts = (text for pair in cell for text in pair)
        cell = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    if is_chat(cell):
        return read_messages(cell, where)
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        cell = "\n".join(cell)
    if not isinstance(cell, str | int | float):
        raise MoDError(
            f'{where}: "{name}" holds a {type(cell).__name__} that is neither text nor chat messages. '
            "Choose another column with --column."
        )
    return clean(str(cell))


def _texts(part: Part) -> list[str]:
    return [part] if isinstance(part, str) else [message["content"] for message in part]


def _plain(parts: dict[str, Part], prompts: Sequence[str] | None, rejected: Any) -> Text:
    texts: list[str] = []
    answered: list[bool] = []
    for name, part in parts.items():
        texts += _texts(part)
        answered += [name not in (prompts or ())] if isinstance(part, str) else [False, True] * (len(part) // 2)
    text = "\n".join(texts)
    if prompts is None:
        return Text(text)
    if list(parts) == ["chosen"] and isinstance(rejected, str):  # both begin with their prompt
        return Text(
            text, answers=[(len(_WHOLE_WORDS.findall(text[: shared_length(clean(rejected), text)])[0]), len(text))]
        )
    answers: list[Span] = []
    for start, each, answer in zip(
        accumulate((len(each) + 1 for each in texts), initial=0), texts, answered, strict=False
    ):
        if answer:
            answers.append((answers.pop()[0] if answers and answers[-1][1] + 1 == start else start, start + len(each)))
    return Text(text, answers=answers)


def _messages(parts: dict[str, Part], where: str) -> list[Message]:
    """One chat. A string is a message in the role that its column's name stands for."""
    messages: list[Message] = []
    previous = None
    for name, part in parts.items():
        if isinstance(part, str) and name not in _ROLES:
            raise MoDError(f"{where} mixes plain text and chat messages. Choose one kind with --column.")
        added = [{"role": _ROLES[name], "content": part}] if isinstance(part, str) else part
        if name in (*CHATS, *REPLIES) and added[0]["role"] != "assistant":
            # A preferred chat often repeats its prompt, and any chat may repeat the system prompt beside it.
            said = {(message["role"], message["content"].strip()) for message in added}
            messages = [message for message in messages if (message["role"], message["content"].strip()) not in said]
        if messages and isinstance(previous, str) and messages[-1]["role"] == added[0]["role"]:
            added = [added[0] | {"content": f"{messages.pop()['content']}\n{added[0]['content']}"}, *added[1:]]
        messages, previous = messages + added, part
    return messages
