"""What each part of a conversion needs. Fine-tuning has some of these parts too."""

import math
from typing import NamedTuple

import torch

from hf_mod.calibration.calibrate import LOGIT_ROWS
from hf_mod.calibration.forecast import DISK_RATE, Forecast, Phases, Sizes
from hf_mod.calibration.mixing import HELD_OUT
from hf_mod.calibration.sampling import spill_stride
from hf_mod.calibration.stream import tokens_at_once
from hf_mod.calibration.synthetic.author import SAMPLED_SHARE
from hf_mod.calibration.synthetic.passages import CACHED_AT_ONCE
from hf_mod.calibration.thresholds import OTHER_BUDGET_TOKENS
from hf_mod.checkpoint.writing import SHARD_BYTES

PASSAGE_TOKENS = 200  # about, in one that the model writes
FIT_ARRAYS = 9  # of [tokens, width] in float32, that the fit of one unit holds at once


class Need(NamedTuple):
    memory: float  # beside the weights
    disk: float
    phases: Phases


def to_sample(sizes: Sizes, synthetic_tokens: float) -> Need:
    tokens = SAMPLED_SHARE * synthetic_tokens
    cached = min(tokens, CACHED_AT_ONCE)
    seconds = sizes.decoding(tokens, max(1.0, cached / PASSAGE_TOKENS))
    return Need(2 * cached * sizes.token_cache, 0, [("Sampling text", seconds)] if tokens else [])


def to_set_thresholds(sizes: Sizes, tokens: float, budget: float) -> Phases:
    """With a pass over so many tokens at the model's own budget."""
    return [("Setting thresholds", sizes.passes(budget * tokens + 3 * 0.8 * OTHER_BUDGET_TOKENS))]


def to_calibrate(sizes: Sizes, tokens: int, budgets: dict[bool, float], threshold_tokens: int) -> Need:
    """`budgets` has one for each set of routers, by whether it is the prompt's."""
    units, width, stream = len(sizes.costs.units), sizes.width, tokens * sizes.width * sizes.dtype.itemsize
    stride = spill_stride(2 * sizes.depth, stream)
    again = sizes.passes(tokens * (stride - 1) / 2)
    products = units * (2 * tokens + 4 * width) * width**2 / sizes.rate(torch.float32)  # one such product in every unit
    phases = [("Running the dense model", sizes.passes(tokens))]
    for prompt, budget in budgets.items():
        heads = 2 * tokens * (0.3 if prompt else 1)
        phases += [("Fitting routers", sizes.passes(2 * tokens, heads) + 8 * products + again)]
        phases += [("Refitting on the routed stream", sizes.passes(budget * tokens) + 4 * products + again)]
        phases += to_set_thresholds(sizes, threshold_tokens, budget)
    backward = min(tokens, tokens_at_once(sizes.device)) * sizes.token_activations
    logits = 4 * 4 * LOGIT_ROWS * sizes.config.vocab_size
    memory = 4 * stream + FIT_ARRAYS * 4 * tokens * width + 8 * 4 * width**2 + backward + logits
    disk = (math.ceil(2 * sizes.depth / stride) + 4) * stream + len(budgets) * (
        4 * units * width**2 + 3 * sizes.routing
    )
    return Need(memory, disk, phases)


def to_score(sizes: Sizes, tokens: float) -> Phases:
    return [("Scoring", sizes.passes(2 * tokens, tokens))]


def conversion(sizes: Sizes, tokens: int | None, length: int, mix: float) -> Forecast:
    """`tokens` is None without calibration."""
    config = sizes.config
    budgets = {False: config.target_budget(config.budget)} if config.has_routes else {}
    budgets |= {} if config.prompt_budgets is None else {True: config.prompt_budget or 1.0}
    routing = len(budgets) * sizes.routing
    result = sizes.stored + routing
    writing = [("Writing weights", 3 * result / DISK_RATE)]
    if tokens is None:
        return Forecast(torch.device("cpu"), routing + 2 * min(SHARD_BYTES, result), result, result, writing)
    held_out = min(HELD_OUT * length, tokens)
    sampling = to_sample(sizes, mix * (tokens + held_out))
    fitting = to_calibrate(sizes, tokens, budgets, tokens if 0.5 <= mix < 1 else 0)
    memory = sizes.weights + routing + max(sampling.memory, fitting.memory, sizes.loading)
    phases = [*sampling.phases, *fitting.phases, *to_score(sizes, held_out), *writing]
    return Forecast(sizes.device, memory, max(fitting.disk, result), result, phases)
