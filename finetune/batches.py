"""The text of a run: what is held out, and which windows each process gets at each step."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_mod.convert.sampling import spaced
from hf_mod.data import Example, Packed


class Totals(NamedTuple):
    """Of a whole step, over all processes. Losses are divided by these, so the split of a batch changes nothing."""

    tokens: int
    targets: int


def stack(examples: Sequence[Example], device: torch.device) -> Example:
    return Example(*(torch.stack(field).to(device) for field in zip(*examples, strict=True)))


def whole_windows(windows: Tensor) -> list[Example]:
    """Each row as one document."""
    positions = torch.arange(windows.shape[1])
    return [Example(ids, positions, positions >= 0, positions > 0) for ids in windows]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(count)


class Batches:
    """The place in the data follows from the step alone, so a resumed run has no reader to restore."""

    def __init__(self, text: Packed | Sequence[Example], held_out: int, seed: int) -> None:
        self.text, self.seed = text, seed
        self.held_out = spaced(range(len(text)), min(held_out, len(text) // 5))
        self.used = np.delete(np.arange(len(text)), self.held_out)
        self.length = len(text[0].ids)
        self.checked = [text[i] for i in self.held_out or range(min(held_out, len(text)))]

    def at(self, step: int, per_step: int) -> tuple[list[Example], Totals]:
        """The windows of all processes for a step, counted from 0. Each pass over the text has a new order."""
        places = (divmod(place, len(self.used)) for place in range(step * per_step, (step + 1) * per_step))
        examples = [self.text[self.used[_order(len(self.used), self.seed, epoch)[at]]] for epoch, at in places]
        return examples, Totals(sum(int(e.real.sum()) for e in examples), sum(int(e.targets.sum()) for e in examples))

    def windows(self, count: int) -> Tensor:
        """[count or fewer, length], spread over the training text. A padded window is filled up from the next ones."""
        rows = []
        for start in spaced(range(len(self.used)), count):
            row = torch.zeros(0, dtype=torch.long)
            for at in range(start, start + len(self.used)):
                example = self.text[self.used[at % len(self.used)]]
                row = torch.cat([row, example.ids[example.real]])
                if len(row) >= self.length:
                    break
            rows.append(row[: self.length])
        return torch.stack(rows)
