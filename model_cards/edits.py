"""Telling an owner's changes to a card from the generated text, and making them again in a new card.

A card ends with a comment that holds a short hash of each generated line and metadata entry. That is enough for a
three-way merge, wherever the card has been in the meantime. A pushed card has a second comment, with a hash of each
paragraph that the folder's card added, so that the next push can tell those from paragraphs written on the Hub.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import yaml
from huggingface_hub import CardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

MARKER = "<!-- hf-mod tells your edits from its own text by this line. Keep it. {}:{} -->"
_MARKER = re.compile(r"^<!-- hf-mod tells .* ([0-9a-f]*):([0-9a-f]*) -->[ \t]*$\n?", re.MULTILINE)
PUSHED = "<!-- hf-mod pushed these paragraphs from a folder. {} -->"
_PUSHED = re.compile(r"^<!-- hf-mod pushed .*\. ([0-9a-f ]*) -->[ \t]*$\n?", re.MULTILINE)
DIGITS = 4


class _HubLoader(yaml.SafeLoader):
    """The Hub reads YAML 1.2. In PyYAML's 1.1, Norwegian's `no` is false, and `12:30` is 750."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":int"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_HubLoader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("(true|True|TRUE|false|False|FALSE)$"), "tTfF")
_HubLoader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile("[-+]?(0|[1-9][0-9]*)$"), "-+0123456789")


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """The metadata and the text. Metadata that cannot be parsed counts as text, so that it is not lost."""
    card = card.replace("\r\n", "\n")
    if block := REGEX_YAML_BLOCK.search(card):
        with suppress(yaml.YAMLError, ValueError, TypeError, RecursionError):
            return CardData(**(yaml.load(block[2], _HubLoader) or {})).to_dict(), card[block.end() :]
    return {}, card


def merge(metadata: dict[str, Any], text: str, earlier: Sequence[str], checkpoint: str | None = None) -> str:
    """A card of this metadata and text, with the changes made to `earlier` cards. In a conflict the last one wins.

    In a push the last is the folder's, and `checkpoint` identifies its weights. Paragraphs that an earlier push of that
    checkpoint brought stay only if the folder's card still has them.
    """
    lines, merged = text.strip().split("\n"), dict(metadata)
    marks = list(map(_mark, lines))
    added: dict[int, list[str]] = {}  # by the generated line that they stand before
    removed: set[int] = set()
    brought: list[str] = []
    for number, card in enumerate(earlier, 1):
        their_metadata, body = split_card(card)
        pushed, body = " ".join(_PUSHED.findall(body)).split(), _PUSHED.sub("", body)
        found = _MARKER.search(body)
        line_marks, entry_marks = (re.findall("." * DIGITS, part) for part in (found.groups() if found else ("", "")))
        for key, value in their_metadata.items():
            if key == "tags":
                tags = value if isinstance(value, list) else [value]
                merged[key] = list(dict.fromkeys([*merged.get(key, []), *map(str, tags)]))
            elif _mark((key, value)) not in entry_marks:
                merged[key] = value
        theirs = _MARKER.sub("", body).strip("\n").split("\n")
        changes = _changes(line_marks, theirs, marks) if found else [(len(lines), 0, ["", *theirs])]
        from_other_cards = list(added.values())
        for place, count, own in changes:
            if checkpoint is not None:
                paragraphs = {each: _paragraph_mark(checkpoint, each) for each in _paragraphs(own)}
                if number == len(earlier):
                    brought += paragraphs.values()
                elif stale := {each for each, mark in paragraphs.items() if mark in pushed}:
                    if stale == paragraphs.keys():
                        continue
                    own = _without(own, stale)
            removed.update(range(place, place + count))
            if not any(_contains(kept, own) for kept in from_other_cards):
                added[place] = _union(added.get(place, []), own)

    result = []
    for place in range(len(lines) + 1):
        result += added.get(place, []) + ([] if place in removed else lines[place : place + 1])
    marker = MARKER.format("".join(marks), "".join(map(_mark, metadata.items())))
    marker = f"{PUSHED.format(' '.join(brought))}\n{marker}" if brought else marker
    return "---\n{}\n---\n\n{}\n\n{}\n".format(CardData(**merged).to_yaml(), "\n".join(result).strip("\n"), marker)


def _mark(item: object) -> str:
    return hashlib.sha256(str(item).rstrip().encode()).hexdigest()[:DIGITS]


def _paragraph_mark(checkpoint: str, paragraph: str) -> str:
    return hashlib.sha256((checkpoint + paragraph).encode()).hexdigest()[: 2 * DIGITS]


def _paragraphs(lines: list[str]) -> list[str]:
    return ["\n".join(group) for filled, group in groupby(lines, bool) if filled]


def _without(lines: list[str], paragraphs: set[str]) -> list[str]:
    """Each goes with the blank lines that follow it."""
    kept, dropped = list[str](), False
    for filled, group in groupby(lines, bool):
        part = list(group)
        dropped = "\n".join(part) in paragraphs if filled else dropped
        kept += [] if dropped else part
    return kept


def _differences(old: list[str], new: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    return SequenceMatcher(None, old, new, autojunk=False).get_opcodes()


def _changes(old: list[str], edited: list[str], new: list[str]) -> Iterator[tuple[int, int, list[str]]]:
    """Each edit of the `old` text as a place in the `new`, how many lines it removes there, and the lines it adds."""
    update = _differences(old, new)
    for kind, start, end, first, last in _differences(old, list(map(_mark, edited))):
        if kind == "equal":
            continue
        for change, old_start, old_end, new_start, new_end in update:
            if change == "equal" and old_start <= start and end <= old_end:
                yield new_start + start - old_start, end - start, edited[first:last]
                break
            if end < old_end or old_end == len(old):  # what was edited has changed since, so both are kept
                yield new_start + end - old_start if change == "equal" else new_end, 0, edited[first:last]
                break


def _contains(lines: list[str], part: list[str]) -> bool:
    text = "\n".join(part).strip()
    return bool(text) and f"\n{text}\n" in "\n{}\n".format("\n".join(lines))


def _union(first: list[str], second: list[str]) -> list[str]:
    parts = _differences(first, second)
    return [item for kind, a, b, c, d in parts for item in first[a:b] + ([] if kind == "equal" else second[c:d])]
