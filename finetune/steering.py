"""Training at several budgets. They share routers and bypasses; each has its own thresholds and price of FLOPs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hf_mod.convert.thresholds import regrid
from hf_mod.model.modeling_mod import MoDModel

PRICE_GAIN = 1.0  # how far a price moves in a step, for each unit of overspending
HIGHEST = 0.95  # at 1.0 there is no routing to train
ANNEAL_FROM = 0.99  # 1.0 would also take the gates away
OWN, LOW, HIGH = range(3)
TURNS = OWN, LOW, OWN, LOW, OWN, OWN, LOW, HIGH  # a high budget skips only what the others skip too, so it needs few


def _first_price(budget: float) -> float:
    """About what the whole decoder's FLOPs are worth at the margin, in nats for each token."""
    return 5 * (1 - budget)


class Steering(nn.Module):
    """`moves`, [budgets, units], is zero between steps: it takes the thresholds' gradient, and then their update."""

    def __init__(self, decoder: MoDModel, span: Sequence[float] | None, anneal: float | None = None) -> None:
        super().__init__()
        config = decoder.config
        own = config.target_budget(config.budget)
        low, high = span or (own, own)
        high = min(high, HIGHEST)
        wanted = [config.budget, low if low < own else config.budget, high if own < high else config.budget]
        self.budgets: list[float | None] = list(dict.fromkeys(wanted))
        self.targets = [config.target_budget(budget) for budget in self.budgets]
        self._turns = [self.budgets.index(wanted[turn]) for turn in TURNS]
        self._anneal = anneal or 0.0
        if config.is_calibrated:
            regrid(decoder, sorted({*config.budgets, *(min(target, 1.0) for target in self.targets)}))
        self._rows = [config.budgets.index(min(target, 1.0)) for target in self.targets]
        self._table = lambda: decoder.budget_table  # not a submodule of this one
        self.steered = config.selection == "threshold" and own < 1  # top-k spends its budget by construction
        self.prices = [_first_price(target) if self.steered else 0.0 for target in self.targets]
        self.moves = nn.Parameter(torch.zeros_like(self._table().thresholds[self._rows]), self.steered)

    def turn(self, step: int) -> int:
        return self._turns[step % len(self._turns)]

    def budget(self, turn: int, done: float) -> float | None:
        """What to run at once this share of the run is over. Annealing lowers it linearly from nearly dense."""
        target = self.targets[turn]
        if done < self._anneal and target < ANNEAL_FROM:
            return ANNEAL_FROM + (target - ANNEAL_FROM) * done / self._anneal
        return self.budgets[turn]

    def charge(self, spent: Tensor, turn: int) -> Tensor:
        return self.prices[turn] * spent + 0 * self.moves.sum()  # DDP waits for a gradient, also if no unit is routed

    @torch.no_grad()
    def settle(self, turn: int, realised: float) -> None:
        """After a step: keep the thresholds' update, and raise the price if the step overspent."""
        self._table().thresholds[self._rows] += self.moves
        self.moves.zero_()
        if self.steered:
            self.prices[turn] += PRICE_GAIN * (realised - self.targets[turn])
