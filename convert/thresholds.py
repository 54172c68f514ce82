"""Setting thresholds so that each budget is realised. A unit's scores depend on what earlier units skipped, so each
budget takes its own pass over the routed stream."""

import torch
from torch import Tensor

from hf_mod.budgets import Setting, even_capacities, runs_dense
from hf_mod.convert.allocation import shifted
from hf_mod.convert.stream import Stream
from hf_mod.modeling_mod import MoDModel
from hf_mod.progress import track

OTHER_BUDGET_WINDOWS = 12  # the model's own budget gets all windows


def _thresholds(decoder: MoDModel, windows: Tensor, capacities: Tensor, routed: bool) -> Tensor:
    stream, thresholds = Stream(decoder, windows), []
    wanted = dict(zip(decoder.costs.units, capacities.tolist(), strict=True))
    for unit in stream.units():
        setting = None
        if unit in wanted:
            thresholds.append(stream.threshold(stream.scores(unit, stream.normalised(unit)), wanted[unit]))
            if routed and not runs_dense(decoder.config, wanted[unit]):
                setting = Setting(wanted[unit], thresholds[-1])
        stream.advance(unit, setting)
    return torch.tensor(thresholds)


@torch.no_grad()
def fill_table(decoder: MoDModel, windows: Tensor, capacities: Tensor, own: Tensor | None = None) -> None:
    """Store `capacities`, [budgets, units], with their thresholds. `own`: those of the model's budget, if known."""
    config, table, rows = decoder.config, decoder.budget_table, []
    few = windows[torch.linspace(0, len(windows) - 1, min(len(windows), OTHER_BUDGET_WINDOWS)).round().long()]
    for budget, row in track(list(zip(config.budgets, capacities, strict=True)), "Setting thresholds"):
        is_own = budget == config.target_budget(config.budget)
        known = own if is_own else None
        rows.append(_thresholds(decoder, windows if is_own else few, row, budget < 1) if known is None else known)
    table.capacities, table.thresholds = capacities.to(table.capacities), torch.stack(rows).to(table.thresholds)


@torch.no_grad()
def recalibrate(decoder: MoDModel, windows: Tensor) -> None:
    """Rebuild the table after training has moved the scores, and add the model's own budget to it."""
    config = decoder.config
    target = config.target_budget(config.budget)
    budgets = sorted({*config.budgets, min(target, 1.0)})
    if config.selection == "topk":
        config.budgets = budgets
        fill_table(decoder, windows, even_capacities(config))
        return

    def planned(budget: float) -> Tensor:
        return torch.tensor([s.capacity if s else 1.0 for s in decoder.budget_table(config, budget)])

    stream, settings = Stream(decoder, windows), decoder._settings(target)
    realised = {unit: stream.advance(unit, settings.get(unit)) for unit in stream.units()}
    learned = torch.tensor([realised[unit] for unit in decoder.costs.units])
    before, expected = torch.stack([planned(budget) for budget in budgets]), planned(target)
    config.budgets = budgets
    fill_table(decoder, windows, shifted(config, before, expected, learned))
