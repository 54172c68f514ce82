"""A run of token ids, and the windows cut from it."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hf_mod.arguments.signatures import checked
from hf_mod.model.errors import MoDError

from .packing import Packed


@dataclass(frozen=True, eq=False)
class Tokens:
    """The ids of all documents, end to end."""

    ids: np.ndarray
    bos: int | None = None  # opens every window; None for tokenizers that prepend nothing
    truncated: bool = False  # the data goes on past these ids
    marks: np.ndarray | None = None  # the flags of each id; None for one document of plain text
    closing: tuple[int, ...] = ()  # ends the last answer; not in `ids`, where separators lie only between documents

    @classmethod
    def from_ids(cls, ids: Sequence[int] | np.ndarray | torch.Tensor, *, bos: int | None = None) -> Tokens:
        return cls(torch.as_tensor(ids, dtype=torch.long).flatten().cpu().numpy(), bos)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def highest_id(self) -> int:
        """Of all that a window can hold."""
        return max(int(self.ids.max(initial=0)), self.bos or 0, *self.closing)

    @checked
    def windows(self, length: int) -> Windows:
        """Consecutive windows without the partial tail. Text shorter than `length` gives one shorter window."""
        self._check(length)
        return Windows(self, length)

    @checked
    def packed(self, length: int, *, apart: bool = True, answers_only: bool = True, longest: int = 0) -> Packed:
        """Windows with their positions, padding and targets.

        Args:
            length: Tokens in a window.
            apart: Restart the positions with each document, and pad rather than split one that fits a window.
                Otherwise the windows are those of `windows`, and each counts as one document.
            answers_only: Predict completions, assistant turns and plain text, but no prompts.
            longest: With `apart`, a document that has a prompt and is too long for a window stays whole, in a longer
                window of its own, if it has up to this many tokens.
        """
        self._check(length)
        ranges = None if apart else Windows(self, length).ranges()
        return Packed(
            self.ids,
            self.marks,
            length,
            bos=self.bos,
            closing=self.closing,
            ranges=ranges,
            answers_only=answers_only,
            longest=longest,
        )

    def _check(self, length: int) -> None:
        if length < 2:
            raise MoDError(f"A window needs at least 2 tokens, not {length}. Choose a longer one.")
        if len(self) < 2:
            raise MoDError(f"There is too little text: it has {len(self)} of the 2 tokens needed at least. Give more.")


class Windows:
    """Equally long, non-overlapping windows of a `Tokens`, read on demand."""

    def __init__(self, tokens: Tokens, length: int) -> None:
        self._ids = np.asarray(tokens.ids)
        self._prefix = [] if tokens.bos is None else [tokens.bos]
        self._step = length - len(self._prefix)
        self._starts = array("q")
        start = 0
        while start < len(self._ids):
            # Where BOS is also EOS (OPT), a separator at the start of a window would double it.
            if self._prefix and self._ids[start] == tokens.bos:
                start += 1
                continue
            if start + self._step <= len(self._ids) or not self._starts:
                self._starts.append(start)
            start += self._step
        if not self._starts:
            raise MoDError("There is too little text: it has only special tokens. Give more.")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> torch.Tensor:
        start = self._starts[index]
        return torch.tensor(self._prefix + self._ids[start : start + self._step].tolist(), dtype=torch.long)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[index] for index in range(len(self)))

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Where each window starts and ends in the ids."""
        return ((start, min(start + self._step, len(self._ids))) for start in self._starts)

    def evenly(self, count: int) -> torch.Tensor:
        """Up to `count` evenly spaced windows: [n, length]."""
        if count < 1:
            raise MoDError(f"The number of windows must be at least 1, not {count}.")
        return torch.stack([self[index] for index in even_places(len(self), count)])


def even_places(total: int, count: int) -> range:
    """Which of `total` windows a measurement scores."""
    return range(0, total, max(1, total // count))[:count]
