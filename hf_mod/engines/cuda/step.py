"""A decode step as one CUDA graph. It reads its inputs from buffers of its own, and the host reads nothing back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_mod.engines.cuda import graphs
from hf_mod.engines.cuda.attention import PagedAttention
from hf_mod.engines.cuda.gemm import Gemm
from hf_mod.engines.cuda.gemv import MAX_TOKENS, Gemv
from hf_mod.engines.cuda.kv_table import KVTable
from hf_mod.engines.cuda.launching import can_overlap
from hf_mod.engines.cuda.layer import Selection, run_units
from hf_mod.engines.cuda.residual import ResidualStream, Scoring, Update
from hf_mod.engines.cuda.routing import BYPASS, Routes
from hf_mod.engines.plan import Norm, Plan
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.flops import Unit
from hf_mod.model.report import Work

AHEAD = 128  # A full KV cache doubles, or grows by at least so many tokens, as growing copies it.


def overlaps(plan: Plan, bucket: int) -> bool:
    """Whether a step's launches overlap. Those of cuBLAS cannot."""
    return 0 < bucket <= MAX_TOKENS and can_overlap(plan.device)


class Step:
    """For up to so many `tokens`, drafts included, and either every mix of budgets (`routed`) or only 1.0.

    Rows that only fill its buffers up may come to hold anything.
    """

    def __init__(self, plan: Plan, tokens: int, routed: bool, gate: str) -> None:
        self.plan, self.layers, self.by_gemv = plan, list(range(len(plan.attention))), tokens <= MAX_TOKENS
        self.units = [Unit(layer, kind) for layer in self.layers for kind in ("attention", "mlp")]
        overlap = overlaps(plan, tokens)
        x = torch.zeros(tokens, plan.shape.width, dtype=plan.dtype, device=plan.device)
        self.residual = ResidualStream(plan, x, x.new_zeros(tokens, dtype=torch.int8), gate, overlap)
        self.routes = Routes(self.units, lambda unit: routed and unit in plan.routing, tokens, plan.device)
        self.table = KVTable(plan, tokens)
        self.attention = PagedAttention(self.table, overlap=overlap)
        self.replay: Callable[[], None] | None = None
        self.last_stream: torch.cuda.Stream | None = None

    def run(self, forward: ForwardPass, x: Tensor) -> Result:
        residual, count = self.residual, len(x)
        if x.is_cuda:
            stream = torch.cuda.current_stream()
            if self.last_stream is not None and stream != self.last_stream:  # the buffers may be in use there
                stream.wait_stream(self.last_stream)
            self.last_stream = stream
        self.table.reserve(forward.batch, forward.cache, self.layers, min(AHEAD, forward.batch.past))
        self.routes.prepare(forward)
        residual.x[:count].copy_(x)
        if self.routes:
            residual.first[:count].copy_(forward.batch.first)
        if self.replay is not None:
            self.replay()
        else:
            self._launch()  # this also compiles the kernels, which cannot be done during a capture
            self.replay = graphs.capture(self._launch, residual.h)
        self.table.commit(forward.batch, forward.cache)
        work = _gemv_work if self.by_gemv else _gemm_work
        return Result(residual.h[:count].clone(), self.routes.decisions(forward), work=work)

    def _launch(self, side: torch.cuda.Stream | None = None) -> None:
        matmuls = Gemv if self.by_gemv else partial(Gemm, side=side)
        run_units(self.residual, self.units, self._select, matmuls, self.attention, self.plan.final_norm)

    def _select(self, unit: Unit, norm: Norm, update: Update | None) -> Selection:
        if (route := self.routes.get(unit)) is None:
            self.residual.advance(update, norm)
            return Selection()
        routing = self.plan.routing[unit]
        bypasses = () if routing.bypass is None else ((BYPASS.value, routing.bypass),)
        self.residual.advance(update, norm, Scoring(route, self.residual.first, routing.router), z=bool(bypasses))
        return Selection(route.actions, route.scores, bypasses)


def _gemv_work(unit: Unit, keep: Tensor) -> Work:
    return Work(keep.any().expand_as(keep), keep, (~keep).any().expand_as(keep))


def _gemm_work(unit: Unit, keep: Tensor) -> Work:
    return _gemv_work(unit, keep)._replace(matmuls=torch.ones_like(keep))
