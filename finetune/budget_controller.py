"""Training at several budgets. They share routers and bypasses; each has its own thresholds and price of FLOPs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_mod.calibration.thresholds import regrid
from hf_mod.finetune.settings import BUDGET_RANGE, PROMPT_RANGE
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDModel

HIGHEST = 0.95  # at 1.0 there is no routing to train
ANNEAL_FROM = 0.99  # 1.0 would also take the gates away
OWN, LOW, HIGH = range(3)


class Terms(NamedTuple):
    """How one set of routers is kept to its budgets."""

    turns: tuple[int, ...]  # a high budget skips only what the others skip too, so it needs few
    power: int  # the first price is 5 * (1 - budget) ** power: what the decoder's FLOPs are worth, in nats a token
    price_gain: float  # how far a price moves in a step, for each unit of overspending
    loss_share: float  # of the budget loss. A price holds the mean, so easy windows may save more than hard ones.


# Skipping does about a quarter of the damage in a prompt, so the pull towards the budget is as much weaker.
TERMS = {
    False: Terms((OWN, LOW, OWN, LOW, OWN, OWN, LOW, HIGH), 1, 1.0, 0.2),
    True: Terms((OWN, LOW, OWN, OWN, HIGH, OWN, LOW, OWN), 3, 0.25, 0.05),
}


class Level(NamedTuple):
    """One budget of one set of routers."""

    prompt: bool
    budget: float | None  # None stands for a top-k model's capacity
    target: float
    row: int  # in its table


def default_span(config: MoDConfig, prompt: bool) -> list[float]:
    """The lowest and the highest budget to train at, beside the config's own."""
    own = config.target_budget(config.prompt_budget if prompt else config.budget)
    (low, high), grid = (PROMPT_RANGE, config.prompt_budgets) if prompt else (BUDGET_RANGE, config.budgets)
    return [min(own, max(low, grid[0])), max(own, high)]


def realised_name(prompts: tuple[bool, ...]) -> str:
    """Which of `measure`'s figures says what a run's routers spend."""
    return "realised_prompt_budget" if prompts == (True,) else "realised_budget"


class BudgetController(nn.Module):
    """`moves`, [levels, units], is zero between steps: it takes the thresholds' gradient, and then their update.

    `spans` has the lowest and the highest budget for each set of routers that is trained, by whether it is the
    prompt's.
    """

    def __init__(
        self, decoder: MoDModel, spans: Mapping[bool, Sequence[float] | None], anneal: float | None = None
    ) -> None:
        super().__init__()
        config = decoder.config
        self._table = lambda prompt: decoder.routing(prompt)[1]  # not a submodule of this one
        self._anneal, self._turns = anneal or 0.0, list[list[int]]()
        self.levels: list[Level] = []
        for prompt, span in spans.items():
            main = config.prompt_budget if prompt else config.budget
            own = config.target_budget(main)
            low, high = span or (own, own)
            high = min(high, HIGHEST)
            wanted = [main, low if low < own else main, high if own < high else main]
            targets = {budget: config.target_budget(budget) for budget in wanted}
            self._turns.append([len(self.levels) + list(targets).index(wanted[turn]) for turn in TERMS[prompt].turns])
            grid = sorted({*self._table(prompt).budgets(config), *(min(target, 1.0) for target in targets.values())})
            if len(grid) > 1:  # or else it is a dense model from scratch
                regrid(decoder, grid, prompt)
            self.levels += [Level(prompt, budget, to, grid.index(min(to, 1.0))) for budget, to in targets.items()]
        # Top-k spends its budget by construction.
        self.controlled = config.selection == "threshold" and self.levels[0].target < 1
        self.prices = [5 * (1 - level.target) ** TERMS[level.prompt].power * self.controlled for level in self.levels]
        rows = [self._table(level.prompt).thresholds[level.row] for level in self.levels]
        self.moves = nn.Parameter(torch.zeros_like(torch.stack(rows)), self.controlled)

    def targets(self, prompt: bool) -> list[float]:
        return [level.target for level in self.levels if level.prompt == prompt]

    def turn(self, step: int) -> int:
        """The index of the step's level."""
        round_, which = divmod(step, len(self._turns))
        return self._turns[which][round_ % len(self._turns[which])]

    def options(self, turn: int, done: float) -> dict[str, Any]:
        """For the pass, once this share of the run is over. Annealing lowers the budget linearly from nearly dense."""
        prompt, budget, target, _ = self.levels[turn]
        if prompt:
            return {"budget": 1.0, "prompt_budget": budget, "prompt_threshold_offsets": self.moves[turn]}
        if done < self._anneal and target < ANNEAL_FROM:
            budget = ANNEAL_FROM + (target - ANNEAL_FROM) * done / self._anneal
        return {"budget": budget, "threshold_offsets": self.moves[turn]}

    def loss_share(self, turn: int) -> float:
        return TERMS[self.levels[turn].prompt].loss_share if self.controlled else 1.0

    def charge(self, spent: Tensor, turn: int) -> Tensor:
        return self.prices[turn] * spent + 0 * self.moves.sum()  # DDP waits for a gradient, also if no unit is routed

    @torch.no_grad()
    def settle(self, turn: int, realised: float) -> None:
        """After a step: keep the thresholds' update, and raise the price if the step overspent."""
        for level, move in zip(self.levels, self.moves, strict=True):
            self._table(level.prompt).thresholds[level.row] += move
        self.moves.zero_()
        if self.controlled:
            level = self.levels[turn]
            self.prices[turn] += TERMS[level.prompt].price_gain * (realised - level.target)
