"""The memory and disk that a conversion needs, from a config alone. Fine-tuning has some of its parts too."""

import math

import torch

from hf_mod.calibration.calibrate import LOGIT_ROWS
from hf_mod.calibration.mixing import HELD_OUT, MORE_PER_OWN, MORE_PER_SYNTHETIC
from hf_mod.calibration.question_check import BESIDE_DOCUMENT, document_length
from hf_mod.calibration.resource_check import Resources
from hf_mod.calibration.sampling import spill_stride
from hf_mod.calibration.stream import tokens_at_once
from hf_mod.calibration.synthetic.author import SAMPLED_SHARE
from hf_mod.calibration.synthetic.long_prompts import PASSAGE_TOKENS, PASSAGES
from hf_mod.calibration.synthetic.passages import CACHED_AT_ONCE
from hf_mod.checkpoint.source.weights import empty_model
from hf_mod.checkpoint.writing import SHARD_BYTES
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.flops import Costs

FIT_ARRAYS = 9  # of [tokens, width] in float32, that the fit of one unit holds at once


class Sizes:
    """What the estimates rest on: a model, on a device, in a dtype."""

    def __init__(self, config: MoDConfig, device: torch.device, dtype: torch.dtype | str) -> None:
        stored, costs = config.text_config.dtype or config.dtype or torch.float32, Costs(config)
        self.config, self.device, self.units = config, device, len(costs.units)
        self.dtype: torch.dtype = dtype if isinstance(dtype, torch.dtype) else stored
        self.parameters = sum(parameter.numel() for parameter in empty_model(config.text_config).parameters())
        self.stored, self.weights = self.parameters * stored.itemsize, self.parameters * self.dtype.itemsize
        # On a CPU, the stored weights are mapped while they are widened.
        self.loading = self.stored if device.type == "cpu" and stored != self.dtype else 0
        shape = costs.shape
        self.width, self.depth = shape.width, len(shape.windows)
        self.routing = 4 * self.units * shape.width * (2 * config.bypass_rank + 2)  # bytes of one set of routers
        upper = 0 if config.skim_layers is None else self.depth - config.skim_layers
        self.estimator = upper * 2 * shape.kv_heads * shape.head_dim * (shape.width + 1)  # its parameters
        self.stored_estimator = self.estimator * stored.itemsize
        self.token_cache = 2 * self.depth * shape.kv_heads * shape.head_dim * self.dtype.itemsize
        inner = max(shape.mlp_width, shape.expert_width * shape.experts_per_token)
        self.token_activations = (10 * shape.width + 4 * inner) * self.dtype.itemsize  # of a layer, for its backward


def to_sample(sizes: Sizes, synthetic_tokens: float) -> float:
    """The memory for the KV cache, while the model writes its part of the synthetic text."""
    return 2 * min(SAMPLED_SHARE * synthetic_tokens, CACHED_AT_ONCE) * sizes.token_cache


def to_calibrate(sizes: Sizes, tokens: int, router_sets: int) -> tuple[float, float]:
    """The memory beside the weights, and the disk."""
    width, stream = sizes.width, tokens * sizes.width * sizes.dtype.itemsize
    backward = min(tokens, tokens_at_once(sizes.device)) * sizes.token_activations
    logits = 4 * 4 * LOGIT_ROWS * sizes.config.vocab_size
    memory = 4 * stream + FIT_ARRAYS * 4 * tokens * width + 8 * 4 * width**2 + backward + logits
    spilled = (math.ceil(2 * sizes.depth / spill_stride(2 * sizes.depth, stream)) + 4) * stream
    return memory, spilled + router_sets * (4 * sizes.units * width**2 + 3 * sizes.routing)


def to_fit_skimming(sizes: Sizes, length: int) -> float:
    """The memory beside the weights, for question routing: the estimator and its sums, and the check's KV caches."""
    tokens = document_length(sizes.config, length) + BESIDE_DOCUMENT
    caches = 4 * tokens * sizes.token_cache * (4 // sizes.dtype.itemsize if sizes.device.type == "cpu" else 1)
    work = max(caches + tokens * sizes.token_activations, 2 * PASSAGES * PASSAGE_TOKENS * sizes.token_cache)
    return 2 * 4 * sizes.estimator + 4 * 8 * sizes.width**2 + work


def conversion(sizes: Sizes, tokens: int | None, length: int, mix: float) -> Resources:
    """`tokens` is None without calibration."""
    router_sets = sizes.config.has_routes + (sizes.config.prompt_budgets is not None)
    routing = router_sets * sizes.routing
    result = sizes.stored + routing + sizes.stored_estimator
    if tokens is None:
        return Resources(torch.device("cpu"), routing + 2 * min(SHARD_BYTES, result), result, result)
    sampling = to_sample(sizes, mix * (tokens + min(HELD_OUT * length, tokens)))
    fitting, disk = to_calibrate(sizes, tokens, router_sets)
    if sizes.config.has_routes:  # the user's further windows have a routed and a dense stream, which are saved too
        more = min(MORE_PER_OWN * (1 - mix), MORE_PER_SYNTHETIC * mix) * tokens * sizes.width * sizes.dtype.itemsize
        fitting, disk = fitting + more, disk + 4 * more
    if not router_sets:
        sampling, fitting, disk = 0, 0, result + sizes.stored_estimator
    skimming = to_fit_skimming(sizes, length) if sizes.estimator else 0
    memory = sizes.weights + routing + max(sampling, fitting, skimming, sizes.loading)
    return Resources(sizes.device, memory, max(disk, result), result)
