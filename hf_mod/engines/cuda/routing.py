"""The routing of one pass, in tables on the device. No kernel has a threshold or a decision compiled into it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import blocks
from hf_mod.model.budgets import Setting
from hf_mod.model.engine import ForwardPass
from hf_mod.model.flops import Unit
from hf_mod.model.selection import Decision

# A token's action in a unit, in int8. RUNS is 1, so a mask of the tokens that must run is a list of actions too.
UNDECIDED, RUNS, BYPASS, PROMPT_BYPASS, NO_UPDATE = map(tl.constexpr, range(5))


class Route(NamedTuple):
    """One unit's rows of the tables."""

    thresholds: Tensor  # for other tokens, and for the prompt's. Minus infinity where they have no router.
    scores: Tensor  # [tokens]
    actions: Tensor  # [tokens]


def upload(values: Sequence[float], into: Tensor) -> None:
    """Copy numbers to the device, without waiting for the work that is queued there."""
    into.copy_(torch.tensor(values, dtype=into.dtype, pin_memory=into.is_cuda), non_blocking=True)


def _threshold(settings: dict[Unit, Setting], unit: Unit) -> float:
    return float(settings[unit].threshold) if unit in settings else -math.inf


class Routes(dict[Unit, Route]):
    def __init__(self, units: Iterable[Unit], tokens: int, device: torch.device) -> None:
        units, columns = list(units), 16 * blocks(tokens, 16)  # Triton compiles again for a row that is not aligned
        self.thresholds = torch.empty(len(units), 4, dtype=torch.float32, device=device)
        self.scores = torch.empty(len(units), columns, dtype=torch.float32, device=device)[:, :tokens]
        self.actions = torch.empty(len(units), columns, dtype=torch.int8, device=device)[:, :tokens]
        self._uploaded: list[float] = []
        super().__init__(zip(units, map(Route, self.thresholds, self.scores, self.actions), strict=True))

    def prepare(self, forward: ForwardPass) -> None:
        sets = [forward.settings, {} if forward.prompt is None else forward.prompt.settings, {}, {}]
        thresholds = [_threshold(settings, unit) for unit in self for settings in sets]
        if thresholds != self._uploaded:
            upload(thresholds, self.thresholds.view(-1))
            self._uploaded = thresholds

    def decisions(self, forward: ForwardPass) -> Callable[[], dict[Unit, Decision]]:
        """Those of the pass that was just queued. They outlast the next pass through these tables."""
        rows = {unit: row for row, unit in enumerate(self) if forward.is_routed(unit)}
        if not rows:
            return dict
        scores, keep, thresholds = self.scores.clone(), self.actions == RUNS.value, self._uploaded
        prompt = None if forward.prompt is None else forward.prompt.tokens

        def decision(row: int) -> Decision:
            margin, prompt_margin = (
                scores[row] - threshold if threshold > -math.inf else torch.ones_like(scores[row])
                for threshold in thresholds[4 * row : 4 * row + 2]
            )
            return Decision(scores[row], margin if prompt is None else prompt_margin.where(prompt, margin), keep[row])

        return lambda: {unit: decision(row) for unit, row in rows.items()}
