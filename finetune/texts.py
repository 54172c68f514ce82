"""The text that a run writes for itself: the synthetic share of its mixture, or all of it if there is no data."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from hf_mod.arguments.checks import FEWEST_TOKENS
from hf_mod.calibration.mixing import MIX, synthetic_samples
from hf_mod.checkpoint.text import check_enough
from hf_mod.data import Packed
from hf_mod.data.samples import Samples
from hf_mod.finetune.processes import Processes
from hf_mod.finetune.settings import Settings
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM

MOST_WINDOWS, MOST_TOKENS = 256, 131_072  # to write. A longer run goes through them again.
WINDOWS_A_MINUTE = 16  # to write for a run that only the clock ends
MOST_ROUNDS, LEAST_MIX = 8, 0.05  # by default, a very long run mixes in less, and does not learn its samples by heart


def most_windows(settings: Settings) -> int:
    most = min(MOST_WINDOWS, math.ceil(MOST_TOKENS / (settings.length or 1)))
    return most if settings.max_minutes is None else min(most, math.ceil(WINDOWS_A_MINUTE * settings.max_minutes))


def resolve_mix(settings: Settings, config: MoDConfig, windows: int) -> float | None:
    """The share of synthetic text in a run of about so many `windows`, or of an unknown number for 0."""
    if settings.mix is not None or settings.data is None:
        return settings.mix
    if not settings.has_original(config) or settings.lm_weight == 1:  # such a run imitates no model
        return 0.0
    return round(min(MIX, max(LEAST_MIX, MOST_ROUNDS * MOST_WINDOWS / max(windows, 1))), 3)


def write_samples(
    model: MoDForCausalLM, tokenizer: Any, settings: Settings, windows: int, to_calibrate: int, processes: Processes
) -> Samples | None:
    """The seed differs from `convert`'s. One process writes for all, since rounding could make two differ."""
    alone = settings.data is None
    share = 1.0 if alone else settings.mix or 0.0
    if not share:
        return None
    count = max(
        min(math.ceil(share * windows) or MOST_WINDOWS, most_windows(settings)), math.ceil(share * to_calibrate)
    )
    count += (settings.eval_windows or 0) * alone
    write = partial(synthetic_samples, model, tokenizer, count, settings.length or 0, settings.seed + 1, alone)
    return processes.from_main(write)


def as_tensors(samples: Samples | None) -> list[tuple[str, Tensor]]:
    """For a checkpoint: another engine or device would not write the same text again."""
    return [] if samples is None else [(f"sampled.{name}", tensor) for name, tensor in samples.tensors().items()]


def saved_samples(tensors: Iterator[tuple[str, Tensor]]) -> Samples | None:
    found = {name: tensor for name, tensor in tensors if name.startswith("sampled")}
    if "sampled" in found:  # in version 1 of the state
        return Samples.plain(found["sampled"])
    if not found:
        return None
    fields = {name.removeprefix("sampled."): tensor for name, tensor in found.items()}
    return Samples(**fields, kinds=("synthetic",) * len(fields["ids"]))


def check_length(text: Packed) -> None:
    check_enough(sum(int(example.real.sum()) for example in islice(text, FEWEST_TOKENS)))  # each has one at least
