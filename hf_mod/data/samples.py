"""Windows that know where their prompts end, to calibrate, train and measure on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_mod.model.errors import MoDError

from .marks import ANSWER, SEPARATOR
from .packing import Example
from .tokens import Tokens

TEXT = "text"  # the kind of whatever the user gave


def prompt_length(length: int) -> int:
    """How many tokens of a plain text count as its prompt: three quarters."""
    return max(1, 3 * length // 4)


def has_answers(text: Tokens) -> bool:
    """Whether the data itself tells prompts from answers, anywhere."""
    if text.marks is None:
        return False
    roles = text.marks & (ANSWER | SEPARATOR)
    return not roles.all() and bool((roles == ANSWER).any())


@dataclass(frozen=True, eq=False)
class Samples:
    """Every tensor is [windows, length]. Any index gives `Samples` again, so `samples[3]` holds one window."""

    ids: Tensor  # int64; 0 in padding
    positions: Tensor  # int64; from 0 in each document, and 0 in padding
    real: Tensor  # bool; False in padding, which is on the right
    prompt: Tensor  # bool; True from a document's start to the end of its prompt
    scored: Tensor  # bool; this token is to be predicted from those before it
    kinds: tuple[str, ...]  # of each window's text, such as "code"

    @classmethod
    def plain(cls, ids: Tensor, kind: str = TEXT, prompt: int | None = None) -> Samples:
        """One document in each row of `ids`. Its first `prompt` tokens, three quarters by default, are the prompt."""
        count, length = ids.shape
        positions = torch.arange(length).repeat(count, 1)
        in_prompt = positions < (prompt_length(length) if prompt is None else prompt)
        return cls(ids, positions, positions >= 0, in_prompt, ~in_prompt & (positions > 0), (kind,) * count)

    @classmethod
    def as_marked(cls, examples: Iterable[Example], kind: str = TEXT) -> Samples:
        """Without prompts. The examples' targets are scored."""
        ids, positions, real, targets = (torch.stack(field) for field in zip(*examples, strict=True))
        return cls(ids, positions, real, torch.zeros_like(real), targets, (kind,) * len(ids))

    @classmethod
    def from_examples(cls, examples: Iterable[Example], kind: str = TEXT) -> Samples:
        """Each document's prompt ends before its last answer. One without both parts counts as plain text."""
        ids, positions, real, _, targets = cls.as_marked(examples)._tensors
        prompt, scored = torch.zeros_like(real), torch.zeros_like(real)
        for row, start, end in _documents(positions, real):
            answers = targets[row, start:end]
            begins = (answers[1:] & ~answers[:-1]).nonzero()[:, 0] + 1
            if len(begins) and not answers[1:].all():
                boundary = start + int(begins[-1])
                scored[row, boundary:end] = targets[row, boundary:end]
            else:
                boundary = start + prompt_length(end - start)
                scored[row, boundary:end] = True
            prompt[row, start:boundary] = True
        return cls(ids, positions, real, prompt, scored, (kind,) * len(ids))

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        """The windows of all parts, padded to the longest."""
        length = max(part.length for part in parts)
        padded = ([pad(field, (0, length - part.length)) for field in part._tensors] for part in parts)
        ids, positions, real, prompt, scored = (torch.cat(field) for field in zip(*padded, strict=True))
        return cls(ids, positions, real, prompt, scored, tuple(kind for part in parts for kind in part.kinds))

    @property
    def _tensors(self) -> tuple[Tensor, ...]:
        return self.ids, self.positions, self.real, self.prompt, self.scored

    def tensors(self) -> dict[str, Tensor]:
        """With `kinds`, the arguments that make it again."""
        return {name: value for name, value in vars(self).items() if name != "kinds"}

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def tokens(self) -> int:
        """The number of real tokens."""
        return int(self.real.sum())

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Samples:
        rows = torch.arange(len(self))[index if isinstance(index, int | slice | Tensor) else list(index)].reshape(-1)
        ids, positions, real, prompt, scored = (field[rows] for field in self._tensors)
        return Samples(ids, positions, real, prompt, scored, tuple(self.kinds[row] for row in rows.tolist()))

    def __iter__(self) -> Iterator[Samples]:
        return (self[row] for row in range(len(self)))

    def split(self, size: int) -> list[Samples]:
        """Consecutive groups of up to `size` windows."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def documents(self) -> Iterator[Samples]:
        """Each document as a window of its own, without padding."""
        for row, start, end in _documents(self.positions, self.real):
            ids, positions, real, prompt, scored = (field[row : row + 1, start:end] for field in self._tensors)
            yield Samples(ids, positions, real, prompt, scored, self.kinds[row : row + 1])

    def without_prompts(self) -> Samples:
        """The same text as every-token routers see it: all tokens but each document's first are scored."""
        return Samples(
            self.ids, self.positions, self.real, torch.zeros_like(self.prompt), self.positions > 0, self.kinds
        )

    def with_prompts_over(self, tokens: int) -> Samples:
        """The windows that have a longer prompt than this. It is an error if none has."""
        long = (self.prompt & (self.positions >= tokens)).any(1)
        if not long.any():
            raise MoDError(
                f"The prompts are too short to route: up to {tokens} tokens of each always run as its answer does. "
                "Give text with longer prompts, or raise --length."
            )
        return self[long]

    def inputs(self, device: torch.device | str | None = None, *, prompts: bool = False) -> dict[str, Tensor]:
        """Keyword arguments for a model's forward pass. With `prompts`, a routed model is told where they are."""
        inputs = {"input_ids": self.ids, "attention_mask": self.real.long(), "position_ids": self.positions}
        if prompts:
            inputs["prompt_mask"] = self.prompt
        return {name: value.to(device) for name, value in inputs.items()}


class TextSamples:
    """A text's windows, read on demand. Chats and prompts with replies are packed, and plain text is joined."""

    def __init__(self, text: Tokens, length: int) -> None:
        self.has_answers = has_answers(text)
        self._packed = text.packed(length, apart=self.has_answers, answers_only=self.has_answers)

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> Samples:
        return Samples.from_examples([self._packed[index]])


def _documents(positions: Tensor, real: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each document's row, and where in the row it starts and ends."""
    for row, size in enumerate(real.sum(1).tolist()):
        starts = (positions[row, :size] == 0).nonzero()[:, 0].tolist()
        yield from ((row, start, end) for start, end in pairwise([*starts, size]))
