"""What the routers decided in a forward pass, and what it cost."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch
from .flops import Costs, Unit
from .layer_adapter import LayerAdapter
from .prompts import Prompt
from .selection import Decision


class Work(NamedTuple):
    """The tokens, [tokens], for which an engine computed each part of a routed unit, whether or not it was used."""

    matmuls: Tensor
    attention: Tensor
    bypass: Tensor


@dataclass
class RoutingReport:
    """FLOPs are for each token, [rows, tokens], and 0 for padding.

    Attributes:
        units: The routed units in the order in which they run, such as "attention_0" or "block_1".
        scores: [units, rows, tokens]. NaN for padding, and where a token met no router.
        margins: The same shape. How far the score that causal routing goes by is above its threshold.
        decisions: The same shape. True where the token ran the unit.
        shares: The same shape. How much of the unit the token ran: 0 or 1, or with no-op experts the share of its picks
            that were real. The other three then describe its first pick.
        flops: What these decisions cost, routers and bypasses included. In threshold training it has a gradient.
        projection_flops: The part of `flops` that is not attention's scores and values.
        dense_flops: What the dense decoder would have spent. Work in the last layer that it would have left out too,
            as when only the last logits are wanted, counts in neither figure.
        executed_flops: What the engine really spent. It is above `flops` where computing a unit for every token and
            selecting afterwards is the faster way, as for a short prompt on a GPU.
        prompt: [rows, tokens]. True where the token followed the prompt budget.
        engine: The engine that ran the pass.
        deepening_flops: In a decode step, what deepening a skimmed prompt on demand has cost beside `flops`.
    """

    units: tuple[str, ...]
    scores: Tensor
    margins: Tensor
    decisions: Tensor
    shares: Tensor
    flops: Tensor
    projection_flops: Tensor
    dense_flops: Tensor
    executed_flops: Tensor
    prompt: Tensor
    engine: str = "torch"
    deepening_flops: float = 0.0

    @property
    def budget(self) -> float:
        """The realised budget of the whole batch."""
        return float(self.flops.detach().sum() / self.dense_flops.sum())

    @property
    def prompt_budget(self) -> float | None:
        """The budget realised on the tokens that followed the prompt budget, if any did."""
        dense = self.dense_flops[self.prompt].sum()
        return float(self.flops.detach()[self.prompt].sum() / dense) if dense else None


class Routed(NamedTuple):
    """Which tokens met a router, and which were left out of the last layer."""

    units: Container[Unit]  # for the tokens outside the prompt
    prompt: Prompt | None = None
    wanted: Tensor | None = None

    def tokens(self, unit: Unit, prompt: Tensor) -> Tensor:
        by_prompt = self.prompt is not None and unit in self.prompt.settings
        return (prompt & by_prompt) | (~prompt & (unit in self.units))


def _keys_seen(batch: Batch, window: int | None, stored: Tensor) -> Tensor:
    """[tokens]: how many of the `stored` tokens, [rows, columns], each token can attend to."""
    by_order = stored.new_zeros(batch.rows, stored.shape[1] + 1).scatter_add(1, batch.column_order + 1, stored)
    before = F.pad(by_order[:, 1:].cumsum(1), (1, 0))
    rows = batch.tokens.cells // batch.length
    return before[rows, batch.order + 1] - before[rows, batch.oldest_visible(window)]


def _discarded(costs: Costs, unit: Unit, runs: Tensor, work: Work, in_sight: Tensor) -> Tensor:
    """[tokens]: the FLOPs of what was computed for a routed unit and then not selected."""
    matmuls, attention, bypass = (part.to(runs) for part in work)
    own = costs.projections(unit, 1) - costs.projections(unit, 0) + costs.bypass
    keys = (attention - runs) * in_sight if unit.attends else 0
    return (matmuls - runs) * own + (bypass - (1 - runs)) * costs.bypass + keys * costs.per_key


def make_report(
    costs: Costs,
    layers: Sequence[LayerAdapter],
    batch: Batch,
    routed: Routed,
    decisions: dict[Unit, Decision],
    entries: dict[int, Tensor],
    engine: str,
    work: Callable[[Unit, Tensor], Work] | None = None,
) -> RoutingReport:
    """`entries` has the cache's table after the pass, for each layer that drops K/V. It is empty without a cache."""
    dtype = torch.float32 if batch.order.is_mps else torch.float64
    in_sight = {w: (batch.order - batch.oldest_visible(w) + 1).to(dtype) for w in set(costs.shape.windows)}
    blocks = sum(costs.projections(Unit(index, "block")) for index in range(len(layers)))
    projections = torch.zeros_like(batch.order, dtype=dtype) + blocks
    keys = sum((in_sight[layer.window] for layer in layers), torch.zeros_like(projections))
    dense = projections + keys * costs.per_key
    scores, margins, shares = list[Tensor](), list[Tensor](), list[Tensor]()
    unscored = torch.full_like(dense, torch.nan, dtype=torch.float32)
    discarded, nobody = torch.zeros_like(dense), torch.zeros_like(batch.first)
    prompt, last = nobody if routed.prompt is None else routed.prompt.tokens, layers[-1]
    spared = nobody if routed.wanted is None else ~routed.wanted
    for unit in costs.units:
        layer, decision = layers[unit.layer], decisions.get(unit)
        left_out = spared if layer is last else nobody
        met = routed.tokens(unit, prompt) & ~left_out
        runs = torch.ones_like(dense) if decision is None else decision.straight_through(batch.first, dtype)
        runs = runs.masked_fill(left_out, 1)  # for now: the last layer's work is taken off below, all at once
        if decision is not None:
            whole_qkv = engine == "torch" and layer.whole_qkv and not costs.as_saved
            projections = projections + met * (costs.projections(unit, runs, whole_qkv) - costs.projections(unit))
            if work is not None:
                discarded += met * _discarded(costs, unit, runs, work(unit, decision.keep), in_sight[layer.window])
        if unit.attends:
            seen = in_sight[layer.window]
            if not costs.keep_kv:
                stored = (entries[unit.layer] >= 0).to(runs) if entries else batch.unflatten(runs)
                seen = _keys_seen(batch, layer.window, stored)
            keys = keys + runs * seen - in_sight[layer.window]
        for kept, values in zip((scores, margins), decision or (unscored, unscored), strict=False):
            kept.append(batch.unflatten((values[:, 0] if values.ndim == 2 else values).masked_fill(~met, torch.nan)))
        shares.append(batch.unflatten(runs.detach().masked_fill(left_out, 0)))
    if routed.wanted is not None:
        unneeded = costs.projections(Unit(len(layers) - 1, "block")) - costs.kv
        projections, keys = projections - spared.to(dtype) * unneeded, keys - spared * in_sight[last.window]
        # A prompt's routers skip this layer anyway, so for them it is a saving.
        as_dense = spared & ~prompt if routed.prompt is not None and routed.prompt.settings else spared
        dense = dense - as_dense * (unneeded + in_sight[last.window] * costs.per_key)
    padding, ran = batch.column_order[:, batch.past :] < 0, torch.stack(shares)
    return RoutingReport(
        units=tuple(unit.name for unit in costs.units),
        scores=torch.stack(scores).masked_fill(padding, torch.nan),
        margins=torch.stack(margins).masked_fill(padding, torch.nan),
        decisions=ran > 0,
        shares=ran,
        flops=batch.unflatten(projections + keys * costs.per_key),
        projection_flops=batch.unflatten(projections),
        dense_flops=batch.unflatten(dense),
        executed_flops=batch.unflatten(projections + keys * costs.per_key + discarded),
        prompt=batch.unflatten(prompt),
        engine=engine,
    )
