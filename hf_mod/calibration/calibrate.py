"""Fitting routers, bypasses and capacities to a frozen backbone, without gradient descent.

The model is walked one unit at a time, forwards, backwards and forwards again. Only one unit's activations are in
memory; the dense stream waits on disk.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.calibration.allocation import QUANTILES, by_damage, summarise
from hf_mod.calibration.fitting import (
    Moments,
    Regression,
    clipped,
    copy_router,
    fit_bypass,
    fit_no_ops,
    fit_router,
    log_excess,
    predict_damage,
    sensitivity,
    token_damage,
    unshrunk,
)
from hf_mod.calibration.sampling import FEWEST_OWN, spill_stride
from hf_mod.calibration.stream import Stream
from hf_mod.calibration.synthetic.quotes import QUOTES
from hf_mod.calibration.thresholds import Pass, cuts, fill_table, own_row, setting_at
from hf_mod.calibration.workspace import Workspace
from hf_mod.data.samples import TEXT, Samples
from hf_mod.model.budgets import even_capacities, runs_dense
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.engine_registry import REFERENCE
from hf_mod.model.errors import MoDError
from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDForCausalLM

KEPT_WEIGHT = 0.15  # of a token that runs the unit, in the fit of its bypass
# The scores' mean and standard deviation under each gate, so that a chosen token gets about its pretrained update.
SCORES = {"none": (0.0, 1.0), "sigmoid": (4.0, 1.0), "raw": (1.0, 0.1)}
TEMPERATURE = 1.75  # a token that is copied is nearly certain, and would otherwise send almost no gradient back
LOGIT_ROWS = 256  # tokens whose logits are in memory at once
WINDOW_WEIGHTS = {QUOTES: 3.0, "code": 3.0}  # with less, routers skip too much of these prompts

Allocation = Callable[[MoDConfig, bool, Tensor], Tensor]  # as `by_damage`


class Hyperparameters(NamedTuple):
    attention_weight: float  # of an attention unit's damage, which estimates for one token at a time rate too low
    bypass_ridge: float
    router_ridge: float  # a weak one fits the calibration text's topics
    synthetic_weight: float  # of a token that is not the user's, in the last fit of a bypass


# A prompt reaches its answer through attention alone. Where every token is routed, as high a weight would crowd all of
# the skipping into the MLPs, where one token's errors compound.
PROMPT, EVERY_TOKEN = Hyperparameters(2.5, 0.2, 0.8, 1.0), Hyperparameters(1.4, 0.1, 0.5, 1 / 3)


@torch.no_grad()
def calibrate(
    model: MoDForCausalLM,
    samples: Samples,
    prompt: bool,
    work: Workspace,
    seed: int,
    allocate: Allocation = by_damage,
    for_budgets: Samples | None = None,
    for_bypasses: Samples | None = None,
) -> None:
    """Fit one set of routers of a frozen model in `eval()`: the `prompt`'s, or those for every token.

    The thresholds are set on `for_budgets`, if it has enough tokens to route.
    `for_bypasses` is more of the user's text, which joins the last fit of the bypasses, and then sets the thresholds.
    Both sets can share `work`, and so the dense pass, if they have the same samples.
    """
    config, fit = model.config, _Fit(model, samples, prompt, work)
    fit.run_dense()
    log_damage = fit.backwards(seed)
    capacities = even_capacities(config) if config.selection == "topk" else allocate(config, prompt, log_damage)
    row = own_row(model.model, prompt)
    refits = config.bypass_rank and row < len(capacities) - 1
    own = fit.on_routed_stream(capacities, row, for_bypasses) if refits else None
    if own and for_bypasses is not None:
        fill_table(model.model, Samples.join([samples, for_bypasses]), prompt, capacities, own)
    elif for_budgets is not None and (not prompt or _routed_in_prompts(for_budgets, config) >= FEWEST_OWN):
        fill_table(model.model, for_budgets, prompt, capacities)
    else:
        fill_table(model.model, samples if own else samples[fit.counted_windows], prompt, capacities, own)


def _routed_in_prompts(samples: Samples, config: MoDConfig) -> int:
    return int((samples.prompt & (samples.positions > config.prompt_tail)).sum())


def _counted(stream: Stream, samples: Samples) -> Tensor:
    """[tokens]: those that the budgets are set on."""
    own = torch.tensor([kind == TEXT for kind in samples.kinds], device=stream.x.device)[stream.window]
    return stream.routed & own if int((stream.free & own).sum()) >= FEWEST_OWN else stream.routed


class _Fit:
    """All of the text teaches the routers. The budgets are set on the user's own, if there is enough of it."""

    def __init__(self, model: MoDForCausalLM, samples: Samples, prompt: bool, work: Workspace) -> None:
        self.model, self.work, self.name = model, work, "prompt" if prompt else "every"
        self.samples, self.hyperparameters = samples, PROMPT if prompt else EVERY_TOKEN
        if prompt:
            samples.with_prompts_over(model.config.prompt_tail + 1)
        self.stream = stream = Stream(model.model, samples, prompt)
        self.units = stream.units()
        self.columns = {unit: column for column, unit in enumerate(model.model.costs.units)}
        self.counted = _counted(stream, samples)
        self.counted_windows = stream.window[self.counted & stream.free].unique().tolist()
        self.weights = torch.tensor([WINDOW_WEIGHTS.get(kind, 1.0) for kind in samples.kinds])
        self.stride = spill_stride(len(self.units), stream.x.nbytes)

    def _steps(self, description: str, places: Sequence[int], **state: Tensor) -> Iterator[tuple[int, Unit]]:
        key = f"{self.name}-{description.split()[0].lower()}"
        places_left = self.work.steps(key, description, places, state | self.stream.routes.state_dict())
        return ((place, self.units[place]) for place in places_left)

    def _dense(self, place: int) -> Tensor:
        """The dense stream before the unit at this place."""
        stream, kept = self.stream, place - place % self.stride
        current, stream.x = stream.x, self.work.load(f"dense-{kept}", stream.x.device)[0]["x"]
        for unit in self.units[kept:place]:
            stream.advance(unit, None)
        dense, stream.x = stream.x, current
        return dense

    def run_dense(self) -> None:
        stream, work = self.stream, self.work
        for place in work.steps("dense", "Running the dense model", range(len(self.units)), {"x": stream.x}):
            if place % self.stride == 0:
                work.save(f"dense-{place}", {"x": stream.x})
            stream.advance(self.units[place], None)
        if not stream.x.isfinite().all():
            raise MoDError("The source model's activations are not finite. Check its weights, or use --dtype float32.")
        work.save(f"dense-{len(self.units)}", {"x": stream.x})

    def backwards(self, seed: int) -> Tensor:
        """Fit every router and bypass on the dense stream. Returns the predicted log damage, [units, quantiles]."""
        stream, log_damage = self.stream, torch.zeros(len(self.columns), QUANTILES)
        gradients = torch.zeros_like(stream.x)
        places = range(self.units.index(next(iter(self.columns))), len(self.units))[::-1]
        for place, unit in self._steps("Fitting routers", places, gradients=gradients, log_damage=log_damage):
            if place == places[0]:
                self._start_gradients(gradients, seed)
            stream.x = self._dense(place)
            updates, after = torch.empty_like(stream.x), gradients[stream.free].float()
            for stage, rows in stream.parts(unit):
                with torch.enable_grad():
                    x = stream.x[rows].clone().requires_grad_()
                    update = stage.update(x, None, stage.batch.tokens)
                updates[rows] = update
                gradients[rows] += torch.autograd.grad(update, x, gradients[rows])[0]
            if unit in self.columns:
                log_damage[self.columns[unit]] = self._fit_unit(unit, updates[stream.free].float(), after)
        return log_damage

    def _start_gradients(self, gradients: Tensor, seed: int) -> None:
        """For prompts, each window's mean square follows its weight, so that easy answers count as much."""
        stream = self.stream
        gradients[stream.predicts] = _output_gradients(self.model, stream.x[stream.predicts], seed)
        if stream.prompt:
            sizes = stream.by_window(gradients.float().square().sum(1), stream.predicts)
            scales = (self.weights * sizes.nanmean() / sizes).sqrt().nan_to_num(1.0, posinf=1.0)
            gradients *= scales.to(gradients)[stream.window, None]

    def _fit_unit(self, unit: Unit, updates: Tensor, gradients: Tensor) -> Tensor:
        stream, route, free = self.stream, self.stream.routes[unit.name], self.stream.free
        normalised = stream.normalised(unit)
        z = normalised[free].float()
        regression, factor = Regression(z), sensitivity(gradients)
        if route.bypass is not None:
            fit_bypass(route.bypass, regression.moments(clipped(updates)), factor, self.hyperparameters.bypass_ridge)
            updates -= route.bypass(z).to(updates)
        damage = token_damage(gradients, factor, clipped(updates))
        self.work.save(f"{self.name}-{unit.name}", {"factor": factor, "damage": damage})
        counted = self.counted[free]
        if unit.kind == "experts":
            picks = stream.picks(unit, normalised)
            logits = picks.logits.gather(1, picks.experts)[free].float()
            log_damage = predict_damage(regression, damage, self.hyperparameters.router_ridge)[1]
            return summarise(fit_no_ops(route.router, regression, log_damage, logits)[counted].flatten())
        log_damage = self._fit_router(unit, regression, damage)[counted]
        if not stream.prompt:
            log_damage = unshrunk(log_damage, damage[counted])
        weight = self.hyperparameters.attention_weight if unit.kind == "attention" else 1
        return summarise(log_damage + (log_excess(updates, factor) + math.log(weight)))

    def _fit_router(self, unit: Unit, regression: Regression, damage: Tensor) -> Tensor:
        route, ridge = self.stream.routes[unit.name], self.hyperparameters.router_ridge
        log_damage = fit_router(route.router, regression, damage, ridge, *SCORES[self.model.config.gate])
        if route.predictor is not None:
            copy_router(route.predictor, route.router)
        return log_damage

    def on_routed_stream(self, capacities: Tensor, row: int, more: Samples | None) -> Pass:
        """Refit the units in order, each on the stream that the routed units before it leave at one budget.

        A bypass is now fitted to reach the dense stream's next state, so it also makes up for earlier errors. With
        hundreds of times a router's weights, it learns a few windows by heart, and so it gets `more` of them. Those
        need no gradients, and their dense stream runs alongside.
        """
        stream, counted, found = self.stream, self.counted, torch.zeros_like(capacities)
        stream.x, free, alongside = self._dense(0), stream.free, None
        state = {"cuts": found}
        if more is not None:
            both = Samples.join([self.samples, more])
            stream, alongside = (Stream(stream.decoder, samples, stream.prompt) for samples in (both, more))
            counted, state["dense"] = _counted(stream, both), alongside.x
        state |= {"x": stream.x, "saved": stream.saved}
        by_kind = torch.where(counted, 1.0, self.hyperparameters.synthetic_weight)
        for place, unit in self._steps("Refitting on the routed stream", range(len(self.units)), **state):
            if alongside is not None:
                alongside.advance(unit, None)
            if (column := self.columns.get(unit)) is None:
                stream.advance(unit, None)
                continue
            z, capacity = stream.normalised(unit), capacities[row, column]
            fitted = self.work.load(f"{self.name}-{unit.name}", z.device)[0]
            if capacity and not runs_dense(self.model.config, float(capacity)):
                self._fit_router(unit, Regression(z[: len(free)][free].float()), fitted["damage"])
            scores = stream.scores(unit, z)
            found[:, column] = cuts(scores[counted], stream.first[counted], capacities[:, column])
            setting = setting_at(stream.decoder, stream.prompt, capacity, found[row, column])
            if setting is not None:
                weights = torch.where(scores > setting.threshold, KEPT_WEIGHT, 1.0) * by_kind
                targets = [self._dense(place + 1), *([] if alongside is None else alongside.x.split(len(free)))]
                moments = reduce(Moments.pooled, _moments_towards(targets, stream, z, weights))
                bypass = stream.routes[unit.name].bypass
                fit_bypass(bypass, moments, fitted["factor"], self.hyperparameters.bypass_ridge)
            stream.advance(unit, setting)
        return Pass(found, stream.by_window(stream.saved, counted & stream.free))


def _moments_towards(targets: list[Tensor], stream: Stream, z: Tensor, weights: Tensor) -> Iterator[Moments]:
    """Of the updates that would take the stream to `targets`, whose parts are in memory one at a time."""
    sizes = [len(target) for target in targets]
    parts = (each.split(sizes) for each in (stream.x, z, weights, ~stream.first))
    for target, x, inputs, weight, rest in zip(targets, *parts, strict=True):
        if rest.any():
            updates = clipped(target[rest].float() - x[rest].float())
            yield Regression(inputs[rest].float(), weight[rest]).moments(updates)


def _output_gradients(model: MoDForCausalLM, x: Tensor, seed: int) -> Tensor:
    """A random gradient at the last layer, whose covariance is the Fisher information of each token's prediction.

    The square of a change times this gradient estimates the KL divergence that the change causes. The gradient of a
    sampled label would too, but its size varies far more.
    """
    generator, gradients = torch.Generator().manual_seed(seed), torch.empty_like(x)
    for part, gradient in zip(x.split(LOGIT_ROWS), gradients.split(LOGIT_ROWS), strict=True):
        with torch.enable_grad():
            leaf = part.clone().requires_grad_()
            logits = model.head(model.model.final_norm(leaf), REFERENCE)
        p = (logits.detach().float() / TEMPERATURE).softmax(-1)
        signs = torch.randint(2, (p.shape[1] + len(p) - 1,), generator=generator).to(p) * 2 - 1
        slope = p.sqrt().mul_(signs.unfold(0, p.shape[1], 1))
        slope.addcmul_(p, slope.sum(-1, keepdim=True), value=-1)
        gradient.copy_(torch.autograd.grad(logits, leaf, slope.to(logits.dtype))[0])
    return gradients
