"""Where two answers differ."""

from difflib import SequenceMatcher

import regex

from hf_mod.evaluation.words import WORD
from hf_mod.terminal.escaping import inert

Piece = tuple[str, bool]  # some text, and whether the other answer lacks it

_PIECE = regex.compile(rf"\s+|(?:{WORD}|\X)\s*", regex.V1)


def differences(one: str, other: str) -> tuple[list[Piece], list[Piece], float]:
    """Both answers in pieces that are safe to show, and the share of their words that match."""
    left, right = _PIECE.findall(one), _PIECE.findall(other)
    matcher = SequenceMatcher(None, left, right, autojunk=False)
    sides: tuple[list[Piece], list[Piece]] = [], []
    for step, a, b, c, d in matcher.get_opcodes():
        for side, words in zip(sides, (left[a:b], right[c:d]), strict=True):
            side += [(inert("".join(words), keep="\n\t"), step != "equal")] * bool(words)
    return *sides, matcher.ratio()
