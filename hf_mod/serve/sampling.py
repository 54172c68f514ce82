"""How one request chooses its tokens. The scheduler is greedy, so no request's settings can reach another."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.serve.fields import Fields

COLDEST = 1e-4  # a lower temperature is greedy


class Sampling:
    """A logits processor. It draws the token itself, and ends the answer once that holds a stop string."""

    def __init__(
        self, model: MoDForCausalLM, tokenizer: Any, defaults: GenerationConfig, fields: Fields, prompt_tokens: int
    ) -> None:
        config = _settings(defaults, fields, model.config.vocab_size)
        model._prepare_special_tokens(config, True, model.device)
        self.processors: LogitsProcessorList = model._get_logits_processor(config, prompt_tokens, device=model.device)
        self.generator = torch.Generator(model.device) if config.do_sample else None
        if self.generator is not None:
            self.generator.manual_seed(self.generator.seed() if fields.seed is None else fields.seed)
        ends = config.eos_token_id if config.eos_token_id is not None else tokenizer.eos_token_id
        self.ends: list[int] = [] if ends is None else ends if isinstance(ends, list) else [ends]
        own = defaults.stop_strings or []
        self.stops = [*fields.stops, *([own] if isinstance(own, str) else own)]
        if self.stops and not self.ends:
            raise MoDError("stop: This model has no end-of-sequence token to stop with.")
        self.tokenizer, self.prompt_tokens = tokenizer, prompt_tokens
        self.recent = 4 * max(map(len, self.stops), default=0) + 4  # tokens, each of one byte at least

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self.stops:
            text = self.tokenizer.decode(ids[0, self.prompt_tokens :][-self.recent :], skip_special_tokens=True)
            if first_stop(text, self.stops) is not None:
                return scores.index_fill(1, ids.new_tensor(self.ends[:1]), torch.inf)
        scores = self.processors(ids, scores)
        if self.generator is None:
            return scores
        # An exponential race draws from the softmax, and unlike `multinomial` cannot raise in the shared thread.
        return scores - torch.empty_like(scores).exponential_(generator=self.generator).log()


def _settings(defaults: GenerationConfig, fields: Fields, vocabulary: int) -> GenerationConfig:
    config = copy.deepcopy(defaults)
    config.num_beams = config.guidance_scale = config.max_length = config.forced_eos_token_id = None
    if fields.temperature is not None:
        config.do_sample, config.temperature = fields.temperature >= COLDEST, float(fields.temperature)
    if fields.top_p is not None:
        config.top_p = fields.top_p
    if fields.frequency_penalty:
        config.repetition_penalty = 1.0 + fields.frequency_penalty
    if any(int(token) >= vocabulary for token in fields.logit_bias):
        raise MoDError(f"logit_bias: This model's token ids end at {vocabulary - 1}.")
    if fields.logit_bias:
        config.sequence_bias = {(int(token),): float(bias) for token, bias in fields.logit_bias.items()}
    return config


def first_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the earliest of the stop strings begins."""
    return min((text.index(stop) for stop in stops if stop in text), default=None)
