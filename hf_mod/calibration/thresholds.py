"""Setting thresholds so that each budget is realised.

A unit's scores depend on what earlier units skipped, but they drift smoothly with the budget. So a few budgets get a
pass over the routed stream. Each pass cuts its scores at the capacities of all budgets, and a budget's thresholds are
interpolated between the cuts of the passes on either side of it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_mod.calibration.allocation import shifted
from hf_mod.calibration.sampling import spaced
from hf_mod.calibration.stream import Stream
from hf_mod.data.samples import Samples
from hf_mod.model.budgets import NONE_PASS, Setting, even_capacities, runs_dense
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.terminal.progress import progress, track

OTHER_BUDGET_TOKENS = 2560  # the model's own budget gets all of the text
CAPACITY_TOKENS = 6144
WIDEST_STEP = 0.3  # between the budgets of two passes
SMALLEST_GAP = 1e-4  # between the scores on either side of a threshold, as a share of their standard deviation
FARTHEST_MOVE = 0.002  # in capacity, to reach such a gap


class Pass(NamedTuple):
    """What routing the windows at one budget gave."""

    cuts: Tensor  # [budgets, units]
    saved: Tensor  # [windows]: FLOPs for each routed token; NaN for a window that does not count


def cuts(scores: Tensor, first: Tensor, capacities: Tensor) -> Tensor:
    """For each capacity, the score above which that share of the tokens run. The `first` ones run whatever theirs."""
    ordered, forced = scores[~first].flatten().float().cpu().sort().values, float(first.float().mean())
    # In the first layer, a score depends on the token alone. A threshold on such a tie would be left to rounding.
    # Where scores only lie close, there may be no wide gap nearby, and any other will do.
    wide, narrow = (
        (ordered.diff() > gap * ordered.std()).nonzero()[:, 0] for gap in (SMALLEST_GAP, SMALLEST_GAP / 100)
    )

    def cut(capacity: float) -> float:
        wanted = (1 - min(max((capacity - forced) / (1 - forced), 0.002), 0.998)) * len(ordered)
        for gaps in (wide, narrow):
            if len(gaps):
                below = int(gaps[(gaps + 1 - wanted).abs().argmin()])
                if gaps is narrow or abs(below + 1 - wanted) <= max(1, FARTHEST_MOVE * len(ordered)):
                    return float(ordered[below : below + 2].mean())
        return float(ordered[0]) + (-1 if capacity else 1)  # all scores are the same

    return torch.tensor([cut(capacity) for capacity in capacities.tolist()])


def setting_at(decoder: MoDModel, prompt: bool, capacity: Tensor, threshold: Tensor) -> Setting | None:
    """As the table will give it. Gates stay on even at budget 1.0, whose row is used only for interpolation."""
    if runs_dense(decoder.config, float(capacity)):
        return None
    return Setting(float(capacity), NONE_PASS if prompt and not capacity else float(threshold))


def own_row(decoder: MoDModel, prompt: bool) -> int:
    """The row of the table that is for the model's own budget."""
    config = decoder.config
    budget = config.target_budget(config.prompt_budget if prompt else config.budget)
    return decoder.routing(prompt)[1].budgets(config).index(min(budget, 1.0))


def _route(decoder: MoDModel, samples: Samples, prompt: bool, capacities: Tensor, row: int) -> Pass:
    stream, found = Stream(decoder, samples, prompt), torch.empty_like(capacities)
    columns, routed = {unit: column for column, unit in enumerate(decoder.costs.units)}, stream.routed
    for unit in stream.units():
        setting = None
        if (column := columns.get(unit)) is not None:
            scores = stream.scores(unit, stream.normalised(unit))
            found[:, column] = cuts(scores[routed], stream.first[routed], capacities[:, column])
            setting = setting_at(decoder, prompt, capacities[row, column], found[row, column])
        stream.advance(unit, setting)
    return Pass(found, stream.by_window(stream.saved, stream.free))


def _rows_to_route(budgets: Sequence[float], own: int) -> list[int]:
    rows = {0, own, len(budgets) - 1}
    while between := {
        (low + high) // 2
        for low, high in pairwise(sorted(rows))
        if high > low + 1 and budgets[high] - budgets[low] > WIDEST_STEP + 1e-9
    }:
        rows |= between
    return sorted(rows)


@torch.no_grad()
def fill_table(
    decoder: MoDModel, samples: Samples, prompt: bool, capacities: Tensor, own: Pass | None = None, show: bool = True
) -> None:
    """Store `capacities`, [budgets, units], with their thresholds. `own`: the pass at the model's budget, if made."""
    table, main = decoder.routing(prompt)[1], own_row(decoder, prompt)
    budgets = table.budgets(decoder.config)
    rows = _rows_to_route(budgets, main)
    with progress("Setting thresholds", len(rows), show) as advance:
        passes = {main: own or _route(decoder, samples, prompt, capacities, main)}
        advance()
        # Windows differ in how much they skip. Picked evenly from the least to the most, a few stand for them all.
        saved = passes[main].saved
        ranked = saved.argsort(stable=True)[: int(saved.isfinite().sum())].tolist()
        few = samples[spaced(ranked, -(-OTHER_BUDGET_TOKENS // samples.length))]
        for row in set(rows) - {main}:
            passes[row] = _route(decoder, few, prompt, capacities, row)
            advance()
    weights = [np.interp(budgets, [budgets[row] for row in rows], alone) for alone in np.eye(len(rows))]
    thresholds = torch.einsum(
        "pb,pbu->bu", torch.tensor(np.array(weights)).float(), torch.stack([passes[row].cuts for row in rows])
    )
    table.capacities, table.thresholds = capacities.to(table.capacities), thresholds.to(table.thresholds)


@torch.no_grad()
def regrid(decoder: MoDModel, budgets: Sequence[float], prompt: bool) -> None:
    """Give the table a row for each of these budgets, and no others."""
    config, table = decoder.config, decoder.routing(prompt)[1]
    table.note_capacities()
    capacities, thresholds = zip(*(table.row(config, budget) for budget in budgets), strict=True)
    table.capacities, table.thresholds = torch.tensor(capacities).to(table.capacities), torch.stack(thresholds)
    setattr(config, "prompt_budgets" if prompt else "budgets", list(budgets))


def _realised(decoder: MoDModel, samples: Samples, prompt: bool, budget: float) -> Tensor:
    """[units]: the share of tokens that each lets through at its present threshold."""
    stream = Stream(decoder, samples, prompt)
    settings = decoder.prompt_settings(budget) if prompt else decoder.settings(budget)
    shares = {unit: stream.advance(unit, settings.get(unit)) for unit in stream.units()}
    return torch.tensor([shares[unit] for unit in decoder.costs.units])


@torch.no_grad()
def recalibrate(decoder: MoDModel, samples: Samples, prompt: bool, trained: Sequence[float], show: bool = True) -> None:
    """Rebuild the table, after training at some of its budgets has moved the scores."""
    config = decoder.config
    if config.selection == "topk":
        capacities = even_capacities(config)
    else:
        samples = samples.with_prompts_over(config.prompt_tail + 1) if prompt else samples
        few = samples[spaced(range(len(samples)), max(1, CAPACITY_TOKENS // samples.length))]
        learned = {at: _realised(decoder, few, prompt, at) for at in track(sorted(trained), "Reading capacities", show)}
        capacities = shifted(config, prompt, decoder.routing(prompt)[1].capacities.float().cpu(), learned)
    fill_table(decoder, samples, prompt, capacities, show=show)
