"""A decode step as one CUDA graph. It reads its inputs from buffers of its own, and the host reads nothing back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from hf_mod.engines.cuda.gemm import bypass, feed_forward, linear
from hf_mod.engines.cuda.gemv import MOST_TOKENS, Product, vectors
from hf_mod.engines.cuda.launching import can_overlap
from hf_mod.engines.cuda.routes import BYPASS, Routes
from hf_mod.engines.cuda.step_attention import StepAttention
from hf_mod.engines.cuda.stream import Scoring, Stream, Update
from hf_mod.engines.plan import Attention, Matrix, Mlp, Plan
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.flops import Unit
from hf_mod.model.report import Work

AHEAD = 128  # tokens that a full cache grows by at least, as growing copies it
_capturing = threading.Lock()

Bypass = tuple[Matrix, Matrix]


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """One to capture on, and one for its side branch. Graphs share them, as cuBLAS keeps memory for each."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


class Step:
    """For one number of rows, and either every budget below 1.0 (`routed`) or that one."""

    def __init__(self, plan: Plan, rows: int, routed: bool, gate: str) -> None:
        self.plan, self.rows, self.few = plan, rows, rows <= MOST_TOKENS
        self.on_gpu = plan.device.type == "cuda"
        self.overlap = self.few and can_overlap(plan.device)
        first, self.bypassed = torch.empty(rows, dtype=torch.int8, device=plan.device), self._empty(plan.shape.width)
        self.stream = Stream(plan, self._empty(plan.shape.width), first, gate, self.overlap)
        self.routes = Routes(plan.routing if routed else (), rows, plan.device)
        self.attention = StepAttention(plan, rows, self.overlap)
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
        self.stream.x.copy_(x)
        if self.routes:
            self.stream.first.copy_(forward.batch.first)
        if self.graph is not None:
            self.graph.replay()
        else:
            self._launch()  # this also compiles the kernels, which cannot be done during a capture
            if self.on_gpu:
                self._capture()
        for layer, slots in zip(cache.layers, reserved, strict=True):
            layer.commit(forward.batch, slots)
        return Result(
            self.stream.h.clone(), self.routes.decisions(forward), work=_if_any if self.few else _all_products
        )

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(_streams(self.plan.device)[0]):
            # This makes cuBLAS's workspace for the stream.
            linear(torch.zeros_like(self.stream.h), self.plan.attention[0].key)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(_streams(self.plan.device)[1])
            finally:
                graph.capture_end()
        self.graph = graph

    def _launch(self, side: torch.cuda.Stream | None = None) -> None:
        plan, stream, update = self.plan, self.stream, None
        for layer, (attention, mlp) in enumerate(zip(plan.attention, plan.mlp, strict=True)):
            parts: dict[str, Attention | Mlp] = {"attention": attention, "mlp": mlp}
            for kind, part in parts.items():
                route = self.routes.get(unit := Unit(layer, kind))
                fates, scores, matrices = (
                    route and route.fates,
                    route and route.scores,
                    route and plan.routing[unit].bypass,
                )
                stream.enter(
                    update,
                    part.norm,
                    route and Scoring(route, stream.first, plan.routing[unit].router),
                    z=bool(matrices),
                )
                if self.few:
                    values = self._by_vectors(layer, part, matrices, fates)
                else:
                    with self._bypassing(matrices, fates, side):
                        values = self._by_matrices(layer, part, fates)
                update = Update(values, part.after, fates, scores, self.bypassed if matrices else None)
        stream.enter(update, plan.final_norm)

    def _by_vectors(self, layer: int, part: Attention | Mlp, matrices: Bypass | None, fates: Tensor | None) -> Tensor:
        """Each of the unit's two launches takes one half of the bypass along."""
        h, down = self.stream.h, matrices and self._product(self.stream.z, matrices[0])
        up = Product(down.out, matrices[1], self.bypassed) if matrices and down else None
        if isinstance(part, Mlp):
            inner = self._product(h, part.gate)
            vectors(inner, down, fates, self.overlap, activation=part.activation, up=part.up)
            last = self._product(inner.out, part.down)
        else:
            q, k, v = (self._product(h, matrix) for matrix in (part.query, part.key, part.value))
            vectors(q, down, fates, self.overlap, key_value=(k, v))
            last = self._product(self.attention(layer, part, (q.out, k.out, v.out), fates), part.output)
        vectors(last, up, fates, self.overlap)
        return last.out

    def _by_matrices(self, layer: int, part: Attention | Mlp, fates: Tensor | None) -> Tensor:
        if isinstance(part, Mlp):
            return feed_forward(self.stream.h, part)
        qkv = [linear(self.stream.h, matrix) for matrix in (part.query, part.key, part.value)]
        return linear(self.attention(layer, part, qkv, fates), part.output)

    @contextmanager
    def _bypassing(
        self, matrices: Bypass | None, fates: Tensor | None, side: torch.cuda.Stream | None
    ) -> Iterator[None]:
        """The bypass is too small to fill the GPU, so in a graph it runs beside its unit."""
        if matrices is None or fates is None:
            yield
            return
        if side is not None:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            bypass(self.stream.z, matrices, self.bypassed, fates, BYPASS.value)
        yield
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)

    def _product(self, x: Tensor, matrix: Matrix) -> Product:
        return Product(x, matrix, self._empty(matrix.outputs))

    def _empty(self, width: int) -> Tensor:
        return torch.empty(self.rows, width, dtype=self.plan.dtype, device=self.plan.device)


def _if_any(unit: Unit, keep: Tensor) -> Work:
    return Work(keep.any().expand_as(keep), keep, (~keep).any().expand_as(keep))


def _all_products(unit: Unit, keep: Tensor) -> Work:
    return _if_any(unit, keep)._replace(products=torch.ones_like(keep))
