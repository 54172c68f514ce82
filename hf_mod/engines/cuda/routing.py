"""The routing of one pass, in tables on the device. No kernel has a threshold or a decision compiled into it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import blocks, upload
from hf_mod.model.budgets import Setting
from hf_mod.model.engine import ForwardPass
from hf_mod.model.flops import Unit
from hf_mod.model.selection import Decision

# A token's action in a unit, in int8. RUNS is 1, so a mask of the tokens that must run is a list of actions too.
UNDECIDED, RUNS, BYPASS, PROMPT_BYPASS, NO_UPDATE = map(tl.constexpr, range(5))


class Route(NamedTuple):
    """One unit's rows of the tables."""

    thresholds: Tensor  # for other tokens, and for the prompt's. Minus infinity where they have no router.
    offsets: Tensor  # [tokens]: what each token adds to its threshold
    scores: Tensor  # [tokens]
    actions: Tensor  # [tokens]


def _threshold(settings: dict[Unit, Setting], unit: Unit) -> float:
    return float(settings[unit].threshold) if unit in settings else -math.inf


class Routes(dict[Unit, Route]):
    """For passes over these `units`, of up to so many `tokens`. It has a `Route` for each unit that `is_routed`."""

    def __init__(self, units: list[Unit], is_routed: Callable[[Unit], bool], tokens: int, device: torch.device) -> None:
        self.units, size = units, (len(units), 16 * blocks(tokens, 16))  # Triton compiles again for an unaligned row
        self.thresholds = torch.empty(len(units), 4, dtype=torch.float32, device=device)
        self.offsets = torch.zeros(size, dtype=torch.float32, device=device)[:, :tokens]
        self.scores = torch.empty(size, dtype=torch.float32, device=device)[:, :tokens]
        self.actions = torch.empty(size, dtype=torch.int8, device=device)[:, :tokens]
        self._uploaded: list[float] = []
        self._has_offsets = False
        tables = self.thresholds, self.offsets, self.scores, self.actions
        super().__init__(
            {unit: Route(*(table[row] for table in tables)) for row, unit in enumerate(units) if is_routed(unit)}
        )

    def prepare(self, forward: ForwardPass) -> None:
        if not self:
            return
        sets = [forward.settings, {} if forward.prompt is None else forward.prompt.settings, {}, {}]
        thresholds = [_threshold(settings, unit) for unit in self.units for settings in sets]
        if thresholds != self._uploaded:
            upload(thresholds, self.thresholds.view(-1))
            self._uploaded = thresholds
        if forward.thresholds is not None:
            self.offsets[:, : forward.thresholds.shape[1]].copy_(forward.thresholds)
        elif self._has_offsets:
            self.offsets.zero_()
        self._has_offsets = forward.thresholds is not None

    def decisions(self, forward: ForwardPass) -> Callable[[], dict[Unit, Decision]]:
        """Those of the pass that was just queued. They outlast the next pass through these tables."""
        if not self:
            return dict
        rows = {unit: row for row, unit in enumerate(self.units) if forward.is_routed(unit)}
        count, thresholds = len(forward.batch.order), self._uploaded
        scores, keep = self.scores[:, :count].clone(), self.actions[:, :count] == RUNS.value
        prompt = None if forward.prompt is None else forward.prompt.tokens

        def made() -> dict[Unit, Decision]:
            own, prompts = scores.new_tensor(thresholds).view(-1, 4, 1).unbind(1)[:2]
            cut = own if prompt is None else prompts.where(prompt, own)
            margins = (scores - cut).masked_fill(cut == -math.inf, 1)
            each = list(map(Decision, scores, margins, keep))
            return {unit: each[row] for unit, row in rows.items()}

        return made
