"""Running one unit: score, select, gather, run, scatter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import attend
from .batch import Batch, Tokens
from .budgets import Setting
from .cache import GrowingLayer
from .configuration_mod import MoDConfig
from .routers import Route
from .selection import Decision, Rule, decide, split
from .stock import StockLayer


@dataclass
class Stage:
    """A unit and all that one forward pass needs to run it. It holds no result, so it can be replayed."""

    config: MoDConfig
    layer: StockLayer
    kind: str
    batch: Batch
    store: GrowingLayer | None = None
    in_place: bool = False  # whether nothing else needs the stream as it was
    rule: Rule | None = None

    def update(self, x: Tensor, z: Tensor | None, chosen: Tokens, kept: Tensor | None = None) -> Tensor:
        """`f(x)` for the chosen tokens: what the unit adds to the residual stream."""
        if self.kind == "mlp":
            return self.layer.mlp(x, z, chosen.take) if chosen.count else x[:0]
        update = attend(self.layer, x, z, chosen, self.config.keep_kv, self.store, kept)
        if self.kind == "block" and chosen.count:
            update = update + self.layer.mlp(chosen.take(x) + update)
        return update

    def dense(self, x: Tensor) -> Tensor:
        return self._add(x, None, self.update(x, None, self.batch.tokens))

    def gathered(self, x: Tensor, route: Route, setting: Setting, topk: bool) -> tuple[Tensor, Decision]:
        """The unit runs on the chosen tokens alone, and the bypass on the others."""
        z = self.layer.normalise(x)
        decision = decide(route, z, self.batch, setting, topk, self.rule)
        chosen, skipped = split(decision.keep, self.batch, setting.capacity if topk else None)
        update = self.update(x, z, chosen)
        if self.config.gate != "none" or (topk and decision.score.requires_grad):
            update = update * chosen.take(self._gate(decision))[:, None]
        x = self._add(x, chosen.index, update.to(x.dtype))
        if route.bypass is not None and (len(skipped) or topk):  # in training, even no tokens give it a gradient
            x = x.index_add_(0, skipped, route.bypass(z.index_select(0, skipped)).to(x))
        return x, decision

    def masked(self, x: Tensor, route: Route, setting: Setting) -> tuple[Tensor, Decision]:
        """Threshold training. A router learns from what either choice would give, so both are computed."""
        z = self.layer.normalise(x)
        decision = decide(route, z.detach(), self.batch, setting, topk=False)
        update = self.update(x, z, self.batch.tokens, None if self.config.keep_kv else decision.keep)
        runs = decision.straight_through(self.batch.first)
        update = update * (runs if self.config.gate == "none" else runs * self._gate(decision))[:, None]
        if route.bypass is not None:
            update = update + (1 - runs)[:, None] * route.bypass(z).to(x.device)
        return x + update.to(x.dtype), decision

    def _add(self, x: Tensor, index: Tensor | None, update: Tensor) -> Tensor:
        if self.in_place:
            return x.add_(update) if index is None else x.index_add_(0, index, update)
        return x + update if index is None else x.index_add(0, index, update)

    def _gate(self, decision: Decision) -> Tensor:
        gate = torch.sigmoid(decision.score)
        if self.config.gate == "none":  # exactly 1, but the loss reaches the router through it
            gate = 1 + (gate - gate.detach())
        return gate.masked_fill(self.batch.first, 1)
