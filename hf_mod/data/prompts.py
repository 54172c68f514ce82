"""Prompts to answer, each with the right answers that its file gives."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_mod.model.errors import MoDError

from .arrow_rows import hub_rows
from .cells import is_history, read_cells
from .columns import (
    CHATS,
    PROMPTS,
    REPLIES,
    SYSTEMS,
    first,
    is_chat,
    is_message,
    listed,
    may_be_text,
    normal,
    wanted_columns,
)
from .decode import open_text, suffix
from .documents import file_rows
from .limits import check_size
from .literals import literal
from .messages import clean
from .pieces import WHOLE_CHARS, Message
from .questions import (
    Choices,
    choice_columns,
    chosen_text,
    flattened,
    numberings,
    passages,
    read_choices,
    read_references,
)
from .rows import Row, check_unique, filled
from .sources import CSV_SUFFIXES, Data, Hub, find_files, parse_sources

DOCUMENTS = "context", "contexts", "ctxs", "document", "documents", "passage", "passages", "paragraphs", "article"
REFERENCES = (
    *("reference", "references", "answers", "expected", "expected_answer", "target", "ground_truth"),
    *("answerkey", "answer_key", "correct_answer", "final_answer", *REPLIES),
)
NUMBERING_ROWS = 200  # that show how a file's references name their choices


class Prompt(NamedTuple):
    messages: list[Message]  # they end with the one to answer
    references: list[str]
    where: str
    choices: Choices
    unread: tuple[str, ...] = ()  # its row's other columns that hold text


def read_prompts(data: Data, column: str | None, reference_column: str | None = None) -> Iterator[Prompt]:
    for source in parse_sources(data):
        if isinstance(source, Hub):
            yield from _from_rows(hub_rows(source), column, reference_column)
            continue
        for file in find_files(source):
            if (rows := file_rows(file, column)) is None:
                yield from _from_text(file, column, reference_column)
            else:
                typed = map(_typed, rows) if suffix(file) in CSV_SUFFIXES else rows
                yield from _from_rows(typed, column, reference_column)


def _from_text(file: Path, column: str | None, reference_column: str | None) -> Iterator[Prompt]:
    """Blank lines part the prompts. Without any, each line is one."""
    if column is not None or reference_column is not None:
        option = "--reference-column" if column is None else "--column"
        raise MoDError(f"{file} is plain text, and has no columns. Leave out {option}.")
    with open_text(file) as stream:
        text = stream.read(WHOLE_CHARS + 1)
    if len(text) > WHOLE_CHARS:
        raise MoDError(f"{file} has over {WHOLE_CHARS:,} characters. Give fewer prompts, or give them as JSON Lines.")
    text = clean(text).strip()
    parts = re.split(r"\n\s*\n", text)
    for number, part in enumerate(parts if len(parts) > 1 else text.split("\n") * bool(text), 1):
        yield Prompt([{"role": "user", "content": part.strip()}], [], f"{file}, prompt {number}", {})


def _typed(row: Row) -> Row:
    """A CSV row, with the lists and objects that its cells spell. A question or an answer such as [1, 2] stays text."""

    def typed(name: str, text: str) -> Any:
        value = literal(text)
        if is_chat(value) or value == [] or name.endswith("s"):
            return value
        has_text = '"' in text or "'" in text
        return value if has_text and name not in PROMPTS else text

    return row[0], {name: typed(normal(name), text) for name, text in row[1].items()}


def _from_rows(rows: Iterator[Row], column: str | None, reference_column: str | None) -> Iterator[Prompt]:
    flat = (each for row in rows for each in flattened(row) if filled(each[1]))
    head = list(islice(flat, 1))
    if head and (choice_columns(filled(head[0][1])) or reference_column is not None):
        head += islice(flat, NUMBERING_ROWS - 1)
    names = dict.fromkeys(name for _, row in head for name in row)
    if head and reference_column is not None and normal(reference_column) not in map(normal, names):
        raise MoDError(
            f'{head[0][0]} has no "{reference_column}". It has: {listed(names)}. Choose with --reference-column.'
        )
    prompts = [_prompt(row, column, reference_column) for row in head]
    ways = numberings((each.choices, each.references) for each in prompts)
    for prompt in chain(prompts, (_prompt(row, column, reference_column) for row in flat)):
        if prompt.choices:
            texts = [chosen_text(prompt.choices, each, ways, prompt.where) for each in prompt.references]
            prompt = prompt._replace(references=texts)
        yield prompt


def _prompt(row: Row, column: str | None, reference_column: str | None) -> Prompt:
    where, cells = row[0], filled(row[1])
    answer = [] if reference_column is None else first([normal(reference_column)], cells)
    names = _columns({name: cell for name, cell in cells.items() if name not in answer}, row, column)
    options = choice_columns({name: cells[name] for name in names})
    if reference_column is None:
        answer = first((*REFERENCES, *["label"] * bool(options)), cells.keys() - set(names))
    names = first(SYSTEMS, cells.keys() - {*names, *answer}) + names
    check_unique([*names, *answer], row[1], where)

    choices = read_choices(cells, options, where)
    parts = {name: _part(cells, name, where) for name in names if not (choices and name in options)}
    if choices:
        parts["choices"] = "\n".join(f"{label}. {text}" for label, text in choices.items())
    messages = _messages(parts)
    check_size(sum(len(message["content"]) for message in messages), where)
    references = read_references(cells[answer[0]], f'{where}: "{answer[0]}"') if answer else []
    if messages[-1]["role"] == "assistant":
        said = messages.pop()["content"]
        references = references or [said] * (reference_column is None and bool(said.strip()))
    if not any(message["role"] == "user" for message in messages):
        raise MoDError(f"{where} has no message from a user to answer.")
    unread = (name for name in cells if name not in (*names, *answer) and _holds_text(name, cells[name]))
    return Prompt(messages, references, where, choices, tuple(unread))


def _columns(cells: dict[str, Any], row: Row, column: str | None) -> list[str]:
    """The filled columns that make up the prompt, in order."""
    if column is not None:
        present = set(map(normal, row[1]))
        wanted = wanted_columns(column, present)
        names = [name for name in wanted if name in cells] if present.issuperset(wanted) else []
    elif chat := first(CHATS, cells):
        names = chat
    elif asked := first(PROMPTS, cells):
        history = ["history"] * is_history(cells.get("history"))
        parts = [*history, *first(DOCUMENTS, cells), *asked, *first(["input"], cells), *choice_columns(cells)]
        names = list(dict.fromkeys(parts))
    else:
        names = first(["text"], cells)
    if names:
        return names
    nested = [name for name, cell in cells.items() if isinstance(cell, list | dict)]
    advice = f', or flatten what is nested in "{nested[0]}" to one row for each question' if nested else ""
    raise MoDError(f'{row[0]} has no "{column or "prompt"}". It has: {listed(cells)}. Choose with --column{advice}.')


def _part(cells: dict[str, Any], name: str, where: str) -> str | list[Message]:
    cell = cells[name]
    is_messages = (
        name == "history" or is_chat(cell) or is_message(cell) or (isinstance(cell, dict) and "messages" in cell)
    )
    if isinstance(cell, list | dict) and not is_messages:
        return passages(cell, f'{where}: "{name}"')
    return read_cells(cells, [name], where)[name]


def _holds_text(name: str, cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(_holds_text(name, each) for each in (cell.values() if isinstance(cell, dict) else cell))
    return may_be_text(name, cell)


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
