"""Calibration text on its way through the model: one unit at a time, for all windows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_mod.data.samples import Samples
from hf_mod.model import selection
from hf_mod.model.batch import Batch
from hf_mod.model.budgets import Setting
from hf_mod.model.experts import Picks, against_no_ops, pick_experts
from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.model.prompts import routed_tokens
from hf_mod.model.units import Stage


def tokens_at_once(device: torch.device) -> int:
    """An accelerator needs more to be busy."""
    return 1024 if device.type == "cpu" else 8192


def batch_of(decoder: MoDModel, samples: Samples) -> Batch:
    device = decoder.budget_table.thresholds.device
    return decoder.batch(samples.ids.to(device), samples.real.to(device), samples.positions.to(device))


class Stream:
    """`x` is the residual stream of every real token, [tokens, width].

    The prompt's routers route the answers here too. No prompt can see that, and it gives a bypass more to fit on.

    Attributes:
        routed: [tokens]: those that these routers are for.
        free: Those of them that may skip, which is all but each document's first.
        predicts: Those whose predictions the routers must keep.
        window: Each token's window.
    """

    def __init__(self, decoder: MoDModel, samples: Samples, prompt: bool = False) -> None:
        self.decoder, self.prompt, self.layers = decoder, prompt, decoder.layer_adapters()
        self.routes, table = decoder.routing(prompt)
        device = table.thresholds.device
        groups = samples.split(max(1, tokens_at_once(device) // samples.length))
        self.batches = [batch_of(decoder, group) for group in groups]
        self.x = torch.cat([decoder.embed(batch) for batch in self.batches])
        self.first = torch.cat([batch.first for batch in self.batches])
        self.routed = self.predicts = torch.ones_like(self.first)
        if prompt:
            pairs, tail = zip(self.batches, groups, strict=True), decoder.config.prompt_tail
            self.routed = torch.cat([routed_tokens(batch, tail, mask=group.prompt) for batch, group in pairs])
            self.predicts = samples.scored[samples.real].roll(-1).to(device)
        self.free = self.routed & ~self.first
        self.window = samples.real.nonzero()[:, 0].to(device)
        self.saved = torch.zeros(len(self.x), device=device)  # FLOPs that each token has skipped so far

    def units(self) -> list[Unit]:
        """All units, with a router or without, in order."""
        return self.decoder.units(self.decoder.costs.units)

    def parts(self, unit: Unit) -> Iterator[tuple[Stage, slice]]:
        """The unit, ready to run on each few windows, and where their tokens are."""
        start = 0
        for batch in self.batches:
            end = start + len(batch.order)
            yield Stage(self.decoder.config, self.layers[unit.layer], unit.kind, batch), slice(start, end)
            start = end

    def normalised(self, unit: Unit) -> Tensor:
        return self.layers[unit.layer].normalise(self.x)

    def picks(self, unit: Unit, z: Tensor) -> Picks:
        layer = self.layers[unit.layer]
        return pick_experts(layer.module.mlp, layer.finish_norm(layer.family.mlp_norm, self.x, z))

    def scores(self, unit: Unit, z: Tensor) -> Tensor:
        """The causal scores, which thresholds apply to."""
        route = self.routes[unit.name]
        if unit.kind == "experts":
            return against_no_ops(self.picks(unit, z), route, z)[0]
        return torch.cat([selection.scores(route, z[rows], stage.batch)[2] for stage, rows in self.parts(unit)])

    def advance(self, unit: Unit, setting: Setting | None) -> float:
        """Run the unit, dense for None. Returns the share of the routed tokens that ran it."""
        keeps = []
        for stage, rows in self.parts(unit):
            tokens = torch.ones_like(stage.batch.first) if self.prompt else None
            self.x[rows], decision = self.decoder.run_unit(unit, self.x[rows], stage.batch, setting, tokens)
            keeps += [] if decision is None else [decision.keep.view(len(decision.keep), -1).float().mean(1)]
        if setting is None:
            return 1.0
        runs, costs = torch.cat(keeps).to(self.saved), self.decoder.costs
        self.saved += (1 - runs) * (costs.at_capacity(unit, 1.0) - costs.at_capacity(unit, 0.0))
        return float(runs[self.routed].mean())

    def by_window(self, values: Tensor, tokens: Tensor) -> Tensor:
        """[windows], on the CPU: the mean of some tokens' values. It is NaN for a window without any."""
        windows, count = self.window[tokens].cpu(), int(self.window[-1]) + 1
        return torch.zeros(count).index_add(0, windows, values[tokens].cpu()) / windows.bincount(minlength=count)
