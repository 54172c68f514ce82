"""The parts of a question that data sets hold in lists and objects: passages, choices and reference answers."""

import re
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from hf_mod.model.errors import MoDError

from .columns import first, normal
from .messages import clean
from .rows import Row, filled

CHOICES = "choices", "options", "answer_choices", "endings"
_PASSAGE_TEXTS = "text", "passage_text", "paragraph_text", "page_content", "content", "contents", "sentences"
_REFERENCE_TEXTS = "text", "content", "value", "aliases", "spans"
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice)_?)?([a-j])")

Choices = dict[str, str]  # the text under each label


def flattened(row: Row) -> Iterator[Row]:
    """A row for each question. SQuAD has articles with "paragraphs", and those have "qas"."""
    where, cells = row
    for name in ("paragraphs", "qas"):
        inner = cells.get(name)
        if isinstance(inner, list) and all(isinstance(e, dict) and (name == "qas" or "qas" in e) for e in inner):
            outer = {key: cell for key, cell in cells.items() if key != name}
            for number, each in enumerate(inner, 1):
                yield from flattened((f"{where}, {name} {number}", outer | each))
            return
    yield row


def passages(cell: Any, where: str) -> str:
    """The text of one passage or of several, each below its title."""
    if isinstance(cell, dict):
        cell = {normal(key): value for key, value in cell.items()}
        if not (key := first(_PASSAGE_TEXTS, cell)):
            raise MoDError(f'{where} is nested, and has no "text" inside. Flatten it to a text or a list of texts.')
        title, text = cell.get("title"), cell[key[0]]
        if isinstance(title, list) and isinstance(text, list) and len(title) == len(text):  # as the Hub stores a list
            return passages([{"title": one, "text": other} for one, other in zip(title, text, strict=True)], where)
        body = _sentences(text, where) if isinstance(text, list) and title else passages(text, where)
        return f"{scalar(title, where)}\n{body}" if title else body
    if isinstance(cell, list):
        if len(cell) == 2 and isinstance(cell[0], str) and isinstance(cell[1], list):  # HotpotQA's title and sentences
            return passages({"title": cell[0], "text": cell[1]}, where)
        return "\n\n".join(filter(None, (passages(each, where) for each in cell)))
    return "" if cell is None else scalar(cell, where)


def _sentences(items: list[Any], where: str) -> str:
    return " ".join(passages(each, where).strip() for each in items)


def choice_columns(cells: dict[str, Any]) -> list[str]:
    """The column that lists the choices, or a column for each: `A`, `B`, ... or `option_a`, `option_b`, ..."""
    lettered = {match[1]: name for name in cells if (match := _CHOICE_COLUMN.fullmatch(name))}
    return first(CHOICES, cells) or [lettered[letter] for letter in sorted(lettered) if {"a", "b"} <= lettered.keys()]


def read_choices(cells: dict[str, Any], names: list[str], where: str) -> Choices:
    """Empty where the choices are one text, which then goes into the prompt as it is."""
    if len(names) != 1:
        return {name[-1].upper(): scalar(cells[name], f'{where}: "{name}"') for name in names}
    cell, where = cells[names[0]], f'{where}: "{names[0]}"'
    labels: Any = None
    if isinstance(cell, dict):
        labels, cell = (cell.get("label"), cell["text"]) if "text" in cell else (list(cell), list(cell.values()))
    if not isinstance(cell, list):
        return {}
    if all(isinstance(each, dict) and "text" in each for each in cell):
        labels, cell = [each.get("label") for each in cell], [each["text"] for each in cell]
    if not isinstance(labels, list) or len({str(label) for label in labels if label}) != len(cell):
        if len(cell) > len(ascii_uppercase):
            raise MoDError(f"{where} has more choices than there are letters. Write them into the question.")
        labels = ascii_uppercase
    return {scalar(label, where): scalar(text, where) for label, text in zip(labels, cell, strict=False)}


def read_references(cell: Any, where: str) -> list[str]:
    """One answer or several, also as SQuAD, TriviaQA or a chat holds them."""
    if isinstance(cell, dict) and (keys := [key for key in _REFERENCE_TEXTS if key in cell]):
        cell = [cell[key] for key in keys]
    if isinstance(cell, list):
        return list(dict.fromkeys(text for each in cell for text in read_references(each, where)))
    if not filled({"": cell}):
        return []
    if isinstance(cell, str) and cell.strip().lower() in ("true", "false"):  # CSV has no booleans
        return [cell.strip().capitalize()]
    return [re.sub(r"\A(-?\d+)\.0\Z", r"\1", scalar(cell, where).strip())]  # pandas writes 4.0 in a column with gaps


def numberings(questions: Iterable[tuple[Choices, list[str]]]) -> list[str]:
    """How a file's references may name their choices. It takes many rows to tell: 2 can be a text or a position."""
    given = [(choices, each) for choices, references in questions if choices for each in references]
    readings: dict[tuple[str | None, ...], str] = {}
    for way in "label", "text", "from 0", "from 1":
        if all(texts := tuple(_named(choices, reference, way) for choices, reference in given)):
            readings.setdefault(texts, way)
    return ["label"] if "label" in readings.values() else list(readings.values())


def chosen_text(choices: Choices, reference: str, ways: list[str], where: str) -> str:
    """The text of the choice that a reference names. One that names none stays as it is."""
    if len(ways) > 1:
        raise MoDError(
            f"{where} gives its right choice as the number {reference}, and no row shows whether the choices count "
            "from 0 or from 1, or whether that is a choice's text. Give each right choice by its letter."
        )
    if text := next(filter(None, (_named(choices, reference, way) for way in (*ways, "text", "label"))), None):
        return text
    if re.fullmatch(r"-?\d{1,2}", reference):
        raise MoDError(
            f"{where} has the reference {reference}, which is not one of its choices, nor a position counted as in the "
            "other rows. Give each right choice by its letter or its text."
        )
    return reference


def _named(choices: Choices, reference: str, way: str) -> str | None:
    if way == "label":
        return next((text for label, text in choices.items() if label.lower() == reference.strip("().").lower()), None)
    if way == "text":
        return next((text for text in choices.values() if text.strip().casefold() == reference.casefold()), None)
    return {str(at): text for at, text in enumerate(choices.values(), int(way == "from 1"))}.get(reference)


def scalar(cell: Any, where: str) -> str:
    if not isinstance(cell, str | int | float | Decimal | date):
        kind = "is nested" if isinstance(cell, list | dict) else "holds something else"
        raise MoDError(f"{where} {kind}, where a text or a number is meant. Flatten it, or choose another column.")
    return clean(str(cell))
