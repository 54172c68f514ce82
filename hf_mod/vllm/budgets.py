"""What one request asks of the routers, and what its keys and values therefore depend on."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.passes import prompt_budget_of, skims


class Budgets(NamedTuple):
    """The first `routed` tokens follow `prompt_budget`, and all others `budget`."""

    budget: float | None
    prompt_budget: float | None
    routed: int
    skims: bool

    @classmethod
    def of(cls, config: MoDConfig, params: Any, prompt_length: int) -> Self:
        """From vLLM's `SamplingParams`, checked. A prompt that is scored runs as an answer does."""
        asked: Mapping[str, Any] = params.extra_args or {}
        budget = config.budget if asked.get("budget") is None else asked["budget"]
        config.check_budget(budget)
        own = prompt_budget_of(config, budget, asked.get("prompt_budget"))
        scored = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
        routed = 0 if own is None or scored else max(0, prompt_length - config.prompt_tail)
        may_skim = not scored and skims(config, budget, asked.get("prompt_budget"))
        return cls(budget and float(budget), float(own) if own and routed else None, routed, may_skim)

    @property
    def is_dense(self) -> bool:
        return self.budget == 1 and not self.routed

    def block_key(self, start: int, end: int) -> str | None:
        """For the prefix cache: what these tokens' keys and values depend on, besides the text and earlier blocks."""
        if start >= self.routed:
            return None if self.budget == 1 else f"budget {self.budget}"
        prompt = f"prompt budget {self.prompt_budget}"
        return prompt if end <= self.routed else f"{prompt} up to {self.routed}, then budget {self.budget}"
