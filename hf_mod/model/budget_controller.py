"""Holding the budget on any text: thresholds move with the FLOPs that a sequence has overspent.

A unit's *debt* at a token is what the sequence has spent over plan: in earlier units up to and including that token,
and in the unit itself before it. That is causal, and it is known when the unit's turn comes, so a prompt still goes
through the model one unit at a time. Each unit raises its threshold in proportion to its debt, so what one unit cannot
correct is left to the next.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from .batch import Batch
from .budgets import Setting
from .flops import Costs, Unit
from .kv_cache import Ledger

# A threshold rises by debt / (SLACK * the FLOPs of a dense pass over the budget's context), in standard deviations of
# its scores. With less, the budget is held more tightly. But skipping harms a text's first tokens the most,
# and they need room to overspend.
SLACK = 1 / 80


class Terms(NamedTuple):
    """What one unit plans to spend, in FLOPs."""

    capacity: float
    price: float  # of running its projections, over skipping them
    per_key: float
    slack: float
    drops_kv: bool


def spend(
    terms: Terms,
    opening: Any,
    cached: Any,
    count: int,
    margins: Any,
    first: Any,
    exempt: Any,
    rows: Any,
    in_sight: Any,
    all_keys: Any,
    excess: Any,
    keeps: Any,
    debts: Any,
) -> None:
    """Take `count` tokens through one unit's account: fill `keeps` and `debts`, and add to `excess`.

    `opening` and `cached` have an entry for each row, and the others for each token. An engine compiles this very
    function, so it uses nothing but indexing and arithmetic.
    """
    debt, stored, current = 0.0, 0, -1
    for at in range(count):
        if first[at]:
            debt, stored = 0.0, 0
        elif rows[at] != current:
            debt, stored = opening[rows[at]], cached[rows[at]]
        current = rows[at]
        if exempt[at]:
            keeps[at], debts[at] = bool(first[at]) or margins[at] > 0, debt
            continue
        debt += excess[at]
        keep = 1 if first[at] or margins[at] * terms.slack > debt else 0
        spent = (keep - terms.capacity) * terms.price
        if terms.drops_kv:  # a sliding window is taken to hold its share of the stored keys
            stored += keep
            spent += (keep * stored / all_keys[at] - terms.capacity**2) * terms.per_key * in_sight[at]
        else:
            spent += (keep - terms.capacity) * terms.per_key * in_sight[at]
        debt += spent
        excess[at] += spent
        keeps[at], debts[at] = keep == 1, debt


class BudgetController:
    """The accounts of one forward pass. They are plain numbers, so that one token or many give the same bits."""

    def __init__(
        self,
        costs: Costs,
        settings: dict[Unit, Setting],
        budget: float,
        batch: Batch,
        cache: Cache | None,
        exempt: Tensor | None = None,
    ) -> None:
        """The `exempt` tokens have a budget of their own: they keep their thresholds, and stay out of the accounts."""
        self.costs, self.settings, self.batch, self.cache = costs, settings, batch, cache
        self.ledger: Ledger | None = None if cache is None else cache.layers[0]
        self.first: list[bool] = batch.first.tolist()
        self.exempt: list[bool] = [False] * len(self.first) if exempt is None else exempt.tolist()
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
        return dict(zip(units, self.ledger.last_debts(batch, len(units)).T.tolist(), strict=True))

    def cached(self, unit: Unit) -> list[int]:
        """How many keys each row has stored, if the unit's layer drops them."""
        if self.cache is None or not self.batch.past or self.costs.keep_kv or not unit.attends:
            return [0] * self.batch.rows
        return (self.cache.layers[unit.layer].entries[:, : self.batch.past] >= 0).sum(1).tolist()

    def terms(self, unit: Unit) -> Terms:
        costs = self.costs
        price = costs.projections(unit, 1.0) - costs.projections(unit, 0.0)
        per_key, slack = costs.per_key * unit.attends, SLACK * costs.context * costs.dense
        return Terms(self.settings[unit].capacity, price, per_key, slack, unit.attends and not costs.keep_kv)

    def choose(self, unit: Unit, margins: list[float]) -> list[bool]:
        """Which tokens run the unit, given how far their scores are above its threshold."""
        count, in_sight = len(margins), self.keys[self.costs.shape.windows[unit.layer]]
        keeps, self.debts[unit] = [False] * count, [0.0] * count
        tokens = count, margins, self.first, self.exempt, self.rows, in_sight, self.keys[None], self.excess
        spend(self.terms(unit), self.opening[unit], self.cached(unit), *tokens, keeps, self.debts[unit])
        return keeps

    def keep(self, unit: Unit, margin: Tensor) -> Tensor:
        return torch.tensor(self.choose(unit, margin.tolist()), dtype=torch.bool, device=margin.device)

    def close(self) -> None:
        """Leave each token's debts in the cache, which can then be cropped at any of them."""
        if self.ledger is None:
            return
        debts = [self.debts.get(unit) or [self.opening[unit][row] for row in self.rows] for unit in self.costs.units]
        self.ledger.add_debts(self.batch, torch.tensor(debts, dtype=torch.float64).T)
