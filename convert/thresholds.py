"""Setting thresholds so that each budget is realised. A unit's scores depend on what earlier units skipped, so each
budget takes its own pass over the routed stream."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.budgets import Setting, even_capacities, runs_dense
from hf_mod.convert.allocation import shifted
from hf_mod.convert.sampling import spaced
from hf_mod.convert.stream import Stream
from hf_mod.modeling_mod import MoDModel
from hf_mod.progress import progress

OTHER_BUDGET_WINDOWS = 10  # the model's own budget gets all windows


class Pass(NamedTuple):
    """What routing the windows at one budget gave."""

    thresholds: Tensor
    saved: Tensor  # FLOPs, for each window


def _route(decoder: MoDModel, windows: Tensor, capacities: Tensor, routed: bool) -> Pass:
    stream, thresholds = Stream(decoder, windows), []
    wanted = dict(zip(decoder.costs.units, capacities.tolist(), strict=True))
    for unit in stream.units():
        setting = None
        if unit in wanted:
            thresholds.append(stream.threshold(stream.scores(unit, stream.normalised(unit)), wanted[unit]))
            if routed and not runs_dense(decoder.config, wanted[unit]):
                setting = Setting(wanted[unit], thresholds[-1])
        stream.advance(unit, setting)
    return Pass(torch.tensor(thresholds), stream.saved)


@torch.no_grad()
def fill_table(decoder: MoDModel, windows: Tensor, capacities: Tensor, own: Pass | None = None) -> None:
    """Store `capacities`, [budgets, units], with their thresholds. `own`: the pass at the model's budget, if made."""
    config, table = decoder.config, decoder.budget_table
    rows = dict(zip(config.budgets, capacities, strict=True))
    target = min(config.target_budget(config.budget), 1.0)
    with progress("Setting thresholds", len(rows)) as advance:
        own = own or _route(decoder, windows, rows[target], target < 1)
        # Windows differ in how much they skip. Picked evenly from the least to the most, a few stand for them all.
        few = windows[spaced(own.saved.argsort(stable=True).tolist(), OTHER_BUDGET_WINDOWS)]
        thresholds = []
        for budget, row in rows.items():
            thresholds.append((own if budget == target else _route(decoder, few, row, budget < 1)).thresholds)
            advance()
    table.capacities, table.thresholds = capacities.to(table.capacities), torch.stack(thresholds).to(table.thresholds)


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
