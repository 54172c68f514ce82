"""The named ways into a pass: single units, moved thresholds, replayed decisions, traces and the choice of engine."""

import pytest
import tiny
import torch
from cases import PRESETS, build, close, each_pair, each_preset, mask_of
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.model.trace import Trace

IDS, MASK = tiny.token_ids(2, 12), mask_of("x" * 12, "..." + "x" * 9)
REAL = MASK.bool()


def decode(model, **options):
    return model.model.decode(model.model.batch(IDS, MASK), use_cache=False, output_routing=True, **options)


@pytest.mark.parametrize(
    ("name", "preset", "budget"),
    [
        ("llama", "retrofit", 0.75),
        ("llama", "paper", 1.0),
        ("gpt2", "paper", 0.8),
        ("gemma3_text", "retrofit", 0.6),
        ("mixtral", "paper+no-ops", 0.8),
    ],
)
@torch.no_grad()
def test_the_units_one_at_a_time_are_the_whole_pass(name, preset, budget):
    model = build(name, preset, budget=budget)
    decoder, whole = model.model, model(IDS, MASK, output_routing=True)
    batch, settings = decoder.batch(IDS, MASK), decoder.settings(budget)
    x, decisions = decoder.embed(batch), dict(zip(whole.routing.units, whole.routing.shares, strict=True))
    for unit in decoder.units(settings):
        given, before = x, x.clone()
        x, decision = decoder.run_unit(unit, given, batch, settings.get(unit))
        assert torch.equal(given, before)
        assert (decision is None) == (unit not in settings)
        if decision is not None:
            close(decision.keep.view(len(x), -1).double().mean(1), decisions[unit.name][REAL])
    close(model.head(decoder.final_norm(x)), whole.logits[REAL])
    assert whole.routing.decisions[:, REAL].all() == (budget == 1)


@pytest.mark.parametrize(("name", "preset"), [("llama", "retrofit"), ("gpt2", "paper"), ("olmoe", "paper+no-ops")])
@torch.no_grad()
def test_offsets_act_as_moved_thresholds_for_one_pass(name, preset):
    model = build(name, preset)
    table, before = model.model.budget_table, decode(model)
    offsets = torch.linspace(0.8, -0.8, len(model.model.routes), dtype=torch.float64)
    moved = decode(model, threshold_offsets=offsets)
    assert moved.routing.shares[0].sum() < before.routing.shares[0].sum()
    assert torch.equal(decode(model).last_hidden_state, before.last_hidden_state)
    table.thresholds += offsets
    expected = decode(model)
    assert torch.equal(moved.routing.shares, expected.routing.shares)
    close(moved.last_hidden_state, expected.last_hidden_state)


def test_an_offset_gets_the_opposite_of_its_routers_bias_gradient():
    model = build().train()
    offsets = torch.zeros(len(model.model.routes), dtype=torch.float64, requires_grad=True)
    output = decode(model, threshold_offsets=offsets)
    (output.last_hidden_state.square().mean() + output.routing_loss.mean()).backward()
    assert offsets.grad.abs().min() > 1e-4
    close(offsets.grad, -torch.cat([route.router.bias.grad for route in model.model.routes.values()]))


@each_pair(name=["llama", "gpt2"], preset=PRESETS, hold_budget=[False, True])
@torch.no_grad()
def test_replayed_decisions_overrule_the_routers(name, preset, hold_budget):
    model = build(name, preset)
    expected = decode(model)
    model.model.budget_table.thresholds += 1
    model.config.hold_budget = hold_budget
    assert not torch.equal(decode(model).routing.decisions, expected.routing.decisions)
    replayed = decode(model, replay=expected.routing.decisions)
    assert torch.equal(replayed.routing.decisions, expected.routing.decisions)
    assert torch.equal(replayed.routing.flops, expected.routing.flops)
    close(replayed.last_hidden_state, expected.last_hidden_state)


@each_preset
@torch.no_grad()
def test_a_cache_can_replay_a_topk_pass(preset):
    model, cache = build(preset=preset), None
    whole = model(IDS, MASK, routing="topk", output_routing=True)
    assert not torch.allclose(model(IDS, MASK).logits, whole.logits, atol=1e-2)
    for start, end in [(0, 9), (9, 10), (10, 12)]:
        step = model(IDS[:, start:end], MASK[:, :end], cache=cache, replay=whole.routing.decisions[..., start:end])
        cache = step.cache
        close(step.logits, whole.logits[:, start:end])


@each_preset
@torch.no_grad()
def test_a_trace_of_generate_has_the_report_of_each_pass(preset):
    """The reports are made at the end, when the cache has long moved on."""
    model, trace = build(preset=preset), Trace()
    text = model.generate(IDS, attention_mask=MASK, max_new_tokens=5, eos_token_id=None, trace=trace, logits_to_keep=0)
    whole = model(text[:, :-1], torch.cat([MASK, MASK[:, -4:]], 1), output_routing=True).routing
    reports = trace.reports()
    assert [report.flops.shape[1] for report in reports] == [12, 1, 1, 1, 1]
    assert trace.engine == "torch"
    for field in ("decisions", "flops", "dense_flops"):
        assert torch.equal(torch.cat([getattr(report, field) for report in reports], -1), getattr(whole, field))


@torch.no_grad()
def test_a_trace_leaves_out_the_draft_models_passes():
    target, draft, trace, calls = build(), build(preset="paper"), Trace(), []
    for model in (target, draft):
        model.register_forward_pre_hook(lambda module, _: calls.append(module))
    target.generate(IDS[:1], max_new_tokens=6, eos_token_id=None, assistant_model=draft, trace=trace)
    assert draft in calls
    assert [report.units for report in trace.reports()] == [tuple(target.model.routes)] * calls.count(target)


def test_an_unknown_engine_is_refused_wherever_it_is_named(tmp_path):
    model = build()
    model.save_pretrained(tmp_path)
    for call in (
        lambda: model.set_engine("fast"),
        lambda: model(IDS, engine="fast"),
        lambda: model.generate(IDS, max_new_tokens=1, engine="fast"),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, engine="fast"),
    ):
        with pytest.raises(MoDError, match='engine must be auto, torch, cpu or cuda, not "fast"'):
            call()
    assert model.model.engine == "auto"
