"""One forward pass: from its options to a request, and from an engine's result to the output."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from .batch import Batch
from .budgets import Setting
from .cache import RaggedLayer, prepare_cache
from .choice import choose
from .engine import Engine, Request
from .errors import MoDError
from .flops import Unit
from .holding import Hold
from .losses import balancing_loss, budget_loss, membership_loss
from .outputs import MoDModelOutput
from .report import RoutingReport, make_report
from .selection import Decision, wants_topk
from .trace import Pass, Trace


def make_request(
    decoder: Any,
    batch: Batch,
    cache: Cache | None,
    use_cache: bool | None = None,
    budget: float | None = None,
    routing: str | None = None,
    threshold_offsets: Tensor | None = None,
    replay: Tensor | None = None,
    output_hidden_states: bool | None = None,
    output_attentions: bool | None = None,
    output_router_logits: bool | None = None,
    **unused: Any,
) -> Request:
    """Takes the options of `forward`, and two more.

    Args:
        threshold_offsets: [units], added to the budget's thresholds. A gradient reaches them.
        replay: The `decisions` of a routing report, to follow in place of the routers' own.
    """
    config = decoder.config
    if output_attentions:
        raise MoDError("A routed model has no full attention maps. Use output_routing=True to see what ran.")
    learning = decoder.training and cache is None
    topk = wants_topk(routing, learning and config.selection == "topk")
    if topk and cache is not None:
        raise MoDError("Top-k routing looks at later tokens, so it cannot decode with a cache.")
    if topk and config.units == ["experts"]:
        raise MoDError("With no-op experts each token picks for itself, so there is no top-k over a sequence.")
    budget = config.budget if budget is None else budget
    config.check_budget(budget)
    causal = not (learning or topk)
    if cache is None and causal and (config.use_cache if use_cache is None else use_cache):
        cache = prepare_cache(config, None)

    settings = decoder.settings(budget, topk, decoding=batch.length == 1 and batch.past > 0)
    if threshold_offsets is not None:
        offsets = dict(zip(decoder.costs.units, threshold_offsets, strict=True))
        settings = {unit: Setting(own.capacity, own.threshold + offsets[unit]) for unit, own in settings.items()}
    request = Request(batch, decoder.units(settings), settings, cache, budget, topk=topk, learning=learning)
    request.masked = learning and not topk and config.selection == "threshold"
    request.wants_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
    if output_router_logits is None:
        output_router_logits = getattr(config.text_config, "output_router_logits", False)
    request.wants_router_logits = bool(output_router_logits)
    if replay is not None:
        request.replay = {unit: batch.flatten(ran) for unit, ran in zip(decoder.costs.units, replay, strict=True)}
    elif config.hold_budget and settings and causal:
        request.hold = Hold(decoder.costs, settings, config.target_budget(budget), batch, cache)
    return request


def run_pass(
    decoder: Any,
    request: Request,
    output_routing: bool | None = None,
    engine: str | None = None,
    trace: Trace | None = None,
    **unused: Any,
) -> tuple[MoDModelOutput, Engine]:
    """The output, with `routing_loss` for each token, and the engine that made it."""
    batch, cache = request.batch, request.cache
    chosen, fallback = choose(engine or decoder.engine, decoder, request)
    result = chosen.run(decoder, request)
    if request.hold is not None:
        request.hold.close()
    stores = () if cache is None or decoder.config.keep_kv else cache.layers
    entries: Any = {index: store.entries for index, store in enumerate(stores) if isinstance(store, RaggedLayer)}
    decisions, work = result.decisions, result.work

    def report() -> RoutingReport:
        return make_report(decoder.costs, decoder.stock_layers(), batch, decisions(), entries, chosen.name, work)

    if trace is not None:
        trace.passes.append(Pass(chosen.name, fallback, report))
    hidden, logits = batch.unflatten(result.hidden), result.router_logits
    routing = report() if output_routing or request.masked else None
    output = MoDModelOutput(
        last_hidden_state=hidden,
        cache=cache,
        hidden_states=(*result.states, hidden) if request.wants_states else None,
        routing_loss=_routing_loss(decoder, request, decisions(), routing) if request.learning else None,
        routing=routing if output_routing else None,
        aux_loss=balancing_loss(decoder.backbone, logits) if logits else None,
        router_logits=tuple(logits) if logits and request.wants_router_logits else None,
    )
    return output, chosen


def _routing_loss(
    decoder: Any, request: Request, decisions: dict[Unit, Decision], report: RoutingReport | None
) -> Tensor:
    batch, config, taught = request.batch, decoder.config, decisions
    if decisions and request.topk and not config.random_routing:
        loss = membership_loss(decisions.values(), batch)
    elif decisions and report is not None and config.selection == "threshold":
        loss = budget_loss(report, batch, config.target_budget(request.budget)).float()
    else:
        loss, taught = torch.zeros_like(batch.order, dtype=torch.float32), {}
    # DDP waits for a gradient from every parameter, also from a unit that is dense at this budget.
    idle = (decoder.routes[unit.name] for unit in decoder.costs.units if unit not in taught)
    nothing = sum(0 * p.flatten()[0].to(loss.device) for r in idle for p in r.parameters() if p.requires_grad)
    return config.routing_loss_weight * loss + nothing
