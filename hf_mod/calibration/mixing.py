"""The samples to calibrate or train on: the user's text, mixed with synthetic text."""

import math
from collections.abc import Iterator
from random import Random
from typing import Any

import torch

from hf_mod.calibration.sampling import FEWEST_OWN, spaced
from hf_mod.calibration.synthetic.quotes import QUOTES, with_quotes
from hf_mod.calibration.synthetic.windows import synthetic_sets
from hf_mod.data import Tokens
from hf_mod.data.samples import TEXT, Samples, TextSamples
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.terminal.progress import note

MIX = 0.6  # the share of synthetic text
HELD_OUT = 10  # windows
MORE_PER_OWN, MORE_PER_SYNTHETIC = 3, 2  # the most windows that `bypass_samples` adds for each in the mixture
QUOTE_EVERY = 4  # of the windows of the user's plain text


def check_mix(mix: float, has_data: bool = True) -> None:
    if isinstance(mix, bool) or not isinstance(mix, int | float) or not 0 <= mix <= 1:
        raise MoDError(f"--mix is the share of synthetic text, from 0 to 1, not {mix!r}.")
    if mix == 0 and not has_data:
        raise MoDError("--mix 0 leaves no text. Give --data, or leave out --mix.")


class UserSamples(TextSamples):
    """The user's text, read on demand. Some windows of plain text end in quotes of their own prompt."""

    def __init__(self, text: Tokens, length: int, seed: int) -> None:
        super().__init__(text, length)
        self.seed = seed

    def __getitem__(self, index: int) -> Samples:
        return self.window(index, quoting=index % QUOTE_EVERY == QUOTE_EVERY - 1)

    def window(self, index: int, quoting: bool = False) -> Samples:
        samples = super().__getitem__(index)
        if not quoting or self.has_answers:
            return samples
        return Samples.plain(
            torch.tensor([with_quotes(samples.ids[0].tolist(), Random(f"{self.seed} {index}"))]), QUOTES
        )


def synthetic_samples(
    model: MoDForCausalLM, tokenizer: Any, count: int, length: int, seed: int, alone: bool = False
) -> Samples:
    """`count` windows whose kinds take turns. If they are to be used `alone`, more of them are prose."""
    return Samples.join(synthetic_sets(model, tokenizer, [count], length, seed, alone)[0])


def mixed_samples(
    model: MoDForCausalLM,
    tokenizer: Any,
    text: Tokens | None,
    tokens: int,
    length: int,
    seed: int,
    mix: float = MIX,
    held_out: int = HELD_OUT,
) -> tuple[Samples, Samples]:
    """About `tokens` tokens to learn from, and up to `held_out` other windows. Any stretch has the whole's mixture.

    A share `mix` of the windows is synthetic text, which also makes up for a text that is too short. With a `mix` of 0,
    the user's text is used as it is, and there may be none to hold out.
    """
    check_mix(mix)
    length = min(length, tokens)
    count = math.ceil(tokens / length)
    held_out = min(held_out, count)
    own: list[Samples] = []
    checked: list[Samples] = []
    if text is not None:
        windows = UserSamples(text, length, seed)
        used, spare = _own_windows(len(windows), count, held_out, mix)
        own = [windows.window(at, mix > 0 and i % QUOTE_EVERY == QUOTE_EVERY - 1) for i, at in enumerate(used)]
        checked = [windows.window(at) for at in spare[:held_out]]
        if mix == 0 and len(own) < count:
            note(f"The text has {len(text):,} tokens. Calibration does better with {tokens:,}.")
    synthetic: list[list[Samples]] = [[], []]
    if mix > 0 or text is None:
        counts = count - len(own), held_out - len(checked)
        synthetic = synthetic_sets(model, tokenizer, counts, length, seed, alone=5 * len(own) < count)
    samples = Samples.join([*_interleaved(own, synthetic[0]), *_interleaved(checked, synthetic[1])])
    learnt = len(own) + len(synthetic[0])
    return samples[:learnt], samples[learnt:]


def budget_samples(text: Tokens | None, learnt: Samples) -> Samples | None:
    """As many of the user's windows as `learnt` has in all, if that is at least twice what it has of them.

    Windows differ so much in what they skip that the few in the mixture would miss the budget by a few hundredths.
    """
    if text is None:
        return None
    windows = TextSamples(text, learnt.length)
    chosen = spaced(range(len(windows)), len(learnt))
    if len(chosen) < 2 * learnt.kinds.count(TEXT):
        return None
    samples = Samples.join([windows[at] for at in chosen])
    return samples if samples.tokens >= FEWEST_OWN else None


def bypass_samples(text: Tokens | None, learnt: Samples, mix: float) -> Samples | None:
    """More of the user's windows than `mixed_samples` has `learnt` from, and none that it learns from or holds out.

    Synthetic text takes the place of most of the user's. What is left is too little for a bypass that must stand in
    for a unit on every token.
    """
    if text is None:
        return None
    windows = TextSamples(text, learnt.length)
    used, spare = _own_windows(len(windows), len(learnt), min(HELD_OUT, len(learnt)), mix)
    count = min(MORE_PER_OWN * len(used), MORE_PER_SYNTHETIC * (len(learnt) - len(used)))
    chosen = spaced(sorted(set(range(len(windows))) - {*used, *spare}), count)
    return Samples.join([windows[at] for at in chosen]) if chosen else None


def _own_windows(available: int, count: int, held_out: int, mix: float) -> tuple[list[int], list[int]]:
    """Which of the user's windows are among `count` to learn from, and which among those `held_out`."""
    used = spaced(range(available), math.ceil(round((1 - mix) * count, 6)))
    return used, spaced(sorted(set(range(available)) - set(used)), max(1, round((1 - mix) * held_out)))


def _interleaved(*lists: list[Samples]) -> Iterator[Samples]:
    places = [((at + 0.5) / len(windows), window) for windows in lists for at, window in enumerate(windows)]
    return (window for _, window in sorted(places, key=lambda place: place[0]))
