"""From one budget to each unit's capacity and threshold."""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .configuration_mod import MoDConfig
from .flops import Costs
from .routers import FullPrecision

LEAST_SKIPPED = 0.03  # under this share, a router costs more time than it saves


class Setting(NamedTuple):
    """One unit at one budget: top-k takes the capacity, and causal selection the threshold."""

    capacity: float
    threshold: float


def normal_threshold(capacities: Tensor) -> Tensor:
    """Where a standard normal score would have to be cut to let these shares through."""
    return torch.special.ndtri(1 - capacities.clamp(0.002, 0.998))


def runs_dense(config: MoDConfig, capacity: float) -> bool:
    """Whether a unit goes without its router. A gate is part of the function, so a gated unit never does."""
    return config.gate == "none" and config.selection == "threshold" and capacity > 1 - LEAST_SKIPPED


class BudgetTable(FullPrecision):
    """Capacities and thresholds, each [budgets, units], for the budgets in `config.budgets`."""

    capacities: Tensor
    thresholds: Tensor

    def __init__(self, config: MoDConfig) -> None:
        super().__init__()
        shape = len(config.budgets), len(config.routed_units())
        self.capacities = nn.Buffer(torch.empty(shape, dtype=torch.float32))
        self.thresholds = nn.Buffer(torch.empty(shape, dtype=torch.float32))

    def forward(self, config: MoDConfig, budget: float | None) -> list[Setting | None]:
        """A setting for each routed unit, or None where it runs dense."""
        budgets, target = config.budgets, config.target_budget(budget)
        above = min(max(bisect.bisect_left(budgets, target), 1), len(budgets) - 1)
        rows = slice(above - 1, above + 1)
        weight = min(max((target - budgets[above - 1]) / (budgets[above] - budgets[above - 1]), 0.0), 1.0)
        known, thresholds = self.capacities[rows].cpu().double(), self.thresholds[rows].cpu().double()
        capacities = known[0].lerp(known[1], weight)
        if budget is None and config.capacity is not None:
            capacities = torch.full_like(capacities, config.capacity)
        # Scores are nearly normal, so a threshold's distance from the normal one is what varies slowly.
        offsets = thresholds - normal_threshold(known)
        thresholds = normal_threshold(capacities) + offsets[0].lerp(offsets[1], weight)
        return [
            None if runs_dense(config, capacity) else Setting(capacity, threshold)
            for capacity, threshold in zip(capacities.tolist(), thresholds.tolist(), strict=True)
        ]


def even_capacities(config: MoDConfig) -> Tensor:
    """[budgets, units]: the same capacity for every unit, at each budget of the config."""
    costs = Costs(config)
    rows = [costs.solve(budget, lambda share: [share] * len(costs.units)) for budget in config.budgets[:-1]]
    return torch.tensor([*rows, [1.0] * len(costs.units)], dtype=torch.float32)
