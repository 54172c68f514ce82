"""A pass over any batch, launch by launch."""

from functools import partial

import torch
from torch import Tensor

from hf_mod.engines.cuda.gemm import bypass, feed_forward, linear
from hf_mod.engines.cuda.prefill_attention import PrefillAttention
from hf_mod.engines.cuda.routes import BYPASS, NO_UPDATE, PROMPT_BYPASS, RUNS, Routes
from hf_mod.engines.cuda.sorting import Sorted
from hf_mod.engines.cuda.stream import Scoring, Stream, Update
from hf_mod.engines.plan import Attention, Mlp, Plan, Routing
from hf_mod.model.budgets import NONE_PASS
from hf_mod.model.dynamic_cache import ContiguousLayer
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.flops import Unit
from hf_mod.model.kv_cache import KVLayer, Slots
from hf_mod.model.report import Work
from hf_mod.model.selection import top_k


class Prefill:
    """If it `gathers`, a routed unit runs on its own tokens, and the host reads their number. Otherwise the unit and
    its bypass both run on every token, the next launch selects, and the host reads nothing.

    Where no score has a say in who runs, as in a unit that is closed to the prompt, it always gathers. Such units
    share one order, which is made before the first layer, so the host does not wait for them.
    """

    def __init__(self, plan: Plan, forward: ForwardPass, x: Tensor, gate: str, gathers: bool) -> None:
        self.plan, self.forward, self.gathers = plan, forward, gathers
        x = x.to(plan.dtype if forward.stream is None else x.dtype, copy=True, memory_format=torch.contiguous_format)
        self.stream = Stream(plan, x, forward.batch.first.to(torch.int8), gate)
        self.routes = Routes(filter(forward.is_routed, forward.units), len(x), plan.device)
        self.attention, self.bypassed = PrefillAttention(plan, forward.batch), torch.empty_like(self.stream.h)
        self.prompt = None if forward.prompt is None else forward.prompt.tokens.to(torch.int8)
        self.reserved: list[tuple[KVLayer, Slots]] = []
        self.selected: set[Unit] = set()
        self._known: dict[tuple[bool, bool], Sorted] = {}

    def run(self) -> Result:
        plan, forward, stream, update = self.plan, self.forward, self.stream, None
        self.routes.prepare(forward)
        for unit, order in [(unit, self._known_order(unit)) for unit in forward.units]:
            part = plan.attention[unit.layer] if unit.attends else plan.mlp[unit.layer]
            if order is not None or (unit in self.routes and (self.gathers or self._spares(unit))):
                update = self._gathered(unit, part, update, order)
            elif unit in self.routes:
                update = self._selected(unit, part, update)
            else:
                stream.enter(update, part.norm)
                update = Update(self._everyone(unit, part), part.after)
        stream.enter(update, plan.final_norm if forward.stream is None else None)
        for store, slots in self.reserved:
            store.commit(forward.batch, slots)
        hidden, decisions = stream.h if forward.stream is None else stream.x, self.routes.decisions(forward)
        return Result(hidden, decisions, work=partial(_work, self.selected), spared=forward.wanted is not None)

    def _everyone(self, unit: Unit, part: Attention | Mlp) -> Tensor:
        h = self.stream.h
        if isinstance(part, Mlp):
            return feed_forward(h, part)
        qkv = linear(h, part.query), linear(h, part.key), linear(h, part.value)
        return linear(self.attention(part, qkv, self._room(unit.layer)), part.output)

    def _selected(self, unit: Unit, part: Attention | Mlp, update: Update | None) -> Update:
        route = self.routes[unit]
        self.selected.add(unit)
        self.stream.enter(update, part.norm, self._scoring(unit), z=self._has_bypass(unit))
        self._take_top_k(unit)
        return Update(self._everyone(unit, part), part.after, route.fates, route.scores, self._bypass(unit, None))

    def _gathered(self, unit: Unit, part: Attention | Mlp, update: Update | None, order: Sorted | None) -> Update:
        stream, h, route = self.stream, self.stream.h, self.routes.get(unit)
        scoring = route and self._scoring(unit, order)
        if order is None:
            stream.enter(update, scoring=scoring)
            self._take_top_k(unit)
            order, update, scoring = Sorted(self.routes[unit].fates), None, None
        # All that does not depend on the count is queued first, so the GPU has work while the host reads it.
        stream.enter(update, part.norm, scoring, order, z=self._has_bypass(unit), every_h=unit.attends)
        bypassed = self._bypass(unit, order)
        if isinstance(part, Mlp):
            values = feed_forward(h[: order.count], part) if order.count else h
        else:
            k, v, room = linear(h, part.key), linear(h, part.value), self._room(unit.layer)
            mixed = self.attention(part, (linear(h[: order.count], part.query), k, v), room, order)
            values = linear(mixed, part.output) if order.count else h
        return Update(values, part.after, order.fates, route and route.scores, bypassed, order.ranks)

    def _routings(self, unit: Unit) -> dict[int, Routing]:
        """The unit's routing weights that are in use, by the fate of a token that they let skip."""
        plan, forward, routings = self.plan, self.forward, {}
        if unit in forward.settings:
            routings[BYPASS.value] = plan.routing[unit]
        if forward.prompt is not None and unit in forward.prompt.settings:
            routings[PROMPT_BYPASS.value] = plan.prompt_routing[unit]
        return routings

    def _spares(self, unit: Unit) -> bool:
        return self.forward.wanted is not None and unit.layer == len(self.plan.attention) - 1

    def _spared(self, unit: Unit, fates: Tensor) -> Tensor:
        wanted = self.forward.wanted
        return fates.masked_fill(~wanted, NO_UPDATE.value) if wanted is not None and self._spares(unit) else fates

    def _known_order(self, unit: Unit) -> Sorted | None:
        """The order of a unit that leaves tokens out, if no score can change which."""
        forward, prompt, spares = self.forward, self.forward.prompt, self._spares(unit)
        setting = None if prompt is None else prompt.settings.get(unit)
        closed = setting is not None and setting.threshold >= NONE_PASS and forward.replay is None
        if unit in forward.settings or not (closed or (spares and setting is None)):
            return None
        if (closed, spares) not in self._known:
            fates = torch.full_like(self.stream.first, RUNS.value)
            if prompt is not None and closed:
                fates.masked_fill_(prompt.tokens & ~forward.batch.first, PROMPT_BYPASS.value)
            self._known[closed, spares] = Sorted(self._spared(unit, fates))
        return self._known[closed, spares]

    def _scoring(self, unit: Unit, order: Sorted | None = None) -> Scoring:
        """Tokens that have no router here are scored by the others', against a threshold that lets all through."""
        forward, routings = self.forward, self._routings(unit)
        if order is not None:
            forced = order.fates
        elif forward.replay is None:
            forced = self._spared(unit, self.stream.first)
        else:
            own, prompts = (
                fate if fate in routings else NO_UPDATE.value for fate in (BYPASS.value, PROMPT_BYPASS.value)
            )
            forced = torch.full_like(self.stream.first, own)
            if forward.prompt is not None:
                forced.masked_fill_(forward.prompt.tokens, prompts)
            forced.masked_fill_(forward.replay[unit], RUNS.value)
        routers = [routing.router for routing in routings.values()]
        return Scoring(self.routes[unit], forced, routers[0], None if self.prompt is None else routers[-1], self.prompt)

    def _take_top_k(self, unit: Unit) -> None:
        forward, route = self.forward, self.routes[unit]
        if forward.topk and forward.replay is None:
            best = top_k(route.scores, forward.batch, forward.settings[unit].capacity)
            route.fates.copy_(torch.where(best, RUNS.value, BYPASS.value))

    def _has_bypass(self, unit: Unit) -> bool:
        return any(routing.bypass for routing in self._routings(unit).values())

    def _bypass(self, unit: Unit, order: Sorted | None) -> Tensor | None:
        index = None if order is None else order.index
        for fate, routing in self._routings(unit).items():
            if routing.bypass:
                bypass(self.stream.z, routing.bypass, self.bypassed, self.routes[unit].fates, fate, index)
        return self.bypassed if self._has_bypass(unit) else None

    def _room(self, layer: int) -> tuple[Tensor, Tensor]:
        """Buffers that hold this layer's earlier keys and values, and will take the new ones."""
        batch, cache = self.forward.batch, self.forward.cache
        store = ContiguousLayer() if cache is None else cache.layers[layer]
        slots = store.reserve(batch, self.plan.shape, self.plan.dtype, by_column=True)
        if cache is not None:
            self.reserved.append((store, slots))
        return slots.keys, slots.values


def _work(selected: set[Unit], unit: Unit, keep: Tensor) -> Work:
    every = torch.ones_like(keep)
    return Work(every, every, every) if unit in selected else Work(keep, keep, ~keep)
