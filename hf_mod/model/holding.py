"""Holding the budget on any text: thresholds move with the FLOPs that a sequence has overspent.

A unit's *debt* at a token is what the sequence has spent over plan: in earlier units up to and including that token,
and in the unit itself before it. That is causal, and it is known when the unit's turn comes, so a prompt still goes
through the model one unit at a time. Each unit raises its threshold in proportion to its debt, so what one unit cannot
correct is left to the next.
"""

import torch
from torch import Tensor
from transformers import Cache

from .batch import Batch
from .budgets import Setting
from .flops import Costs, Unit

# The debt that raises a threshold by one spread of its scores, as a share of a dense pass over the budget's context.
# With less, the budget is held more tightly. But a text's first tokens are the worst to skip, and they need the credit.
SLACK = 1 / 80


class Hold:
    """The accounts of one forward pass. They are plain numbers, so that one token or many give the same bits."""

    def __init__(
        self, costs: Costs, settings: dict[Unit, Setting], budget: float, batch: Batch, cache: Cache | None
    ) -> None:
        self.costs, self.settings, self.batch, self.cache = costs, settings, batch, cache
        self.ledger = None if cache is None else cache.layers[0]
        self.first: list[bool] = batch.first.tolist()
        self.rows: list[int] = (batch.tokens.cells // batch.length).tolist()
        self.keys = {w: (batch.order - batch.oldest_visible(w) + 1).tolist() for w in {None, *costs.shape.windows}}
        self.opening = self._opening()
        self.debts: dict[Unit, list[float]] = {}

        # The plan comes to the budget at one length only. What it misses by at each token is the first excess.
        fixed, by_window = 0.0, dict.fromkeys(costs.shape.windows, 0.0)
        for layer, window in enumerate(costs.shape.windows):
            fixed += (1 - budget) * costs.projections(Unit(layer, "block"))
            by_window[window] += (1 - budget) * costs.per_key
        for unit, (capacity, _) in settings.items():
            fixed += costs.projections(unit, capacity) - costs.projections(unit)
            if unit.attends:
                asked = capacity if costs.keep_kv else capacity**2
                by_window[costs.shape.windows[unit.layer]] += (asked - 1) * costs.per_key
        self.excess = [fixed] * len(self.first)
        for window, rate in by_window.items():
            self.excess = [excess + rate * keys for excess, keys in zip(self.excess, self.keys[window], strict=True)]

    def _opening(self) -> dict[Unit, list[float]]:
        """Each unit's debt in each row after the cached tokens. Those that were not held left none."""
        batch, units = self.batch, self.costs.units
        if self.ledger is None or not batch.past:
            return {unit: [0.0] * batch.rows for unit in units}
        last = batch.column_order[:, : batch.past].argmax(1).cpu()
        debts = self.ledger.debts_up_to(batch.past, batch.rows, len(units))[torch.arange(batch.rows), last]
        return dict(zip(units, debts.T.tolist(), strict=True))

    def _cached(self, unit: Unit) -> list[int] | None:
        """How many keys each row has stored in a layer that drops them."""
        if self.cache is None or not self.batch.past:
            return None
        return (self.cache.layers[unit.layer].entries >= 0).sum(1).tolist()

    def choose(self, unit: Unit, margins: list[float]) -> list[bool]:
        """Which tokens run the unit, given how far their scores are above its threshold."""
        costs, capacity, excess = self.costs, self.settings[unit].capacity, self.excess
        price = costs.projections(unit, 1.0) - costs.projections(unit, 0.0)
        per_key = costs.per_key if unit.attends else 0
        dropping = bool(per_key) and not costs.keep_kv
        slack, opening = SLACK * costs.context * costs.dense, self.opening[unit]
        in_sight, cached = self.keys[costs.shape.windows[unit.layer]], self._cached(unit) if dropping else None
        keeps, debts, debt, stored, current = [], self.debts.setdefault(unit, []), 0.0, 0, -1
        for at, (margin, first, row) in enumerate(zip(margins, self.first, self.rows, strict=True)):
            if first or row != current:
                debt, stored, current = 0.0 if first else opening[row], 0 if first or not cached else cached[row], row
            debt += excess[at]
            keep = first or margin * slack > debt
            spent = (keep - capacity) * price
            if dropping:  # a sliding window is taken to hold its share of the stored keys
                stored += keep
                spent += (keep * stored / self.keys[None][at] - capacity**2) * per_key * in_sight[at]
            else:
                spent += (keep - capacity) * per_key * in_sight[at]
            debt += spent
            excess[at] += spent
            keeps.append(keep)
            debts.append(debt)
        return keeps

    def keep(self, unit: Unit, margin: Tensor) -> Tensor:
        return torch.tensor(self.choose(unit, margin.tolist()), dtype=torch.bool, device=margin.device)

    def close(self) -> None:
        """Leave each token's debts in the cache, which can then be cropped at any of them."""
        if self.ledger is None:
            return
        batch, units = self.batch, self.costs.units
        debts = [self.debts.get(unit) or [self.opening[unit][row] for row in self.rows] for unit in units]
        new = torch.zeros(batch.rows * batch.length, len(units), dtype=torch.float64)
        new[batch.tokens.cells.cpu()] = torch.tensor(debts, dtype=torch.float64).T
        earlier = self.ledger.debts_up_to(batch.past, batch.rows, len(units))
        self.ledger.debts = torch.cat([earlier, new.unflatten(0, (batch.rows, batch.length))], 1)
