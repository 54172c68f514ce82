"""The routing of one pass, in tables on the device. No kernel has a threshold or a decision compiled into it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_mod.engines.plan import Plan
from hf_mod.model.engine import Request
from hf_mod.model.flops import Unit
from hf_mod.model.selection import Decision


def upload(values: Sequence[float], into: Tensor) -> None:
    """Copy numbers to the device, without waiting for the work that is queued there."""
    into.copy_(torch.tensor(values, dtype=into.dtype, pin_memory=into.is_cuda), non_blocking=True)


class Routes:
    """Each table has a row for each unit that has a router, and a column for each token.

    Attributes:
        thresholds: [units]. Minus infinity for a unit that runs dense at this budget.
        forced: 1 where a token must run, -1 where it must skip, and 0 where its score decides.
        first: [tokens]. A sequence's first token is not gated.
    """

    def __init__(self, plan: Plan, tokens: int, gate: str) -> None:
        self.gate, self.rows = gate, {unit: row for row, unit in enumerate(plan.routing)}
        size, device = (len(self.rows), tokens), plan.device
        self.thresholds = torch.empty(size[0], dtype=torch.float32, device=device)
        self.forced = torch.empty(size, dtype=torch.int8, device=device)
        self.first = torch.empty(tokens, dtype=torch.int8, device=device)
        self.scores = torch.empty(size, dtype=torch.float32, device=device)
        self.keep = torch.empty(size, dtype=torch.int32, device=device)
        self._uploaded: list[float] = []

    def prepare(self, request: Request) -> None:
        settings, replay = request.settings, request.replay
        if not settings:
            return
        thresholds = [float(settings[unit].threshold) if unit in settings else -math.inf for unit in self.rows]
        if thresholds != self._uploaded:
            upload(thresholds, self.thresholds)
            self._uploaded = thresholds
        if self.gate != "none":
            self.first.copy_(request.batch.first)
        self.forced.copy_(request.batch.first)
        if replay is not None:
            for unit in settings:
                self.forced[self.rows[unit]] = torch.where(replay[unit], 1, -1)

    def decisions(self, request: Request) -> Callable[[], dict[Unit, Decision]]:
        """Those of the pass that was just queued. They outlast the next pass through these tables."""
        if not request.settings:
            return dict
        rows, thresholds, units = self.rows, self._uploaded, list(request.settings)
        scores, keep = self.scores.clone(), self.keep != 0

        def decision(row: int) -> Decision:
            return Decision(scores[row], scores[row] - thresholds[row], keep[row])

        return lambda: {unit: decision(rows[unit]) for unit in units}
