"""A decode step as one CUDA graph. It reads its inputs from buffers of its own, and the host reads nothing back."""

import threading
from functools import cache, partial

import torch
from torch import Tensor

from hf_mod.engines.cuda.gemm import Gemm, linear
from hf_mod.engines.cuda.gemv import MAX_TOKENS, Gemv
from hf_mod.engines.cuda.launching import can_overlap
from hf_mod.engines.cuda.layer import Selection, run_units
from hf_mod.engines.cuda.residual import ResidualStream, Scoring, Update
from hf_mod.engines.cuda.routing import BYPASS, Routes
from hf_mod.engines.cuda.step_attention import StepAttention
from hf_mod.engines.plan import Norm, Plan
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.flops import Unit
from hf_mod.model.report import Work

AHEAD = 128  # tokens that a full KV cache grows by at least, as growing copies it
_capturing = threading.Lock()


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """One to capture on, and one for its side branch. Graphs share them, as cuBLAS keeps memory for each."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


class Step:
    """For one number of rows, and either every budget below 1.0 (`routed`) or that one."""

    def __init__(self, plan: Plan, rows: int, routed: bool, gate: str) -> None:
        self.plan, self.rows, self.by_gemv = plan, rows, rows <= MAX_TOKENS
        self.on_gpu = plan.device.type == "cuda"
        overlap = self.by_gemv and can_overlap(plan.device)
        x = torch.empty(rows, plan.shape.width, dtype=plan.dtype, device=plan.device)
        self.residual = ResidualStream(plan, x, x.new_empty(rows, dtype=torch.int8), gate, overlap)
        self.routes = Routes(plan.routing if routed else (), rows, plan.device)
        self.attention = StepAttention(plan, rows, overlap)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.last_stream: torch.cuda.Stream | None = None

    def run(self, forward: ForwardPass, x: Tensor) -> Result:
        plan, shape, cache = self.plan, self.plan.shape, forward.cache
        assert cache is not None
        if self.on_gpu:
            stream = torch.cuda.current_stream()
            if self.last_stream is not None and stream != self.last_stream:  # the buffers may be in use there
                stream.wait_stream(self.last_stream)
            self.last_stream = stream
        reserved = [layer.reserve(forward.batch, shape, plan.dtype, True, AHEAD) for layer in cache.layers]
        self.attention.prepare(forward.batch, [(slots.keys, slots.values) for slots in reserved])
        self.routes.prepare(forward)
        self.residual.x.copy_(x)
        if self.routes:
            self.residual.first.copy_(forward.batch.first)
        if self.graph is not None:
            self.graph.replay()
        else:
            self._launch()  # this also compiles the kernels, which cannot be done during a capture
            if self.on_gpu:
                self._capture()
        for layer, slots in zip(cache.layers, reserved, strict=True):
            layer.commit(forward.batch, slots)
        return Result(
            self.residual.h.clone(), self.routes.decisions(forward), work=_gemv_work if self.by_gemv else _gemm_work
        )

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(_streams(self.plan.device)[0]):
            # This makes cuBLAS's workspace for the stream.
            linear(torch.zeros_like(self.residual.h), self.plan.attention[0].key)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(_streams(self.plan.device)[1])
            finally:
                graph.capture_end()
        self.graph = graph

    def _launch(self, side: torch.cuda.Stream | None = None) -> None:
        units = [Unit(layer, kind) for layer in range(len(self.plan.attention)) for kind in ("attention", "mlp")]
        matmuls = Gemv if self.by_gemv else partial(Gemm, side=side)
        run_units(self.residual, units, self._select, matmuls, self.attention, self.plan.final_norm)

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
