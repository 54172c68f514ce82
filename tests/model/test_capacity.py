"""Capacity for each layer and at inference, and the random control."""

import pytest
import tiny
import torch
from cases import build, check_batch, check_cached
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.model.batch import Batch
from hf_mod.model.selection import random_scores

IDS = tiny.token_ids(2, 40)


def kept(model, ids=IDS, **options):
    return model(ids, output_routing=True, **options).routing.decisions.double().mean((1, 2)).tolist()


def test_each_layer_has_the_capacity_in_its_place():
    model = build(preset="paper", routed_layers=[3, 0, 2], capacity=(0.1, 1.0, 0.5))
    assert kept(model.train()) == [1.0, 0.5, 0.1]
    check_batch(model, IDS, topk=True)
    check_cached(model.eval(), IDS[:, :8], [5, 1, 1, 1])


def test_other_budgets_keep_the_layers_in_their_order():
    model = build(preset="paper", capacity=[0.125, 0.5])
    for budget in (0.58, 0.8):
        low, high = kept(model, budget=budget, routing="topk")
        assert low < high
    assert kept(model, budget=model.config.target_budget(None), routing="topk") == [0.125, 0.5]


def test_the_capacity_changes_at_inference_and_is_saved(tmp_path):
    model, ids = tiny.routed(preset="paper", budget=0.9), tiny.token_ids(16, 64)
    model.set_capacity([0.75, 0.125])
    assert kept(model, routing="topk") == [0.75, 0.125]
    high, low = kept(model, ids)
    model.save_pretrained(tmp_path)
    assert kept(AutoModelForCausalLM.from_pretrained(tmp_path), ids) == [high, low]
    model.set_capacity(0.4)
    first, second = kept(model, ids)
    assert first < high
    assert second > low
    assert kept(AutoModelForCausalLM.from_pretrained(tmp_path, capacity=0.4), ids) == [first, second]


@pytest.mark.parametrize(
    ("preset", "capacity", "complaint"),
    [
        ("paper", 0, "above 0"),
        ("paper", [0.5, 1.5], "above 0"),
        ("paper", None, "above 0"),
        ("paper", [0.5], r"each of the routed layers \[1, 3\], not 1"),
        ("retrofit", 0.5, "needs top-k"),
    ],
)
def test_a_bad_capacity_changes_nothing(preset, capacity, complaint):
    model = tiny.routed(preset=preset)
    before = model.config.to_dict()
    with pytest.raises(MoDError, match=complaint):
        model.set_capacity(capacity)
    assert model.config.to_dict() == before


def test_random_scores_are_normal_and_unrelated():
    """To those of another unit, of the next id and of the next position."""

    def draw(seed, ids, positions):
        batch = Batch(*ids.shape, 0, None, positions, ids.device)
        batch.ids = ids
        return random_scores(seed, batch)

    ids, positions = torch.meshgrid(torch.arange(300), torch.arange(300), indexing="ij")
    draws = [(0, ids, positions), (1, ids, positions), (0, ids + 1, positions), (0, ids, positions + 1)]
    scores = torch.stack([draw(*each) for each in draws])
    torch.testing.assert_close(scores.cov(), torch.eye(4), atol=0.02, rtol=0)
    assert (scores[0] > 1.1503).float().mean() == pytest.approx(0.125, abs=0.005)
    assert scores[0].view(300, 300).mean(0).std() < 0.08
    assert scores[0].view(300, 300).mean(1).std() < 0.08


@pytest.mark.parametrize("training", [False, True])
def test_random_routing_ignores_the_weights(training):
    models = [build(preset="paper", random_routing=True, seed=seed).train(training) for seed in (0, 1)]
    first, second = (model(IDS, labels=IDS, output_routing=True) for model in models)
    assert torch.equal(first.routing.decisions, second.routing.decisions)
    assert not torch.equal(*first.routing.decisions)
    assert not first.routing_loss
    with pytest.raises(MoDError, match="inputs_embeds"):
        models[0](inputs_embeds=models[0].get_input_embeddings()(IDS))


@pytest.mark.parametrize("fields", [{}, {"preset": "paper", "causal": "predictor"}])
def test_random_routing_is_refused_where_something_would_have_to_learn_it(fields):
    with pytest.raises(MoDError, match="random_routing needs"):
        build(random_routing=True, **fields)
