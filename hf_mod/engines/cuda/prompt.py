"""A pass over any batch, launch by launch."""

import torch
from torch import Tensor

from hf_mod.engines.cuda.products import feed_forward, linear, narrow_product
from hf_mod.engines.cuda.prompt_attention import PromptAttention
from hf_mod.engines.cuda.routes import Routes
from hf_mod.engines.cuda.stream import Update, enter, gather
from hf_mod.engines.plan import Attention, Mlp, Plan
from hf_mod.model.engine import Request, Result
from hf_mod.model.flops import Unit
from hf_mod.model.report import Work


class Prompt:
    """If it `gathers`, a routed unit runs on its own tokens, and the host reads their number. Otherwise the unit and
    its bypass both run on every token, the next launch selects, and the host reads nothing."""

    def __init__(self, plan: Plan, request: Request, x: Tensor, gate: str, gathers: bool) -> None:
        self.plan, self.request, self.gathers, self.tokens = plan, request, gathers, len(x)
        self.x = x.to(plan.dtype, copy=True, memory_format=torch.contiguous_format)
        self.h, self.z, self.bypassed = (torch.empty_like(self.x) for _ in range(3))
        self.routes, self.attention = Routes(plan, len(x), gate), PromptAttention(plan, request.batch)

    def run(self) -> Result:
        plan, request, update = self.plan, self.request, None
        self.routes.prepare(request)
        for unit in request.units:
            part = plan.attention[unit.layer] if unit.attends else plan.mlp[unit.layer]
            if unit not in request.settings:
                enter(plan, self.routes, self.x, update, part.norm, self.h)
                update = Update(self._everyone(unit, part), part.after)
            else:
                update = (self._gathered if self.gathers else self._selected)(unit, part, update)
        if request.stream is None:
            enter(plan, self.routes, self.x, update, plan.final_norm, self.h)
        else:
            enter(plan, self.routes, self.x, update)
        hidden = self.h if request.stream is None else self.x
        return Result(hidden, self.routes.decisions(request), work=None if self.gathers else _all_of_it)

    def _everyone(self, unit: Unit, part: Attention | Mlp) -> Tensor:
        if isinstance(part, Mlp):
            return feed_forward(self.h, part)
        qkv = linear(self.h, part.query), linear(self.h, part.key), linear(self.h, part.value)
        return linear(self.attention(part, qkv, self._room(unit.layer)), part.output)

    def _selected(self, unit: Unit, part: Attention | Mlp, update: Update | None) -> Update:
        routing, route = self.plan.routing[unit], self.routes.rows[unit]
        z = self.z if routing.bypass else None
        enter(self.plan, self.routes, self.x, update, part.norm, self.h, z, routing.router, route)
        return Update(self._everyone(unit, part), part.after, route, self._bypass(unit, self.tokens))

    def _gathered(self, unit: Unit, part: Attention | Mlp, update: Update | None) -> Update:
        plan, routes, h = self.plan, self.routes, self.h
        routing, route = plan.routing[unit], routes.rows[unit]
        enter(plan, routes, self.x, update, router=routing.router, route=route)
        ranks = routes.keep[route].cumsum(0, dtype=torch.int32)
        arriving = _Count(ranks)  # all that does not depend on it is queued meanwhile
        index = torch.empty(self.tokens, dtype=torch.int64, device=plan.device)
        gather(
            plan, routes, route, ranks, self.x, part.norm, h, self.z if routing.bypass else None, index, unit.attends
        )
        if isinstance(part, Mlp):
            count = arriving.read()
            values = feed_forward(h[:count], part) if count else h
        else:
            k, v, room = linear(h, part.key), linear(h, part.value), self._room(unit.layer)
            count = arriving.read()
            mixed = self.attention(part, (linear(h[:count], part.query), k, v), room, index, ranks)
            values = linear(mixed, part.output) if count else h
        return Update(values, part.after, route, self._bypass(unit, self.tokens - count), ranks)

    def _bypass(self, unit: Unit, tokens: int) -> Tensor | None:
        if (bypass := self.plan.routing[unit].bypass) is None:
            return None
        if tokens:
            middle = self.x.new_empty(tokens, bypass[0].outputs)
            narrow_product(self.z, bypass[0], middle, tokens, None, 0)
            narrow_product(middle, bypass[1], self.bypassed, tokens, None, 0)
        return self.bypassed

    def _room(self, layer: int) -> tuple[Tensor, Tensor]:
        """Buffers that hold this layer's earlier keys and values, and will take the new ones."""
        batch, cache, shape = self.request.batch, self.request.cache, self.plan.shape
        size = batch.rows, shape.kv_heads, batch.length, shape.head_dim
        if cache is None:
            room = self.x.new_empty(size), self.x.new_empty(size)
        else:
            room = cache.layers[layer].reserve(size, self.plan.dtype, self.plan.device)
            cache.layers[layer].advance(batch.length)
        if batch.cells is not None:  # padding gets no share of attention, but no share of NaN is NaN
            for held in room:
                held.narrow(2, batch.past, batch.length).zero_()
        return room


class _Count:
    """The last of `ranks`, on its way to the host. Reading it does not wait for work that was queued later."""

    def __init__(self, ranks: Tensor) -> None:
        self.copy = ranks[-1].to("cpu", non_blocking=True)
        self.copied = torch.cuda.current_stream().record_event() if ranks.is_cuda else None

    def read(self) -> int:
        if self.copied is not None:
            self.copied.synchronize()
        return int(self.copy)


def _all_of_it(keep: Tensor) -> Work:
    every = torch.ones_like(keep)
    return Work(every, every, every)
