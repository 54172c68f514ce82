"""A forward pass over any batch, launch by launch."""

from functools import partial

import torch
from torch import Tensor

from hf_mod.engines.cuda.attention import PagedAttention
from hf_mod.engines.cuda.gemm import Gemm
from hf_mod.engines.cuda.kv_table import KVTable
from hf_mod.engines.cuda.layer import Selection, run_units
from hf_mod.engines.cuda.pass_kind import is_closed
from hf_mod.engines.cuda.residual import ResidualStream, Scoring, Update
from hf_mod.engines.cuda.routing import BYPASS, NO_UPDATE, PROMPT_BYPASS, RUNS, Routes
from hf_mod.engines.cuda.sorting import Sorted
from hf_mod.engines.plan import Norm, Plan, Routing
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.flops import Unit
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
        self.residual = ResidualStream(plan, x, forward.batch.first.to(torch.int8), gate)
        self.routes = Routes(forward.units, forward.is_routed, len(x), plan.device)
        self.prompt = None if forward.prompt is None else forward.prompt.tokens.to(torch.int8)
        self.ungathered: set[Unit] = set()  # routed units that ran on every token
        self._shared_orders: dict[tuple[bool, bool], Sorted] = {}
        self._orders = {unit: self._known_order(unit) for unit in forward.units}

    def run(self) -> Result:
        forward, residual, table = self.forward, self.residual, KVTable(self.plan, len(self.residual.x))
        table.reserve(forward.batch, forward.cache, [unit.layer for unit in forward.units if unit.attends])
        self.routes.prepare(forward)
        final_norm = self.plan.final_norm if forward.stream is None else None
        run_units(residual, forward.units, self._select, Gemm, PagedAttention(table, forward.batch), final_norm)
        table.commit(forward.batch, forward.cache)
        hidden, decisions = residual.x if final_norm is None else residual.h, self.routes.decisions(forward)
        return Result(hidden, decisions, work=partial(_work, self.ungathered), spared=forward.wanted is not None)

    def _select(self, unit: Unit, norm: Norm, update: Update | None) -> Selection:
        residual, route, order = self.residual, self.routes.get(unit), self._orders[unit]
        bypasses = tuple((action, each.bypass) for action, each in self._routings(unit).items() if each.bypass)
        scoring, z = route and self._scoring(unit, order), bool(bypasses)
        if order is None:
            if route is None:
                residual.advance(update, norm)
                return Selection()
            if not (self.gathers or self._spares(unit)):
                residual.advance(update, norm, scoring, z=z)
                self._take_top_k(unit)
                self.ungathered.add(unit)
                return Selection(route.actions, route.scores, bypasses)
            residual.advance(update, scoring=scoring)  # the scores must be known before the tokens can be sorted
            self._take_top_k(unit)
            order, update, scoring = Sorted(route.actions), None, None
        residual.advance(update, norm, scoring, order, z=z, every_h=unit.attends)
        return Selection(order.actions, route and route.scores, bypasses, order)

    def _routings(self, unit: Unit) -> dict[int, Routing]:
        """The unit's routing weights that are in use, by the action of a token that they let skip."""
        plan, forward, routings = self.plan, self.forward, {}
        if unit in forward.settings:
            routings[BYPASS.value] = plan.routing[unit]
        if forward.prompt is not None and unit in forward.prompt.settings:
            routings[PROMPT_BYPASS.value] = plan.prompt_routing[unit]
        return routings

    def _spares(self, unit: Unit) -> bool:
        return self.forward.wanted is not None and unit.layer == len(self.plan.attention) - 1

    def _spared(self, unit: Unit, actions: Tensor) -> Tensor:
        wanted = self.forward.wanted
        return actions.masked_fill(~wanted, NO_UPDATE.value) if wanted is not None and self._spares(unit) else actions

    def _known_order(self, unit: Unit) -> Sorted | None:
        """The order of a unit that leaves tokens out, if no score can change which."""
        forward, prompt, spares = self.forward, self.forward.prompt, self._spares(unit)
        closed = is_closed(forward, unit)
        if unit in forward.settings or not (closed or (spares and not forward.is_routed(unit))):
            return None
        if (closed, spares) not in self._shared_orders:
            actions = torch.full_like(self.residual.first, RUNS.value)
            if prompt is not None and closed:
                actions.masked_fill_(prompt.tokens & ~forward.batch.first, PROMPT_BYPASS.value)
            self._shared_orders[closed, spares] = Sorted(self._spared(unit, actions))
        return self._shared_orders[closed, spares]

    def _scoring(self, unit: Unit, order: Sorted | None = None) -> Scoring:
        """Tokens that have no router here are scored by the others', against a threshold that lets all through."""
        forward, routings = self.forward, self._routings(unit)
        if order is not None:
            forced = order.actions
        elif forward.replay is None:
            forced = self._spared(unit, self.residual.first)
        else:
            own, prompts = (
                action if action in routings else NO_UPDATE.value for action in (BYPASS.value, PROMPT_BYPASS.value)
            )
            forced = torch.full_like(self.residual.first, own)
            if forward.prompt is not None:
                forced.masked_fill_(forward.prompt.tokens, prompts)
            forced.masked_fill_(forward.replay[unit], RUNS.value)
        routers = [routing.router for routing in routings.values()]
        return Scoring(self.routes[unit], forced, routers[0], None if self.prompt is None else routers[-1], self.prompt)

    def _take_top_k(self, unit: Unit) -> None:
        forward, route = self.forward, self.routes[unit]
        if forward.topk and forward.replay is None:
            best = top_k(route.scores, forward.batch, forward.settings[unit].capacity)
            route.actions.copy_(torch.where(best, RUNS.value, BYPASS.value))


def _work(ungathered: set[Unit], unit: Unit, keep: Tensor) -> Work:
    every = torch.ones_like(keep)
    return Work(every, every, every) if unit in ungathered else Work(keep, keep, ~keep)
