"""How one request chooses its tokens. Each has its own sampler, so no request's settings can reach another."""

import copy
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from hf_mod.model.errors import MoDError

COLDEST, HOTTEST = 1e-4, 1e9  # a lower temperature is greedy, and a higher one is no more even

Constraint = Callable[[list[int], Tensor], Tensor]  # from the answer so far and the logits, to those that it allows

_RANGES: dict[str, tuple[Any, float, float]] = {
    "temperature": (Real, 0, 1e308),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, 2**63 - 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 1e-6, 1e6),
    "min_tokens": (Integral, 0, 2**63 - 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
}


def check_setting(name: str, value: Any, shown: str) -> None:
    kind, low, high = _RANGES[name]
    if not (isinstance(value, kind) and low <= value <= high):
        number = "a whole number" if kind is Integral else "a number"
        raise MoDError(f"{shown} must be {number} from {low} to {high}, not {reprlib.repr(value)}.")


@dataclass(frozen=True)
class SamplingParams:
    """The names are OpenAI's and vLLM's. A setting that is None takes the generation config's value.

    Attributes:
        max_tokens: None for as many as fit.
        include_stop: Whether the text keeps the stop string that ended it.
        shown: The special tokens that the text spells out.
        logprobs: How many of the likeliest tokens to give beside each token's own log-probability.
        prompt_logprobs: The same for the prompt's tokens, which then run as the answer does, and all anew.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False
    include_stop: bool = False
    shown: Collection[int] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        for name in _RANGES:
            if (value := getattr(self, name)) is not None:
                check_setting(name, value, name)
        if self.min_tokens and self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise MoDError(f"min_tokens: It is more than the {self.max_tokens:,} tokens that the answer may have.")
        if self.constraint is not None and (self.min_tokens or self.ignore_eos):
            name = "min_tokens" if self.min_tokens else "ignore_eos"
            raise MoDError(f"{name}: An answer that is held to a schema ends where the schema does.")


class Logprob(NamedTuple):
    """By the model's own distribution, before any penalty or temperature."""

    value: float
    top: list[tuple[int, float]]  # the likeliest tokens' ids and log-probabilities


def logprobs_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    """`logits` are [tokens, vocabulary]."""
    every = logits.float().log_softmax(-1)
    own = every.gather(1, torch.tensor(tokens, dtype=torch.long, device=every.device)[:, None])[:, 0]
    values, ids = every.topk(min(top, every.shape[1]))
    rows = zip(own.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [Logprob(value, list(zip(*likeliest, strict=True))) for value, *likeliest in rows]


def as_list(value: object) -> list:
    """A generation config gives one end token or stop string, several, or None."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def input_device(model: PreTrainedModel) -> torch.device:
    """Where its inputs and logits are. An embedding that is offloaded has no device, and takes them from the CPU."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


class Sampler:
    """`ends` are the tokens that end the answer."""

    def __init__(
        self, model: PreTrainedModel, defaults: GenerationConfig, params: SamplingParams, prompt_length: int
    ) -> None:
        config, vocabulary = _settings(defaults, params), model.config.vocab_size
        for name, ids in ("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids):
            if not all(isinstance(token, Integral) and 0 <= int(token) < vocabulary for token in ids):
                raise MoDError(f"{name}: This model's token ids end at {vocabulary - 1}.")
        own = [] if params.ignore_eos else as_list(config.eos_token_id)
        self.ends = {token for token in (*own, *params.stop_token_ids) if 0 <= token < vocabulary}
        config.eos_token_id = sorted(self.ends) or None
        config.pad_token_id = config.pad_token_id or 0  # nothing is padded, but Transformers would warn
        device = input_device(model)
        model._prepare_special_tokens(config, True, device)
        self.processors = model._get_logits_processor(config, prompt_length, device=device)
        self.params, self.prompt_length = params, prompt_length
        self.biased = torch.tensor(list(params.logit_bias), dtype=torch.long, device=device)
        self.biases = torch.tensor(list(params.logit_bias.values()), dtype=torch.float32, device=device)
        self.generator = torch.Generator(device) if config.do_sample else None
        if self.generator is not None:
            self.generator.manual_seed(self.generator.seed() if params.seed is None else params.seed)

    def __call__(self, token_ids: list[int], logits: Tensor) -> int:
        """The token that follows the prompt and the answer so far. `logits`, [vocabulary], are left as they are."""
        params, scores = self.params, logits.float()
        if params.logit_bias:
            scores = scores.index_add(0, self.biased, self.biases)
        if params.presence_penalty or params.frequency_penalty:
            answer = torch.tensor(token_ids[self.prompt_length :], dtype=torch.long, device=scores.device)
            counts = torch.bincount(answer, minlength=len(scores))
            scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
        if params.constraint is not None:
            scores = params.constraint(token_ids[self.prompt_length :], scores)
        if self.processors:
            scores = self.processors(torch.tensor([token_ids], device=scores.device), scores[None].clone())[0]
            if scores.max() == -torch.inf:
                raise MoDError("The request's settings and the model's generation config leave no token to choose.")
        if self.generator is not None:
            return int(torch.multinomial(scores.softmax(-1), 1, generator=self.generator))
        return int(scores.numpy().argmax() if scores.is_cpu else scores.argmax())  # NumPy's is ten times as fast


def _settings(defaults: GenerationConfig, params: SamplingParams) -> GenerationConfig:
    config = copy.copy(defaults)
    config.num_beams = config.guidance_scale = config.max_length = config.forced_eos_token_id = None
    if params.temperature is not None:
        config.do_sample, config.temperature = params.temperature >= COLDEST, float(min(params.temperature, HOTTEST))
    for name, kind in ("top_p", float), ("top_k", int), ("min_p", float), ("repetition_penalty", float):
        if (value := getattr(params, name)) is not None:
            setattr(config, name, kind(max(value, 0)))  # a top_k of -1 or 0 keeps all
    if params.min_tokens:
        config.min_new_tokens = params.min_tokens
    return config
