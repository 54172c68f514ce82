"""What one request asks of the routers, and what they have decided for it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from hf_mod.model.batch import Batch
from hf_mod.model.budgets import ALL_PASS, Setting
from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.model.passes import prompt_budget_of
from hf_mod.model.prompts import Prompt
from hf_mod.model.report import Routed, RoutingReport, make_report
from hf_mod.model.selection import Decision
from hf_mod.model.trace import Pass, Trace

Processor = Callable[[Tensor, Tensor], Tensor]  # as in Transformers: from the ids so far and the logits, to logits


class Job:
    """It travels in the scheduler's own record of the request, and so is freed with it.

    Attributes:
        routed: How many of its first tokens follow the prompt budget.
        thresholds: [2, routed units]: for the other tokens, and for those.
        cache: Its own, if it cannot share the paged one.
    """

    def __init__(
        self,
        decoder: MoDModel,
        prompt_length: int,
        budget: float | None,
        prompt_budget: float | None,
        trace: Trace | None,
        processor: Processor | None,
    ) -> None:
        config = decoder.config
        self.budget = config.budget if budget is None else budget
        config.check_budget(self.budget)
        self.prompt_budget = prompt_budget_of(config, self.budget, prompt_budget)
        self.decoder, self.prompt_length, self.trace, self.processor = decoder, prompt_length, trace, processor
        self.routed = 0 if self.prompt_budget is None else max(0, prompt_length - config.prompt_tail)
        self.settings = decoder.settings(self.budget)
        self.prompt_settings = {} if self.prompt_budget is None else decoder.prompt_settings(self.prompt_budget)
        self.thresholds = torch.tensor([self._thresholds(each) for each in (self.settings, self.prompt_settings)])
        self.cache: Any = None
        self._keeps: list[Tensor] = []
        self._noted = 0  # tokens

    def __deepcopy__(self, memo: Any) -> Self:
        """The scheduler copies its record when it forks a request, or starts it again to make room."""
        return self

    def _thresholds(self, settings: dict[Unit, Setting]) -> list[float]:
        return [settings[unit].threshold if unit in settings else ALL_PASS for unit in self.decoder.costs.units]

    def note(self, start: int, keeps: Tensor, engine: str, fallback: str | None, spared: bool) -> None:
        """After a shared pass. `keeps` is [routed units, tokens], for this request's tokens from `start` on.

        A report costs as much as a decode step, so the trace gets one pass for the whole request.
        """
        if self.trace is None:
            return
        if not self._noted:
            self.trace.passes[:] = [Pass(engine, fallback, partial(self._report, engine, spared))]
        self._keeps.append(keeps[:, self._noted - start :])  # a request that starts again counts each token once
        self._noted += self._keeps[-1].shape[1]

    def _report(self, engine: str, spared: bool) -> RoutingReport:
        decoder, keeps = self.decoder, torch.cat(self._keeps, 1).cpu()
        batch = Batch(1, keeps.shape[1], 0, None, None, keeps.device)
        prompt = Prompt(batch.order < self.routed, self.prompt_settings, self.prompt_budget or 1.0)
        wanted = batch.first | (batch.order >= self.prompt_length - 1) if spared else None
        unscored = torch.zeros(batch.length)
        decisions = {u: Decision(unscored, unscored, keep) for u, keep in zip(decoder.costs.units, keeps, strict=True)}
        routed = Routed(self.settings, prompt if self.routed else None, wanted)
        return make_report(decoder.costs, decoder.layer_adapters(), batch, routed, decisions, {}, engine)
