"""A decode step as one CUDA graph. It reads its inputs from buffers of its own, and the host reads nothing back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from hf_mod.engines.cuda.products import feed_forward, linear, narrow_product
from hf_mod.engines.cuda.routes import Routes
from hf_mod.engines.cuda.step_attention import StepAttention
from hf_mod.engines.cuda.stream import Update, enter
from hf_mod.engines.cuda.vectors import MOST_TOKENS, Product, vectors
from hf_mod.engines.plan import Attention, Matrix, Mlp, Plan
from hf_mod.model.engine import Request, Result
from hf_mod.model.report import Work

AHEAD = 128  # tokens that a full cache grows by at least, as growing copies it
_capturing = threading.Lock()

Bypass = tuple[Matrix, Matrix]


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """One to capture on, and one for its side branch. cuBLAS keeps a workspace for each stream, so graphs share them."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


class Step:
    """For one number of rows, and either every budget below 1.0 (`routed`) or that one."""

    def __init__(self, plan: Plan, rows: int, routed: bool, gate: str) -> None:
        self.plan, self.rows, self.routed, self.few = plan, rows, routed, rows <= MOST_TOKENS
        self.on_gpu = plan.device.type == "cuda"
        self.overlap = self.few and self.on_gpu and torch.cuda.get_device_capability(plan.device) >= (9, 0)
        self.x, self.h, self.z, self.bypassed = (self._empty(plan.shape.width) for _ in range(4))
        self.routes, self.attention = Routes(plan, rows, gate), StepAttention(plan, rows, self.overlap)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.last_stream: torch.cuda.Stream | None = None

    def run(self, request: Request, x: Tensor) -> Result:
        plan, shape, cache = self.plan, self.plan.shape, request.cache
        assert cache is not None
        if self.on_gpu:
            stream = torch.cuda.current_stream()
            if self.last_stream is not None and stream != self.last_stream:  # the buffers may be in use there
                stream.wait_stream(self.last_stream)
            self.last_stream = stream
        size = self.rows, shape.kv_heads, 1, shape.head_dim
        rooms = [layer.reserve(size, plan.dtype, plan.device, AHEAD) for layer in cache.layers]
        self.attention.prepare(request.batch, rooms)
        self.routes.prepare(request)
        self.x.copy_(x)
        if self.graph is not None:
            self.graph.replay()
        else:
            self._launch()  # this also compiles the kernels, which cannot be done during a capture
            if self.on_gpu:
                self._capture()
        for layer in cache.layers:
            layer.advance(1)
        return Result(self.h.clone(), self.routes.decisions(request), work=_if_any if self.few else _all_products)

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(_streams(self.plan.device)[0]):
            linear(torch.zeros_like(self.h), self.plan.attention[0].key)  # makes cuBLAS's workspace for this stream
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(_streams(self.plan.device)[1])
            finally:
                graph.capture_end()
        self.graph = graph

    def _launch(self, side: torch.cuda.Stream | None = None) -> None:
        plan, routes, update = self.plan, self.routes, None
        routers = {(unit.layer, unit.attends): unit for unit in plan.routing} if self.routed else {}
        for layer, parts in enumerate(zip(plan.attention, plan.mlp, strict=True)):
            for part in parts:
                unit = routers.get((layer, isinstance(part, Attention)))
                routing, route = (None, None) if unit is None else (plan.routing[unit], routes.rows[unit])
                router, bypass = (None, None) if routing is None else (routing.router, routing.bypass)
                z = self.z if bypass else None
                enter(plan, routes, self.x, update, part.norm, self.h, z, router, route, self.overlap)
                keep = None if route is None else routes.keep
                if self.few:
                    values = self._by_vectors(layer, part, bypass, keep, route or 0)
                else:
                    with self._bypassing(bypass, route or 0, side):
                        values = self._by_matrices(layer, part, keep, route or 0)
                update = Update(values, part.after, route, self.bypassed if bypass else None)
        enter(plan, routes, self.x, update, plan.final_norm, self.h, overlap=self.overlap)

    def _by_vectors(
        self, layer: int, part: Attention | Mlp, bypass: Bypass | None, keep: Tensor | None, route: int
    ) -> Tensor:
        """Each of the unit's two launches takes one half of the bypass along."""
        down = bypass and self._product(self.z, bypass[0])
        up = Product(down.out, bypass[1], self.bypassed) if bypass and down else None
        if isinstance(part, Mlp):
            inner = self._product(self.h, part.gate)
            vectors(inner, down, keep, route, self.overlap, activation=part.activation, up=part.up)
            last = self._product(inner.out, part.down)
        else:
            q, k, v = (self._product(self.h, matrix) for matrix in (part.query, part.key, part.value))
            vectors(q, down, keep, route, self.overlap, key_value=(k, v))
            last = self._product(self.attention(layer, part, (q.out, k.out, v.out), keep, route), part.output)
        vectors(last, up, keep, route, self.overlap)
        return last.out

    def _by_matrices(self, layer: int, part: Attention | Mlp, keep: Tensor | None, route: int) -> Tensor:
        if isinstance(part, Mlp):
            return feed_forward(self.h, part)
        qkv = [linear(self.h, matrix) for matrix in (part.query, part.key, part.value)]
        return linear(self.attention(layer, part, qkv, keep, route), part.output)

    @contextmanager
    def _bypassing(self, bypass: Bypass | None, route: int, side: torch.cuda.Stream | None) -> Iterator[None]:
        """The bypass is too small to fill the GPU, so in a graph it runs beside its unit."""
        if bypass is None:
            yield
            return
        middle = self._empty(bypass[0].outputs)
        if side is not None:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            narrow_product(self.z, bypass[0], middle, self.rows, self.routes.keep, route)
            narrow_product(middle, bypass[1], self.bypassed, self.rows, self.routes.keep, route)
        yield
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)

    def _product(self, x: Tensor, matrix: Matrix) -> Product:
        return Product(x, matrix, self._empty(matrix.outputs))

    def _empty(self, width: int) -> Tensor:
        return torch.empty(self.rows, width, dtype=self.plan.dtype, device=self.plan.device)


def _if_any(keep: Tensor) -> Work:
    return Work(keep.any().expand_as(keep), keep, (~keep).any().expand_as(keep))


def _all_products(keep: Tensor) -> Work:
    return _if_any(keep)._replace(products=torch.ones_like(keep))
