"""Running one unit: score, select, gather, run, scatter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import attend
from .batch import Batch, Tokens
from .budgets import Setting
from .configuration_mod import MoDConfig
from .experts import against_no_ops, mix_experts, pick_experts, share_with_no_ops
from .kv_cache import KVLayer
from .layer_adapter import LayerAdapter
from .routers import Route
from .selection import Decision, Group, Rule, decide_groups, split


@dataclass
class Stage:
    """A unit and all that one forward pass needs to run it. Each run of it needs its own `router_logits`."""

    config: MoDConfig
    layer: LayerAdapter
    kind: str
    batch: Batch
    store: KVLayer | None = None
    in_place: bool = False  # whether nothing else needs the stream as it was
    rule: Rule | None = None
    router_logits: list[Tensor] | None = None  # takes those of a mixture of experts, if any token reaches it
    wanted: Tensor | None = None  # [tokens], bool. The others get no update, but leave their keys and values.

    def update(self, x: Tensor, z: Tensor | None, chosen: Tokens, kept: Tensor | None = None) -> Tensor:
        """`f(x)` for the chosen tokens: what the unit adds to the residual stream."""
        if self.kind in ("mlp", "experts"):
            return self.layer.mlp(x, z, chosen.take, self.router_logits) if chosen.count else x[:0]
        update = attend(self.layer, x, z, chosen, self.config.keep_kv, self.store, kept)
        if self.kind == "block" and chosen.count:
            update = update + self.layer.mlp(chosen.take(x) + update, router_logits=self.router_logits)
        return update

    def dense(self, x: Tensor) -> Tensor:
        tokens = self.batch.tokens if self.wanted is None else split(self.wanted, self.batch, None)[0]
        return self._add(x, tokens.index, self.update(x, None, tokens))

    def routed(
        self, x: Tensor, groups: Sequence[Group], topk: bool = False, masked: bool = False
    ) -> tuple[Tensor, Decision]:
        if self.kind == "experts":
            return self.with_no_ops(x, groups[0].route, groups[0].setting, masked and self.config.trains_masked)
        closed = masked and all(group.tokens is not None and not group.setting.capacity for group in groups)
        if masked and not closed:  # a unit that a prompt never runs has nothing to teach its router
            return self.masked(x, groups)
        return self.gathered(x, groups, topk, masked)

    def gathered(self, x: Tensor, groups: Sequence[Group], topk: bool, masked: bool) -> tuple[Tensor, Decision]:
        """The unit runs on the chosen tokens alone, and a bypass on the others."""
        z = self.layer.normalise(x)
        decision = decide_groups(groups, z, self.batch, topk, self.rule)
        if self.wanted is not None:
            decision = decision._replace(keep=decision.keep & self.wanted)
        capacity = groups[0].setting.capacity if topk and self.rule is None else None
        chosen, skipped = split(decision.keep, self.batch, capacity)
        update = self.update(x, z, chosen)
        if self.config.gate != "none" or (topk and decision.score.requires_grad):
            update = update * chosen.take(decision.gate(self.config.gate, self.batch.first))[:, None]
        x = self._add(x, chosen.index, update.to(x.dtype))
        skipped = skipped if self.wanted is None else skipped[self.wanted[skipped]]
        for route, _, tokens in groups:
            own = skipped if tokens is None else skipped[tokens[skipped]]
            if route.bypass is not None and (len(own) or topk or masked):  # even no tokens give it a gradient
                x = x.index_add_(0, own, route.bypass(z.index_select(0, own)).to(x))
        return x, decision

    def masked(self, x: Tensor, groups: Sequence[Group]) -> tuple[Tensor, Decision]:
        """Threshold training. A router learns from what either choice would give, so both are computed."""
        z = self.layer.normalise(x)
        decision = decide_groups(groups, z.detach(), self.batch, False, None)
        update = self.update(x, z, self.batch.tokens, None if self.config.keep_kv else decision.keep)
        runs = decision.straight_through(self.batch.first)
        gate = 1 if self.config.gate == "none" else decision.gate(self.config.gate, self.batch.first)
        update = update * (runs * gate)[:, None]
        for route, _, tokens in groups:
            if route.bypass is not None:
                skips = 1 - runs if tokens is None else (1 - runs) * tokens
                update = update + skips[:, None] * route.bypass(z).to(x.device)
        return x + update.to(x.dtype), decision

    def with_no_ops(self, x: Tensor, route: Route, setting: Setting, masked: bool) -> tuple[Tensor, Decision]:
        """Only a token's real picks run. If `masked`, those that a no-op displaced run too, to teach the router."""
        layer, first, z = self.layer, self.batch.first, self.layer.normalise(x)
        block = layer.module.get_submodule("mlp")
        picks = pick_experts(block, layer.finish_norm(layer.family.mlp_norm, x, z), self.router_logits)
        score, no_ops = against_no_ops(picks, route, z)
        margin = score - setting.threshold
        decision = Decision(score, margin, (margin > 0) | first[:, None])
        if self.config.gate == "softmax":
            no_ops = (no_ops + setting.threshold).masked_fill(first[:, None], -torch.inf)
            picks = share_with_no_ops(block, picks, no_ops, decision.keep)
        elif masked:
            picks = picks._replace(weights=picks.weights * decision.runs(first))
        return self._add(x, None, mix_experts(block, picks, None if masked else decision.keep).to(x)), decision

    def _add(self, x: Tensor, index: Tensor | None, update: Tensor) -> Tensor:
        if self.in_place:
            return x.add_(update) if index is None else x.index_add_(0, index, update)
        return x + update if index is None else x.index_add(0, index, update)
