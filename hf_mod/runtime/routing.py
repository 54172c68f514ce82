"""What one request asks of the routers, what its keys and values depend on, and what its routes cost."""

import hashlib

import numpy as np
import torch

from hf_mod.model.batch import Batch
from hf_mod.model.budgets import ALL_PASS, Setting
from hf_mod.model.configuration_mod import PromptBudget
from hf_mod.model.decoder import Decoder
from hf_mod.model.flops import Unit
from hf_mod.model.longrope import original_context
from hf_mod.model.passes import can_spare, prompt_budget_of, skims
from hf_mod.model.prompts import Prompt
from hf_mod.model.question_pass import why_not_covered
from hf_mod.model.reading import Reading, dense_flops
from hf_mod.model.report import Routed, make_report
from hf_mod.model.selection import Decision
from hf_mod.runtime.realised import Spending


class Routing:
    """A budget that is None is the model's own.

    Attributes:
        skims: Whether a long prompt goes through question routing.
        routed: How many of the request's first tokens follow the prompt budget.
        thresholds: [2, routed units]: for the other tokens, and for those.
        held_budget: With `hold_budget`, the budget that the text is held to.
        spares: Whether the last layer leaves out the prompt's tokens, whose logits nobody wants.
        rope_switch: With LongRoPE, the length past which the angles change.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt_length: int,
        budget: float | None,
        prompt_budget: PromptBudget | None,
        scored: bool,
    ) -> None:
        """A prompt that is `scored` runs as an answer does: a prompt's routers skip what only its own logits need."""
        config = decoder.config
        self.budget = config.budget if budget is None else budget
        config.check_budget(self.budget)
        own = prompt_budget_of(config, self.budget, prompt_budget)
        self.prompt_budget = None if scored else own
        asks = not scored and skims(config, self.budget, prompt_budget)
        self.skims = asks and why_not_covered(decoder) is None
        self.decoder, self.prompt_length = decoder, prompt_length
        self.routed = 0 if self.prompt_budget is None else max(0, prompt_length - config.prompt_tail)
        self.settings = decoder.settings(self.budget)
        self.prompt_settings = decoder.prompt_settings(self.prompt_budget or 1.0) if self.routed else {}
        self.is_dense = not (self.settings or self.prompt_settings)
        self.thresholds = np.array([self._thresholds(each) for each in (self.settings, self.prompt_settings)], "f4")
        self.held_budget = config.target_budget(self.budget) if config.hold_budget and self.settings else None
        self.spares = not scored and self.held_budget is None and can_spare(decoder)
        self.rope_switch = original_context(config)
        self.key, self.prompt_key = _digest("every token", self.settings), _digest("prompt", self.prompt_settings)

    def _thresholds(self, settings: dict[Unit, Setting]) -> list[float]:
        return [settings[unit].threshold if unit in settings else ALL_PASS for unit in self.decoder.costs.units]

    def block_key(self, start: int, end: int) -> bytes:
        """What the keys and values of these tokens depend on, besides the text and the earlier blocks."""
        if start >= self.routed or self.key == self.prompt_key:
            return self.key
        return self.prompt_key if end <= self.routed else b"%b %d %b" % (self.prompt_key, self.routed, self.key)

    def spending(self, tokens: int, shares: list[np.ndarray]) -> Spending:
        """`shares` are those of the request's first `tokens`, in pieces. A request that runs dense keeps none."""
        decoder, batch = self.decoder, Batch(1, tokens, 0, None, None, torch.device("cpu"))
        wanted = batch.first | (batch.order >= self.prompt_length - 1) if self.spares else None
        unscored, units = torch.zeros(tokens), decoder.costs.units
        ran = torch.ones(len(units), tokens) if self.is_dense else torch.from_numpy(np.concatenate(shares).T.copy())
        decisions = {
            unit: Decision(unscored, unscored, own)
            for unit, own in zip(units, ran, strict=True)
            if unit in self.settings or unit in self.prompt_settings
        }
        prompt = (
            Prompt(batch.order < self.routed, self.prompt_settings, self.prompt_budget or 1.0) if self.routed else None
        )
        routed = Routed(self.settings, prompt, wanted)
        report = make_report(decoder.costs, decoder.layer_adapters(), batch, routed, decisions, {}, "runtime")
        return Spending(report.flops, report.dense_flops, report.prompt)

    def spending_of(self, tokens: int, reading: Reading, restarted: bool) -> Spending:
        """With question routing. The prompt's tokens that came from the prefix cache do not count."""
        columns, layers = np.arange(reading.start, tokens), range(reading.upper.stop)
        dense, length = dense_flops(self.decoder, columns, layers, tokens - reading.length + 1), reading.length
        flops = np.concatenate([reading.flops[reading.start :], dense[length - reading.start :]])
        if restarted:  # what was skimmed has run again
            flops += dense * ((reading.exact <= columns) & (columns < length))
        return Spending(torch.from_numpy(flops), torch.from_numpy(dense), torch.from_numpy(columns < length))


def _digest(routers: str, settings: dict[Unit, Setting]) -> bytes:
    """Tokens that run dense have the same keys and values, whichever budget lets them."""
    return hashlib.sha256(repr((routers, settings)).encode()).digest() if settings else b""
