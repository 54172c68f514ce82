"""Fitting routers, bypasses and capacities to a frozen backbone, without gradient descent.

The model is walked one unit at a time, forwards, backwards and forwards again. Only one unit's activations are in
memory; the dense stream waits on disk.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hf_mod.convert.allocation import by_damage, summarise
from hf_mod.convert.fitting import (
    Regression,
    copy_router,
    fit_bypass,
    fit_no_ops,
    fit_router,
    sensitivity,
    squared_size,
    weigh_tokens,
)
from hf_mod.convert.spill import Spill
from hf_mod.convert.stream import Stream
from hf_mod.convert.thresholds import Pass, fill_table
from hf_mod.model.budgets import Setting, even_capacities, runs_dense
from hf_mod.model.choice import PLAIN
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDForCausalLM, MoDModel
from hf_mod.progress import track

KEPT_WEIGHT = 0.15  # of a token that runs the unit, in the fit of its bypass
# The scores' mean and standard deviation under each gate, so that a chosen token gets about its pretrained update.
SCORES = {"none": (0.0, 1.0), "sigmoid": (4.0, 1.0), "raw": (1.0, 0.1)}

Placement = Callable[[Stream, Tensor, float], float]


def calibrate(model: MoDForCausalLM, windows: Tensor, scratch: Path | None, seed: int) -> None:
    """Fit the routing of a frozen model in `eval()` on `windows`, [count, length], spilling into `scratch`."""
    fill_table(model.model, windows, *fit_units(model, windows, scratch, seed))


@torch.no_grad()
def fit_units(
    model: MoDForCausalLM,
    windows: Tensor,
    scratch: Path | None,
    seed: int,
    allocate: Callable[[MoDConfig, Tensor], Tensor] = by_damage,
    place: Placement = Stream.threshold,
) -> tuple[Tensor, Pass | None]:
    """Fit the routers and bypasses. Returns the capacities, [budgets, units], and any pass at the model's budget.

    `allocate` turns the predicted damage into capacities, and `place` a unit's scores and capacity into its threshold.
    """
    decoder, config = model.model, model.config
    stream = Stream(decoder, windows)
    _check_room(scratch, len(stream.units()) * (stream.x.nbytes + 4 * config.hidden_size**2))
    with tempfile.TemporaryFile(dir=scratch) as file:
        spill = Spill(file)
        for unit in track(stream.units(), "Running the dense model"):
            spill[unit] = stream.x
            stream.advance(unit, None)
        if not stream.x.isfinite().all():
            raise MoDError("The source model's activations are not finite. Check its weights, or use --dtype float32.")
        log_damage = _fit_backwards(model, stream, spill, seed)
        capacities = even_capacities(config) if config.selection == "topk" else allocate(config, log_damage)
        own, budget = None, config.target_budget(config.budget)
        if config.bypass_rank and budget < 1:
            stream.x = spill[stream.units()[0]]
            own = _refit_routed(stream, spill, capacities[config.budgets.index(budget)], place)
    return capacities, own


def _check_room(scratch: Path | None, needed: int) -> None:
    free = shutil.disk_usage(scratch or tempfile.gettempdir()).free
    if needed > free:
        raise MoDError(
            f"Calibration needs {needed / 1e9:.1f} GB of disk for a while, and {free / 1e9:.1f} GB is free. "
            "Make room, or lower --tokens."
        )


def _output_gradients(model: MoDForCausalLM, x: Tensor, seed: int) -> Tensor:
    """A random gradient at the last layer, whose covariance is the Fisher information of each token's prediction.

    The square of a change times this gradient estimates the KL divergence that the change causes. The gradient of a
    sampled label would too, but its size varies far more.
    """
    generator, gradients = torch.Generator().manual_seed(seed), torch.empty_like(x)
    for part, gradient in zip(x.split(256), gradients.split(256), strict=True):
        with torch.enable_grad():
            leaf = part.clone().requires_grad_()
            logits = model.head(model.model.final_norm(leaf), PLAIN)
        p = logits.detach().float().softmax(-1)
        signs = torch.randint(2, (p.shape[1] + len(p) - 1,), generator=generator).to(p) * 2 - 1
        slope = p.sqrt().mul_(signs.unfold(0, p.shape[1], 1))
        slope.addcmul_(p, slope.sum(-1, keepdim=True), value=-1)
        gradient.copy_(torch.autograd.grad(logits, leaf, slope.to(logits.dtype))[0])
    return gradients


def _fit_backwards(model: MoDForCausalLM, stream: Stream, spill: Spill, seed: int) -> Tensor:
    """Fit every router and bypass on the dense stream. Returns the predicted log damage, [units, quantiles]."""
    decoder, free, units = model.model, stream.free, stream.units()
    gradients, log_damage = _output_gradients(model, stream.x, seed), {}
    for unit in track(units[units.index(decoder.costs.units[0]) :][::-1], "Fitting routers"):
        stream.x = spill[unit]
        updates, g = torch.empty_like(stream.x), gradients[free].float()
        for stage, rows in stream.parts(unit):
            with torch.enable_grad():
                x = stream.x[rows].clone().requires_grad_()
                update = stage.update(x, None, stage.batch.tokens)
            updates[rows] = update
            gradients[rows] += torch.autograd.grad(update, x, gradients[rows])[0]
        if unit.name not in decoder.routes:
            continue
        route, normalised = decoder.routes[unit.name], stream.normalised(unit)
        z, missed = normalised[free].float(), updates[free].float()
        regression = Regression(z, z.new_ones(len(z)))
        spill[unit, "metric"] = factor = sensitivity(g)
        if route.bypass is not None:
            fit_bypass(route.bypass, regression, missed, factor)
            missed -= route.bypass(z).to(missed)
        spill[unit, "weights"], damage = weigh_tokens(g, factor, missed)
        if unit.kind == "experts":
            picks = stream.picks(unit, normalised)
            logits = picks.logits.gather(1, picks.experts)[free].float()
            log_damage[unit] = summarise(fit_no_ops(route.router, regression, z, damage, logits))
        else:
            log_damage[unit] = summarise(_fit_scores(decoder, unit, regression, z, damage))
    return torch.stack([log_damage[unit] for unit in decoder.costs.units])


def _fit_scores(decoder: MoDModel, unit: Unit, regression: Regression, z: Tensor, damage: Tensor) -> Tensor:
    route = decoder.routes[unit.name]
    log_damage = fit_router(route.router, regression, z, damage, *SCORES[decoder.config.gate])
    if route.predictor is not None:
        copy_router(route.predictor, route.router)
    return log_damage


def _refit_routed(stream: Stream, spill: Spill, capacities: Tensor, place: Placement) -> Pass:
    """Refit the units in order, each on the stream that the routed units before it leave."""
    decoder, thresholds = stream.decoder, []
    wanted: dict[Unit, float] = dict(zip(decoder.costs.units, capacities.tolist(), strict=True))
    for unit in track(stream.units(), "Refitting on the routed stream"):
        if unit in wanted and not runs_dense(decoder.config, wanted[unit]):
            thresholds.append(_refit_unit(stream, spill, unit, wanted[unit], place))
            continue
        if unit in wanted:
            thresholds.append(place(stream, stream.scores(unit, stream.normalised(unit)), wanted[unit]))
        stream.advance(unit, None)
    return Pass(torch.tensor(thresholds), stream.saved)


def _refit_unit(stream: Stream, spill: Spill, unit: Unit, capacity: float, place: Placement) -> float:
    """Fit the bypass to the tokens that take it, the router to what it misses, and the bypass again; then run the unit.

    Returns its threshold.
    """
    z, updates = stream.normalised(unit), stream.updates(unit)
    inputs, targets = z[stream.free].float(), updates[stream.free].float()
    bypass, factor = stream.decoder.routes[unit.name].bypass, spill[unit, "metric"]

    def fit_to_skipped() -> float:
        scores = stream.scores(unit, z)
        threshold = place(stream, scores, capacity)
        weights = torch.where(scores > threshold, KEPT_WEIGHT, 1.0)[stream.free]
        fit_bypass(bypass, Regression(inputs, weights), targets, factor)
        return threshold

    fit_to_skipped()
    damage = spill[unit, "weights"] * squared_size(targets - bypass(inputs).to(targets), factor)
    _fit_scores(stream.decoder, unit, Regression(inputs, inputs.new_ones(len(inputs))), inputs, damage)
    threshold = fit_to_skipped()
    stream.advance(unit, Setting(capacity, threshold), updates)
    return threshold
