"""Calibration text on its way through the model: one unit at a time, for all windows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_mod.model import selection
from hf_mod.model.batch import Tokens
from hf_mod.model.budgets import Setting
from hf_mod.model.experts import Picks, against_no_ops, pick_experts
from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.model.units import Stage

TOKENS_AT_ONCE = 1024  # on a CPU; an accelerator needs more to be busy
SMALLEST_GAP = 1e-4  # between the scores on either side of a threshold, as a share of their standard deviation
FARTHEST_MOVE = 0.002  # in capacity, to reach such a gap


class _Solved(Stage):
    """A unit whose update is known for every token, so that routing it takes only its router and its bypass."""

    known: Tensor

    def update(self, x: Tensor, z: Tensor | None, chosen: Tokens, kept: Tensor | None = None) -> Tensor:
        return chosen.take(self.known)


class Stream:
    """`x` is the residual stream of every token, [tokens, width]. `free` marks those that a router may skip."""

    def __init__(self, decoder: MoDModel, windows: Tensor) -> None:
        self.decoder, self.layers = decoder, decoder.stock_layers()
        self.length = windows.shape[1]
        windows = windows.to(decoder.budget_table.thresholds.device)
        groups = windows.split(max(1, TOKENS_AT_ONCE * (1 if windows.is_cpu else 8) // self.length))
        self.batches = [decoder.batch(ids) for ids in groups]
        self.x = torch.cat([decoder.embed(batch) for batch in self.batches])
        self.free = ~torch.cat([batch.first for batch in self.batches])
        self.saved = torch.zeros(len(windows))  # FLOPs that each window has skipped so far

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
        route = self.decoder.routes[unit.name]
        if unit.kind == "experts":
            return against_no_ops(self.picks(unit, z), route, z)[0]
        return torch.cat([selection.scores(route, z[rows], stage.batch)[2] for stage, rows in self.parts(unit)])

    def threshold(self, scores: Tensor, capacity: float) -> float:
        """The score above which `capacity` of the tokens run, counting each window's first token, which always does."""
        share = (capacity * self.length - 1) / (self.length - 1)
        ordered = scores[self.free].flatten().float().sort().values
        wanted = (1 - min(max(share, 0.002), 0.998)) * len(ordered)
        # In the first layer, a score depends on the token alone. A threshold on such a tie would be left to rounding.
        # Where scores only lie close, there may be no wide gap nearby, and any other will do.
        for least in (SMALLEST_GAP, SMALLEST_GAP / 100):
            gaps = (ordered.diff() > least * ordered.std()).nonzero()[:, 0]
            if len(gaps):
                below = int(gaps[(gaps + 1 - wanted).abs().argmin()])
                if least < SMALLEST_GAP or abs(below + 1 - wanted) <= max(1, FARTHEST_MOVE * len(ordered)):
                    return float(ordered[below : below + 2].mean())
        return float(ordered[0]) - 1

    def updates(self, unit: Unit) -> Tensor:
        """What the unit adds to each token when all of them run it."""
        updates = torch.empty_like(self.x)
        for stage, rows in self.parts(unit):
            x = self.x[rows]
            if x.itemsize < 4:  # in half precision, the difference of two streams would be mostly rounding
                updates[rows] = stage.update(x, None, stage.batch.tokens)
            else:
                updates[rows] = self.decoder.run_unit(unit, x, stage.batch, None)[0] - x
        return updates

    def advance(self, unit: Unit, setting: Setting | None, updates: Tensor | None = None) -> float:
        """Run the unit, dense for None. Returns the share of tokens that ran it.

        Its `updates`, if they are at hand, are used again, unless skipped tokens leave no keys for the others to read.
        """
        keeps, config = [], self.decoder.config
        for stage, rows in self.parts(unit):
            decision: selection.Decision | None
            if updates is not None and setting is not None and (config.keep_kv or not unit.attends):
                solved = _Solved(config, stage.layer, stage.kind, stage.batch)
                solved.known = updates[rows]
                self.x[rows], decision = solved.routed(
                    self.x[rows], [selection.Group(self.decoder.routes[unit.name], setting)]
                )
            else:
                self.x[rows], decision = self.decoder.run_unit(unit, self.x[rows], stage.batch, setting)
            if decision is not None:
                keeps.append(decision.keep)
        if setting is None:
            return 1.0
        shares, costs = torch.cat(keeps).view(len(self.saved), -1).float().mean(1).cpu(), self.decoder.costs
        self.saved += (1 - shares) * (costs.at_capacity(unit, 1.0) - costs.at_capacity(unit, 0.0))
        return float(shares.mean())
