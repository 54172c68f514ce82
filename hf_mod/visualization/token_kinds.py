"""Kinds of token, and the depth that each kind gets."""

from collections import Counter, defaultdict
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

import regex

KINDS = PUNCTUATION, COMMON, RARE, DIGITS, OTHER = "punctuation", "common words", "rare words", "digits", "other"
COMMON_IDS = 5000
EXAMPLES = 3
RULE = (
    "A token counts with the whole word that it is part of. A word is common if the tokenizer has it, as written or "
    f"in lower case, as one token among its first {COMMON_IDS:,}: tokenizers list frequent words first. Any other word "
    "is rare. An ending such as 's is ignored, and a word that starts with a digit counts as digits. Spaces, symbols, "
    "emoji and special tokens are other. The first token always runs everything, and is left out."
)

_WORD = regex.compile(r"[\p{L}\p{N}](?:[\p{L}\p{M}\p{N}\u200c]|['\u2019](?=\p{L})|(?<=\p{N})[.,](?=\p{N}))*")


class Token(NamedTuple):
    id: int
    piece: int  # the part of the text that it is shown in
    label: str
    kind: str
    word: str  # in lower case; empty for OTHER
    end: int  # of its characters in the text; 0 for one that the tokenizer adds


class Words:
    """The words of one text."""

    def __init__(self, text: str, tokenizer: Any) -> None:
        self.text, self.tokenizer = text, tokenizer
        self.by_character: dict[int, tuple[str, str]] = {}
        for found in _WORD.finditer(text):
            self.by_character |= dict.fromkeys(range(*found.span()), (self._kind(found[0]), found[0].lower()))

    def at(self, start: int, end: int) -> tuple[str, str]:
        """The kind and the word of the token that covers these characters."""
        for index in range(start, end):
            if index in self.by_character:
                return self.by_character[index]
        marks = regex.search(r"\p{P}+", self.text[start:end])
        return (PUNCTUATION, marks[0]) if marks else (OTHER, "")

    def _kind(self, word: str) -> str:
        if regex.match(r"\p{N}", word):
            return DIGITS
        stem = regex.split(r"['\u2019]", word)[0]
        # After another word, it gets the same leading space from every tokenizer.
        before, *forms = self.tokenizer(["a", f"a {stem}", f"a {stem.lower()}"], add_special_tokens=False)["input_ids"]
        whole = [ids[-1] for ids in forms if len(ids) == len(before) + 1 and ids[-1] != self.tokenizer.unk_token_id]
        return COMMON if min(whole, default=COMMON_IDS) < COMMON_IDS else RARE


def summarise(tokens: list[Token], result: dict[str, Any]) -> dict[str, Any]:
    """For one forward pass, the mean depth and FLOP share of each kind among these first `tokens`, and a verdict."""
    depths, shares = result["depths"], result["shares"]
    uses = Counter(word for word, _ in groupby(token.word for token in tokens))  # a word may span several tokens
    kinds: dict[str, dict[str, Any]] = {}
    for kind in KINDS:
        members = [index for index, token in enumerate(tokens) if index and token.kind == kind]
        words = defaultdict(list)
        for index in members:
            words[tokens[index].word].append(depths[index])
        examples = sorted(filter(None, words), key=lambda word: (-uses[word], -len(word)))[:EXAMPLES]
        kinds[kind] = {
            "name": kind,
            "count": len(members),
            # Rounded here, since Python and JavaScript round halves differently.
            "depth": round(fmean(depths[index] for index in members), 1) if members else None,
            "share": fmean(shares[index] for index in members) if members else None,
            "examples": [(word, round(fmean(words[word]), 1)) for word in examples],
        }
    return {"kinds": list(kinds.values()), "verdict": _verdict(kinds[COMMON]["share"], kinds[RARE]["share"])}


def contrast(kinds: list[dict[str, Any]]) -> list[str]:
    """A common word of the text and a rare one, if it has both."""
    words = [kind["examples"][0][0][:40] for kind in kinds if kind["name"] in (COMMON, RARE) and kind["examples"]]
    return words if len(words) == 2 else []


def _verdict(common: float | None, rare: float | None) -> str:
    if common is None or rare is None:
        return "This text does not have both common and rare words to compare."
    percent = round(100 * (common / rare - 1))
    comparison = f"{abs(percent)}% {'fewer' if percent < 0 else 'more'} FLOPs than" if percent else "the same as"
    return f"In this text, common words cost {comparison} rare words, per token."
