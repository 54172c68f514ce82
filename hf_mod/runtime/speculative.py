"""Drafts from n-grams: what followed the text's last tokens when they stood earlier in it.

The model checks a draft in the pass that it needs anyway. The sampler then chooses each token as it always does, and
the draft only decides how many of the pass's logits can be used. So no answer changes, greedy or sampled.
"""

import numpy as np

from hf_mod.model.errors import check_choice

LONGEST_DRAFT = 7
# How often the token after a match of 1, 2, ... tokens comes again, until a request's own record outweighs this guess.
PRIOR, PRIOR_WEIGHT = (0.15, 0.3, 0.45, 0.55, 0.65, 0.8), 4
STEP_COST = 4  # reading the weights takes at least as long as the arithmetic for so many more tokens


def check_speculate(speculate: str) -> None:
    check_choice("--speculate", speculate, ("auto", "off"))


def worthwhile_chance(sequences: int) -> float:
    """The chance of being right above which a drafted token gains more than it slows a step of so many sequences."""
    return sequences / (sequences + STEP_COST)


class Drafter:
    """One request's. It marks its guess at each token, drafted or not, and so stops where drafts would not pay."""

    def __init__(self) -> None:
        self.right, self.guessed = [PRIOR_WEIGHT * chance for chance in PRIOR], [PRIOR_WEIGHT] * len(PRIOR)
        self._text = np.empty(0, np.int64)
        self._guesses: list[tuple[int, int]] = []  # each token, with the length of the match before it, less 1

    def propose(self, token_ids: list[int], most: int, least_chance: float) -> list[int]:
        """Up to `most` tokens that each have at least this chance of being reached and right."""
        new = token_ids[len(self._text) :]
        self._mark(new)
        self._text = np.append(self._text, new)
        start, matched = self._match()
        source, draft, chance = token_ids[start : start + LONGEST_DRAFT], list[int](), 1.0
        self._guesses = []
        for at in range(LONGEST_DRAFT if matched else 0):
            token, kind = source[at % len(source)], min(matched + at, len(PRIOR)) - 1
            self._guesses.append((token, kind))
            chance *= self.right[kind] / self.guessed[kind]
            if chance < least_chance or at == most:
                break
            draft.append(token)
        return draft

    def _mark(self, new: list[int]) -> None:
        for token, (guess, kind) in zip(new, self._guesses, strict=False):
            self.guessed[kind] += 1
            self.right[kind] += token == guess
            if token != guess:
                break

    def _match(self) -> tuple[int, int]:
        """Where the latest of the longest matches with the text's end stops, and its length."""
        text, best = self._text, (0, 0)
        stops = np.flatnonzero(text[:-1] == text[-1]) + 1
        for length in range(1, len(PRIOR) + 1):
            if not len(stops):
                break
            best, stops = (int(stops[-1]), length), stops[stops > length]
            stops = stops[text[stops - length - 1] == text[-length - 1]]
        return best
