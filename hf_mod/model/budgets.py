"""From one budget to each unit's capacity and threshold."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .configuration_mod import MoDConfig
from .flops import Costs
from .routers import FullPrecision

LEAST_SKIPPED = 0.03  # under this share, a router costs more time than it saves
ALL_PASS, NONE_PASS = -1e4, 1e4  # thresholds under and over any score, and finite so that losses are


class Setting(NamedTuple):
    """One unit at one budget: top-k takes the capacity, and causal selection the threshold."""

    capacity: float
    threshold: float


def normal_quantile(shares: Tensor) -> Tensor:
    """As `torch.special.ndtri`, which Apple's MPS lacks."""
    return 2**0.5 * torch.erfinv(2 * shares - 1)


def normal_threshold(capacities: Tensor) -> Tensor:
    """Where a standard normal score would have to be cut to let these shares through."""
    return normal_quantile(1 - capacities.clamp(0.002, 0.998))


def runs_dense(config: MoDConfig, capacity: float) -> bool:
    """Whether a unit goes without its router. A gate is part of the function, so a gated unit never does."""
    return config.gate == "none" and config.selection == "threshold" and capacity > 1 - LEAST_SKIPPED


class BudgetTable(FullPrecision):
    """Capacities and thresholds, each [budgets, units], for `config.budgets` or `config.prompt_budgets`."""

    capacities: Tensor
    thresholds: Tensor
    _last: tuple[object, list[Setting | None]] | None = None

    def __init__(self, config: MoDConfig, prompt: bool = False) -> None:
        super().__init__()
        self.prompt = prompt
        shape = len(self.budgets(config)), len(config.routed_units())
        self.capacities = nn.Buffer(torch.empty(shape, dtype=torch.float32))
        self.thresholds = nn.Buffer(torch.empty(shape, dtype=torch.float32))

    def budgets(self, config: MoDConfig) -> list[float]:
        return config.prompt_budgets if self.prompt else config.budgets

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "capacities":
            self.note_capacities()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.note_capacities()

    def note_capacities(self) -> None:
        """Keep them as plain numbers too: they fix top-k's shapes, and a compiled graph cannot ask a tensor."""
        if not self.capacities.is_meta:
            self._capacities: list[list[float]] = self.capacities.tolist()

    def forward(self, config: MoDConfig, budget: float | None, static: bool = False) -> list[Setting | None]:
        """A setting for each routed unit, or None where it runs dense. If `static`, nothing waits for the device."""
        if torch.compiler.is_compiling() or (static and not self.capacities.is_cpu):
            return self._interpolate(config, budget, static=True)
        self.note_capacities()
        # Decoding asks the same at every token.
        asked = budget, str(config.capacity), config.gate, config.selection, *self.budgets(config)
        question, last = (asked, self._capacities, self.thresholds.tolist(), self.thresholds.dtype), self._last
        if last is None or last[0] != question:
            last = self._last = question, self._interpolate(config, budget, static=False)
        return list(last[1])

    def _interpolate(self, config: MoDConfig, budget: float | None, static: bool) -> list[Setting | None]:
        capacities, thresholds = self.row(config, budget)
        fixed = {1.0: ALL_PASS, 0.0: NONE_PASS} if self.prompt else {1.0: ALL_PASS}
        return [
            None if runs_dense(config, capacity) else Setting(capacity, fixed.get(min(capacity, 1.0), threshold))
            for capacity, threshold in zip(capacities, thresholds if static else thresholds.tolist(), strict=True)
        ]

    def row(self, config: MoDConfig, budget: float | None) -> tuple[list[float], Tensor]:
        """Each unit's capacity and threshold at any budget."""
        budgets, target = self.budgets(config), config.target_budget(budget)
        above = _above(budgets, target)
        weight = min(max((target - budgets[above - 1]) / (budgets[above] - budgets[above - 1]), 0.0), 1.0)
        pairs = zip(self._capacities[above - 1], self._capacities[above], strict=True)
        capacities = [low + weight * (high - low) for low, high in pairs]
        upper = [above] * len(capacities)
        if budget is None and config.capacity is not None:  # each unit finds its own two rows
            capacities = config.unit_capacities()
            upper = [_above([row[unit] for row in self._capacities], own) for unit, own in enumerate(capacities)]
        rows = torch.tensor([[row - 1 for row in upper], upper]).to(self.capacities.device, non_blocking=True)
        # Scores are nearly normal, so a threshold is nearly linear in the normal one, whatever their mean and spread.
        known = normal_threshold(self.capacities.gather(0, rows))
        normal = normal_threshold(torch.tensor(capacities).to(known, non_blocking=True))
        offsets = self.thresholds.gather(0, rows) - known
        gap = known[1] - known[0]
        share = torch.where(gap.abs() > 1e-3, (normal - known[0]) / gap, weight).clamp(0, 1)
        return capacities, normal + offsets[0].lerp(offsets[1], share)


def _above(rising: list[float], value: float) -> int:
    """The index of the upper of the two entries to interpolate between."""
    return min(max(len([known for known in rising if known < value]), 1), len(rising) - 1)


def even_capacities(config: MoDConfig, budgets: list[float] | None = None) -> Tensor:
    """[budgets, units]: one capacity at each budget. Layers that have their own keep their odds ratios."""
    costs = Costs(config)
    own = config.unit_capacities() if isinstance(config.capacity, list) else [0.5] * len(costs.units)
    odds = [share / max(1 - share, 1e-4) for share in own]

    def family(t: float) -> list[float | None]:
        return [t * each / (t * each + 1 - t) for each in odds]

    rows = [costs.solve(budget, family) for budget in (budgets or config.budgets)[:-1]]
    return torch.tensor([*rows, [1.0] * len(costs.units)], dtype=torch.float32)
