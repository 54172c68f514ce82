"""The lean decode step: one new token of one sequence, on a CPU.

It computes what `units` does. But at one token, making views and allocating outputs costs as much as a third of the
arithmetic, so here every product is bound beforehand to views of the weights and to a few fixed vectors.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .attention import rotary_of, rotate
from .batch import Batch
from .budgets import Setting
from .cache import GrowingLayer, RaggedLayer
from .flops import Unit
from .holding import Hold
from .products import bind, is_stock, may_tune, plain_weights
from .routers import Affine, Bypass, Route, full_precision
from .selection import random_scores
from .stock import StockLayer
from .units import Stage
from .watch import Watch

Action = Callable[[], Any]


class _NotPlainError(Exception):
    """A module does something that only calling it would reproduce."""


class _Vectors:
    def __init__(self, layer: StockLayer, dtype: torch.dtype, rank: int) -> None:
        shape, wide = layer.shape, full_precision(dtype)
        self.x, self.h, self.update = (torch.zeros(shape.width, dtype=dtype) for _ in range(3))
        self.z, self.stand_in, self.low = (torch.zeros(size, dtype=wide) for size in (shape.width, shape.width, rank))
        heads = shape.heads, shape.kv_heads, shape.kv_heads
        self.qkv = torch.zeros(sum(heads), shape.head_dim, dtype=dtype)
        self.q, self.k, self.v = self.qkv.split(heads)
        self.qk = self.qkv[: shape.heads + shape.kv_heads]
        self.turned = torch.zeros_like(self.qk)  # after RoPE
        self.queries = self.turned[: shape.heads].view(1, shape.kv_heads, -1, shape.head_dim)  # grouped by their K/V
        self.key, self.value = self.turned[None, shape.heads :, None], self.v[None, :, None]
        self.mixed = torch.zeros_like(self.queries)
        self.inner = torch.zeros((2 if layer.family.gated else 1) * shape.mlp_width, dtype=dtype)
        self.halves = self.inner.split(shape.mlp_width)
        self.hidden = torch.zeros(shape.mlp_width, dtype=dtype)


def _product(model: list[Tensor], module: nn.Module, x: Tensor, y: Tensor, outputs: slice = slice(None)) -> Action:
    """`y = module(x)[outputs]`. `model` is all of the plain weights."""
    if hasattr(module, "bind_vectors"):
        return module.bind_vectors(x.flatten(), y.flatten(), outputs)  # type: ignore[operator]
    if (weights := plain_weights(module)) is None or weights[0].dtype != x.dtype or not weights[0].is_cpu:
        raise _NotPlainError
    weight, bias = weights
    alike = (other[outputs] for other in model if other.shape == weight.shape and other.stride() == weight.stride())
    bias = None if bias is None else bias.detach()[outputs]
    return bind(weight.detach()[outputs], bias, x.flatten(), y.flatten(), alike)


class _Layer:
    """A layer's two halves. Each reads the normalised stream `z` and adds to the stream `x`."""

    def __init__(self, layer: StockLayer, vectors: _Vectors, product: Callable[..., Action]) -> None:
        family, attention, mlp, v = layer.family, layer.attention, layer.module.get_submodule("mlp"), vectors
        self.layer, self.vectors = layer, vectors
        if attention.config._attn_implementation != "sdpa" or not (layer.plain_mlp or layer.sparse):
            raise _NotPlainError
        self.scale_for_attention, self.scale_for_mlp = (
            self._scaling(family.attention_norm),
            self._scaling(family.mlp_norm),
        )
        qkv = [getattr(attention, name) for name in family.qkv]
        if len(qkv) == 3:
            self.query, self.key_value = (
                product(qkv[0], v.h, v.q),
                [product(qkv[1], v.h, v.k), product(qkv[2], v.h, v.v)],
            )
            self.whole = [self.query, *self.key_value]
        else:
            self.key_value = [product(qkv[0], v.h, v.qkv[len(v.q) :], slice(v.q.numel(), None))]
            self.whole = [product(qkv[0], v.h, v.qkv)]
        self.output = product(getattr(attention, family.output), v.mixed, v.update)
        if not layer.sparse:  # experts change with the token, so nothing can be bound to them
            parts = zip(family.mlp_in, v.halves if len(family.mlp_in) == 2 else [v.inner], strict=True)
            self.widen = [product(getattr(mlp, name), v.h, part) for name, part in parts]
            self.narrow = product(getattr(mlp, family.mlp_out), v.hidden, v.update)
            self.activation = layer.activation(in_place=True)
        self.after_attention, self.after_mlp = self._after(family.after_attention), self._after(family.after_mlp)

    def _scaling(self, name: str) -> Action:
        norm, z, h = getattr(self.layer.module, name), self.vectors.z, self.vectors.h
        if not is_stock(norm):
            raise _NotPlainError
        weight, kind = norm.weight.detach(), self.layer.family.norm
        if kind == "rms":
            return lambda: torch.mul(z, weight, out=h)
        offset = norm.bias.detach() if kind == "layer" else z
        return lambda: torch.addcmul(offset, z, weight, out=h)

    def _after(self, path: str | None) -> nn.Module | None:
        module = None if path is None else self.layer.module.get_submodule(path)
        return None if type(module) is nn.Dropout else module

    def normalise(self) -> None:
        x, z = self.vectors.x, self.vectors.z
        wide = x if x.dtype == z.dtype else z.copy_(x)
        if self.layer.family.norm == "layer":
            z.copy_(torch.layer_norm(wide, wide.shape, eps=self.layer.epsilon))
        else:
            torch.mul(wide, (wide.dot(wide).item() / self.layer.shape.width + self.layer.epsilon) ** -0.5, out=z)

    def store(self, cache: GrowingLayer, rotation: Tensor | None, asking: bool) -> None:
        v, family = self.vectors, self.layer.family
        self.scale_for_attention()
        for product in self.whole if asking else self.key_value:
            product()
        if family.qk_norm or family.clip_qkv:
            for heads, norm in ((v.k, "k_norm"), (v.v, None), (v.q, "q_norm"))[: 2 + asking]:
                heads.copy_(self.layer.condition(heads[None], norm)[0])
        if rotation is None:
            v.turned.copy_(v.qk)
        else:
            torch.mm(v.qk, rotation, out=v.turned)
        if isinstance(cache, RaggedLayer):
            cache.append_one(v.key, v.value)
        else:
            cache.update(v.key, v.value)

    def attend(self, cache: GrowingLayer) -> None:
        v, keys, values, window = self.vectors, cache.keys, cache.values, self.layer.window
        if window is not None and window < cache.get_seq_length():
            seen = cache.stored_among_last(window) if isinstance(cache, RaggedLayer) else window
            keys, values = keys[:, :, -seen:], values[:, :, -seen:]
        v.mixed.copy_(F.scaled_dot_product_attention(v.queries, keys, values, scale=self.layer.attention.scaling))
        self.output()
        v.x.add_(v.update if self.after_attention is None else self.after_attention(v.update))

    def mlp(self) -> None:
        v = self.vectors
        if self.layer.sparse:
            v.x.add_(self.layer.mlp(v.x[None], v.z[None])[0])
            return
        self.scale_for_mlp()
        for product in self.widen:
            product()
        if len(v.halves) == 2:
            torch.mul(self.activation(v.halves[0]), v.halves[1], out=v.hidden)
        else:
            v.hidden.copy_(self.activation(v.inner))
        self.narrow()
        v.x.add_(v.update if self.after_mlp is None else self.after_mlp(v.update))


class _Route:
    def __init__(self, route: Route, vectors: _Vectors, routes: Iterable[Any]) -> None:
        if type(route) is not Route or type(route.bypass) not in (Bypass, type(None)):
            raise _NotPlainError
        self.vectors, self.module = vectors, route
        self.router = self._weights(route.router)
        self.bypass: list[Action] = []
        if route.bypass is not None:
            for name, x, y in (("down", vectors.z, vectors.low), ("up", vectors.low, vectors.stand_in)):
                bias, weight = self._weights(getattr(route.bypass, name))
                alike = (getattr(other.bypass, name).weight.detach() for other in routes if type(other) is Route)
                self.bypass.append(bind(weight, bias, x, y, alike))

    def _weights(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        if type(layer) is not Affine or layer.weight.dtype != self.vectors.z.dtype:
            raise _NotPlainError
        return layer.bias.detach(), layer.weight.detach()

    def score(self) -> Tensor:
        return torch.addmv(*self.router, self.vectors.z)

    def causal_score(self, batch: Batch) -> float:
        predictor, seed = self.module.predictor, self.module.random_seed
        if seed is not None:
            return random_scores(seed, batch).item()
        return (self.score() if predictor is None else predictor(self.vectors.z)).item()

    def stand_in(self) -> None:
        if self.bypass:
            for product in self.bypass:
                product()
            self.vectors.x.add_(self.vectors.stand_in)


class Step:
    def __init__(self, decoder: Any, dtype: torch.dtype) -> None:
        layers = decoder._layers()
        self.vectors = _Vectors(layers[0], dtype, decoder.config.bypass_rank)
        plain = filter(None, (plain_weights(module) for layer in layers for module in layer.module.modules()))
        product = partial(_product, [weight.detach() for weight, _ in plain if weight.is_cpu and weight.dtype == dtype])
        self.layers = [_Layer(layer, self.vectors, product) for layer in layers]
        self.routes = {
            unit: _Route(decoder.routes[unit.name], self.vectors, decoder.routes.values())
            for unit in decoder.costs.units
        }
        self.identity = torch.eye(layers[0].shape.head_dim, dtype=dtype)[:, None]
        self.config = decoder.config

    def __call__(
        self, x: Tensor, batch: Batch, cache: Cache, units: Any, settings: dict[Unit, Setting], hold: Hold | None
    ) -> Tensor:
        """The stream after the last layer, [1, width]."""
        stream = self.vectors.x.copy_(x[0])
        rotations = {id(angles): rotate(self.identity, *angles)[:, 0] for angles in batch.rotary.values()}
        for unit in units:
            layer, store, setting = self.layers[unit.layer], cache.layers[unit.layer], settings.get(unit)
            if unit.kind == "experts" and setting is not None:
                stage = Stage(self.config, layer.layer, unit.kind, batch, in_place=True)
                stage.routed(stream[None], self.routes[unit].module, setting)
                continue
            layer.normalise()
            runs = True
            if setting is not None:
                margin = self.routes[unit].causal_score(batch) - setting.threshold
                runs = margin > 0 if hold is None else hold.choose(unit, [margin])[0]
            if unit.attends:
                if runs or self.config.keep_kv:
                    layer.store(store, rotations.get(id(rotary_of(layer.layer, batch))), runs)
                else:
                    store.append_one(None, None)
            if not runs:
                self.routes[unit].stand_in()
                continue
            gated = self.config.gate != "none" and setting is not None
            if gated:
                before, score = stream.clone(), self.routes[unit].score()
                gate = (score if self.config.gate == "raw" else score.sigmoid()).item()
            if unit.attends:
                layer.attend(store)
            if unit.kind == "block":
                layer.normalise()
            if unit.kind != "attention":
                layer.mlp()
            if gated:
                stream.lerp_(before, 1 - gate)
        if hold is not None:
            hold.close()
        return stream[None].clone()


class _Prepared(threading.local):
    """Each thread has its own vectors. They are kept beside the model, so that it copies and pickles as any other."""

    def __init__(self) -> None:
        self.steps: WeakKeyDictionary[nn.Module, tuple[Watch, Any, Step | None]] = WeakKeyDictionary()


_prepared = _Prepared()


def forget(decoder: nn.Module) -> None:
    """Let go of the views, which would keep weights alive that have been moved or cast."""
    _prepared.steps.pop(decoder, None)


def lean_step(decoder: Any, x: Tensor, batch: Batch) -> Step | None:
    """The step for this decoder, if it can do this pass: otherwise the plain modules do."""
    if batch.rows != 1 or batch.length != 1 or not batch.past or batch.padded or batch.start is not None:
        return None
    if torch.is_grad_enabled() or not may_tune(x):
        return None
    roots = [getattr(decoder.backbone, decoder.family.layers), decoder.routes]
    conditions = x.dtype, torch.get_num_threads(), decoder.backbone.config._attn_implementation
    watch, made_for, step = _prepared.steps.get(decoder, (None, None, None))
    if watch is None or watch.changed(roots):
        watch, made_for = Watch(roots), None
        _prepared.steps[decoder] = watch, None, None
    if watch.intercepted():
        return None
    if made_for != conditions:
        try:
            with torch.inference_mode(False), torch.no_grad():
                step = Step(decoder, x.dtype)
        except _NotPlainError:
            step = None
        _prepared.steps[decoder] = watch, conditions, step
    return step
