"""Presets, refusals and the budget table."""

import pytest
import tiny
import torch
from cases import each_preset, single

from hf_mod import MoDConfig, MoDError, MoDForCausalLM
from hf_mod.model.families import FAMILIES


def config(**options):
    return MoDConfig(text_config=tiny.backbone_config(), **options)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("retrofit", (["attention", "mlp"], [0, 1, 2, 3], "threshold", "none", 7, True, 0.75, None)),
        ("paper", (["block"], [1, 3], "topk", "sigmoid", 0, False, None, 0.125)),
    ],
)
def test_presets(preset, expected):
    fields = ["units", "routed_layers", "selection", "gate", "bypass_rank", "keep_kv", "budget", "capacity"]
    assert tuple(getattr(config(preset=preset), name) for name in fields) == expected


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"preset": "fast"}, "retrofit, paper"),
        ({"units": ["block", "mlp"]}, '"experts" alone'),
        ({"units": []}, "units must be"),
        ({"units": "mlp", "keep_kv": False}, "needs routed attention"),
        ({"causal": "predictor"}, "causal already"),
        ({"capacity": 0.5}, "needs top-k"),
        ({"preset": "paper", "capacity": 0}, "capacity must be"),
        ({"preset": "paper", "capacity": 1.5}, "capacity must be"),
        ({"selection": "random"}, 'selection must be threshold or topk, not "random"'),
        ({"gate": "tanh"}, 'gate must be none, sigmoid, raw or softmax, not "tanh"'),
        ({"routed_layers": []}, "from 0 to 3"),
        ({"routed_layers": [4]}, "from 0 to 3"),
        ({"routed_layers": [1, 1]}, "each once"),
        ({"bypass_rank": -1}, "from 0 to 32"),
        ({"bypass_rank": 33}, "from 0 to 32"),
        ({"budget": 75}, "at most 1"),
        ({"routed_layers": [1], "budget": 0.5}, "lower than this model can reach"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused_with_the_reason(options, reason):
    with pytest.raises(MoDError, match=reason):
        config(**options)


def test_other_backbones_are_refused():
    with pytest.raises(MoDError, match=", ".join(FAMILIES)):
        MoDConfig(text_config={"model_type": "bert"})
    with pytest.raises(MoDError, match="decoder-only"):
        MoDConfig(text_config=tiny.backbone_config("gpt2", add_cross_attention=True))


@pytest.mark.parametrize("budget", [0, -0.5, 1.01, 0.01, float("nan"), "0.5", True, None])
def test_a_refused_budget_changes_nothing(budget):
    model = tiny.routed()
    with pytest.raises(MoDError, match=r"[Bb]udget"):
        model.set_budget(budget)
    assert model.config.budget == 0.75


def test_an_uncalibrated_model_runs_only_at_budget_one():
    model, ids = tiny.routed(budget=1.0, budgets=[1.0]), tiny.token_ids(1, 6)
    assert model(ids, output_routing=True).routing.budget == 1
    with pytest.raises(MoDError, match="without calibration"):
        model.set_budget(0.75)
    with pytest.raises(MoDError, match="without calibration"):
        model(ids, budget=0.75)


def test_no_budget_takes_a_topk_model_back_to_its_capacity():
    model, ids = tiny.routed(preset="paper"), tiny.token_ids(1, 12)
    before = model(ids).logits
    model.set_budget(0.9)
    assert not torch.equal(model(ids).logits, before)
    model.set_budget(None)
    assert torch.equal(model(ids).logits, before)


@each_preset
@pytest.mark.parametrize("budget", [0.6, 0.67, 0.85])
@torch.no_grad()
def test_capacities_spend_the_budget_at_its_context(preset, budget):
    model = single(preset=preset)
    report = model(tiny.token_ids(1, 512), budget=budget, routing="topk", output_routing=True)
    assert report.routing.budget == pytest.approx(budget, abs=0.01)


def test_the_table_gives_its_rows_and_interpolates_between_them():
    model = tiny.routed()
    table, budgets = model.model.budget_table, model.config.budgets
    table.thresholds.add_(0.05 * torch.randn(table.thresholds.shape, generator=torch.Generator().manual_seed(0)))
    for row in (1, 2):
        expected = torch.stack([table.capacities[row], table.thresholds[row]], 1)
        torch.testing.assert_close(torch.tensor(table(model.config, budgets[row])), expected)
    capacities, thresholds = torch.tensor(table(model.config, (budgets[1] + budgets[2]) / 2)).T
    torch.testing.assert_close(capacities, table.capacities[1:3].mean(0))
    torch.testing.assert_close(thresholds, table.thresholds[1:3].mean(0), atol=0.05, rtol=0)


def test_a_unit_that_would_skip_almost_nothing_runs_without_its_router():
    model = tiny.routed()
    model.model.budget_table.capacities[:, 0] = 0.98
    report = model(tiny.token_ids(1, 20), output_routing=True).routing
    assert report.decisions[0].all()
    assert report.scores[0].isnan().all()
    assert report.scores[1:].isfinite().all()


def test_fresh_routers_are_random_and_fresh_bypasses_add_nothing():
    for route in MoDForCausalLM(config()).model.routes.values():
        assert 0.3 < route.router.weight.norm() < 2
        assert not route.bypass(torch.ones(1, tiny.WIDTH)).any()
