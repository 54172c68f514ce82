"""Whether an answer is right, and where two differ."""

import re
from difflib import SequenceMatcher

from hf_mod.terminal.escaping import inert

Piece = tuple[str, bool]  # some text, and whether the other answer lacks it

_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts in which each character counts as a word
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"


def _words(text: str) -> list[str]:
    return re.findall(_WORD, text.casefold())


def is_right(answer: str, reference: str) -> bool:
    """Whether it contains the reference's words in order, once case, punctuation and articles are dropped."""
    wanted, said = ([word for word in _words(text) if word not in ("a", "an", "the")] for text in (reference, answer))
    if not wanted:  # such as the "A" of a multiple-choice question
        return bool(re.search(rf"(?<!\w){re.escape(reference.strip())}(?!\w)", answer)) and bool(reference.strip())
    return f" {' '.join(wanted)} " in f" {' '.join(said)} "


def differences(one: str, other: str) -> tuple[list[Piece], list[Piece], float]:
    """Both answers in pieces that are safe to show, and the share of their words that match."""
    left, right = (re.findall(rf"(?:{_WORD}|\S)\s*|\s+", text) for text in (one, other))
    matcher = SequenceMatcher(None, left, right, autojunk=False)
    sides: tuple[list[Piece], list[Piece]] = [], []
    for step, a, b, c, d in matcher.get_opcodes():
        for side, words in zip(sides, (left[a:b], right[c:d]), strict=True):
            side += [(inert("".join(words), keep="\n\t"), step != "equal")] * bool(words)
    return *sides, matcher.ratio()
