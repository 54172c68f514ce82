"""Setting thresholds so that each budget is realised. A unit's scores depend on what earlier units skipped, so each
budget takes its own pass over the routed stream."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.convert.allocation import shifted
from hf_mod.convert.sampling import spaced
from hf_mod.convert.stream import Stream
from hf_mod.model.budgets import Setting, even_capacities, runs_dense
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.progress import progress, track

OTHER_BUDGET_WINDOWS = 10  # the model's own budget gets all windows
CAPACITY_TOKENS = 6144


class Pass(NamedTuple):
    """What routing the windows at one budget gave."""

    thresholds: Tensor
    saved: Tensor  # FLOPs, for each window


def _route(decoder: MoDModel, windows: Tensor, capacities: Tensor) -> Pass:
    """Gates stay on even at budget 1.0, since that row of the table is used only for interpolation."""
    stream, thresholds = Stream(decoder, windows), []
    wanted = dict(zip(decoder.costs.units, capacities.tolist(), strict=True))
    for unit in stream.units():
        setting = None
        if unit in wanted:
            thresholds.append(stream.threshold(stream.scores(unit, stream.normalised(unit)), wanted[unit]))
            if not runs_dense(decoder.config, wanted[unit]):
                setting = Setting(wanted[unit], thresholds[-1])
        stream.advance(unit, setting)
    return Pass(torch.tensor(thresholds), stream.saved)


@torch.no_grad()
def fill_table(
    decoder: MoDModel, windows: Tensor, capacities: Tensor, own: Pass | None = None, show: bool = True
) -> None:
    """Store `capacities`, [budgets, units], with their thresholds. `own`: the pass at the model's budget, if made."""
    config, table = decoder.config, decoder.budget_table
    rows = dict(zip(config.budgets, capacities, strict=True))
    target = min(config.target_budget(config.budget), 1.0)
    with progress("Setting thresholds", len(rows), show) as advance:
        own = own or _route(decoder, windows, rows[target])
        # Windows differ in how much they skip. Picked evenly from the least to the most, a few stand for them all.
        few = windows[spaced(own.saved.argsort(stable=True).tolist(), OTHER_BUDGET_WINDOWS)]
        thresholds = []
        for budget, row in rows.items():
            thresholds.append((own if budget == target else _route(decoder, few, row)).thresholds)
            advance()
    table.capacities, table.thresholds = capacities.to(table.capacities), torch.stack(thresholds).to(table.thresholds)


@torch.no_grad()
def regrid(decoder: MoDModel, budgets: Sequence[float]) -> None:
    """Give the table a row for each of these budgets, and no others."""
    config, table = decoder.config, decoder.budget_table
    table.note_capacities()
    capacities, thresholds = zip(*(table.row(config, budget) for budget in budgets), strict=True)
    table.capacities, table.thresholds = torch.tensor(capacities).to(table.capacities), torch.stack(thresholds)
    config.budgets = list(budgets)


def _realised(decoder: MoDModel, windows: Tensor, budget: float) -> Tensor:
    """[units]: the share of tokens that each lets through at its present threshold."""
    stream, settings = Stream(decoder, windows), decoder.settings(budget)
    shares = {unit: stream.advance(unit, settings.get(unit)) for unit in stream.units()}
    return torch.tensor([shares[unit] for unit in decoder.costs.units])


@torch.no_grad()
def recalibrate(
    decoder: MoDModel, windows: Tensor, trained: Sequence[float], grid: Sequence[float], show: bool = True
) -> None:
    """Rebuild the table, for the budgets of `grid`, after training at some of its own has moved the scores."""
    config, trained = decoder.config, sorted(trained)
    if config.selection == "topk":
        capacities = even_capacities(config)
    else:
        few = windows[spaced(range(len(windows)), max(1, CAPACITY_TOKENS // windows.shape[1]))]
        learned = {budget: _realised(decoder, few, budget) for budget in track(trained, "Reading capacities", show)}
        capacities = shifted(config, decoder.budget_table.capacities.float().cpu(), learned)
    fill_table(decoder, windows, capacities, show=show)
    if list(grid) != config.budgets:
        regrid(decoder, grid)
