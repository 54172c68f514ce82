"""Windows to train on: which documents share one, and which of its tokens are predicted."""

import hashlib
from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from hf_mod.model.errors import MoDError

from .marks import ANSWER, SEPARATOR, START

BLOCK_TOKENS = 1 << 20


class Example(NamedTuple):
    """One window. Every field is [length]."""

    ids: torch.Tensor  # int64; 0 in padding
    positions: torch.Tensor  # int64; from 0 in each document, and 0 in padding
    real: torch.Tensor  # bool; False in padding, which is on the right
    targets: torch.Tensor  # bool; this token is to be predicted from those before it


class Packed:
    """The examples of a `Tokens`, read on demand. Each is a range of the ids, with BOS and padding added."""

    def __init__(
        self,
        ids: np.ndarray,
        marks: np.ndarray | None,
        length: int,
        *,
        bos: int | None,
        closing: tuple[int, ...],
        ranges: Iterator[tuple[int, int]] | None,
        answers_only: bool,
        longest: int,
    ) -> None:
        """`ranges` are the joined windows. Without them, the documents are packed apart."""
        self.length, self.apart, self.answers_only = length, ranges is None, answers_only
        self._bos, self._longest = bos, longest
        self._ids = np.asarray(ids)
        self._marks = np.broadcast_to(np.uint8(ANSWER), len(ids)) if marks is None else np.asarray(marks)
        self._closing = np.array(closing if self.apart else (), dtype=np.int64)
        if ranges is None:
            ranges = (each for each in self._pack() if self._arrays(*each)[2].any())
        self._ranges = np.asarray(array("q", (bound for each in ranges for bound in each))).reshape(-1, 2)
        if not any(example.targets.any() for example in self):
            raise MoDError(
                "The data has no answers to predict: no completion or assistant turn lies within a window. "
                "Give data with answers, or choose --loss-on all."
                if answers_only and not (self._marks[:BLOCK_TOKENS] & ANSWER).all()
                else "There is too little text: no document has the 2 tokens needed at least. Give more."
            )

    def __len__(self) -> int:
        return len(self._ranges)

    def __getitem__(self, index: int) -> Example:
        ids, positions, targets = self._arrays(*self._ranges[index])
        fields = (ids, positions, np.ones(len(ids), dtype=bool), targets)
        padding = max(0, self.length - len(ids)) if self.apart else 0
        return Example(*(torch.from_numpy(np.pad(field, (0, padding))) for field in fields))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def is_cut(self, index: int) -> bool:
        """Whether a window starts inside a document."""
        return not self._marks[self._ranges[index, 0]] & START

    def fingerprint(self) -> str:
        """A hash of the ids, their marks and the packing. File names and formats are no part of it."""
        digest = hashlib.sha256(repr((self.length, self.apart, self.answers_only, self._bos, len(self._ids))).encode())
        for values, dtype in ((self._ids, "<i4"), (self._marks, "u1"), (self._closing, "<i4"), (self._ranges, "<i8")):
            for start in range(0, len(values), BLOCK_TOKENS):
                digest.update(values[start : start + BLOCK_TOKENS].astype(dtype).tobytes())
        return digest.hexdigest()

    def _arrays(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, positions and targets of a range, without padding."""
        closing = self._closing[max(0, start - len(self._ids)) : max(0, end - len(self._ids))]
        ids = np.concatenate([self._ids[start:end], closing])
        marks = np.concatenate([self._marks[start:end], np.full(len(closing), SEPARATOR | ANSWER, dtype=np.uint8)])
        first = (marks & START > 0) & self.apart
        first[0] = True
        targets = (marks & ANSWER > 0) | (not self.answers_only)
        if self._bos is not None:
            at = np.flatnonzero(first & (ids != self._bos))
            first[at] = False
            ids, first, targets = np.insert(ids, at, self._bos), np.insert(first, at, True), np.insert(targets, at, 0)
        index = np.arange(len(ids), dtype=np.int64)
        return ids, index - np.maximum.accumulate(index * first), targets & ~first

    def _pack(self) -> Iterator[tuple[int, int]]:
        """The range of each window, filled with documents in order."""
        opened, used, end = 0, 0, 0
        for start, end in pairwise(self._boundaries()):
            size = self._added(start) + end - start
            bare = size - bool(end > len(self._ids) or self._marks[end - 1] & SEPARATOR)
            # A document too long for any window fills this one, unless that would part an answer from its prompt.
            fills = bare > self.length and self.length - used >= 2 and self._marks[start] & ANSWER
            if used and used + size > self.length and not fills:
                yield opened, start
                opened, used = start, 0
            if self.length < bare and size <= self._longest and not self._marks[start] & ANSWER:
                yield start, end
                opened, size = end, 0
            while used + size > self.length:
                start += self.length - used - self._added(start)
                yield opened, start
                if start >= len(self._ids) or self._marks[start] & SEPARATOR:  # alone, it has nothing to end
                    opened, used, size = end, 0, 0
                else:
                    opened, used, size = start, 0, self._added(start) + end - start
            used += size
        if used:
            yield opened, end

    def _added(self, start: int) -> int:
        """1 if a BOS goes before this token when it is at position 0."""
        return int(self._bos is not None and self._ids[start] != self._bos)

    def _boundaries(self) -> Iterator[int]:
        yield 0
        for start in range(1, len(self._ids), BLOCK_TOKENS):
            yield from (start + np.flatnonzero(self._marks[start : start + BLOCK_TOKENS] & START)).tolist()
        yield len(self._ids) + len(self._closing)
