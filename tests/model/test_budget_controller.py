"""`hold_budget`: it keeps the budget on text that thresholds miss it on, and it keeps every equality."""

import pytest
import tiny
import torch
from cases import MIXES, PRESETS, build, check_cached, close, each_pair, mask_of, mix_id, pairwise, single

from hf_mod.model import budget_controller

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(4, 20)
MASK = mask_of("x" * 20, "." * 7 + "x" * 13, "xxx....xxxxxxxxx....", "." * 18 + "xx")


@pytest.fixture
def tight(monkeypatch):
    """So that a few tokens' debt changes many decisions."""
    monkeypatch.setattr(budget_controller, "SLACK", 1e-3)


@pytest.fixture(params=["llama-retrofit", "gpt2-paper", "qwen2-retrofit", "qwen2-paper"])
def model(request, tight):
    name, preset = request.param.split("-")
    model = build(name, preset)
    loose = model(IDS, output_routing=True).routing.decisions
    model.config.hold_budget = True
    assert (model(IDS, output_routing=True).routing.decisions != loose).float().mean() > 0.03
    return model


@each_pair(name=["llama", "mistral"], preset=PRESETS, drift=[-0.7, 0.7], length=[512, 1000])
def test_the_budget_holds_where_thresholds_drift(name, preset, drift, length):
    model, ids = single(name, preset), tiny.token_ids(1, length)
    model.model.budget_table.thresholds += drift
    budget = model.config.target_budget(model.config.budget)
    assert model(ids, output_routing=True).routing.budget != pytest.approx(budget, abs=0.04)
    model.config.hold_budget = True
    assert model(ids, output_routing=True).routing.budget == pytest.approx(budget, abs=0.015)


@pytest.mark.parametrize("budget", [0.5, 0.75, 0.9])
def test_it_holds_on_one_token_over_and_over(budget):
    output = single(hold_budget=True)(torch.full((1, 1000), 65), budget=budget, output_routing=True)
    assert output.routing.budget == pytest.approx(budget, abs=0.015)


def test_later_tokens_change_nothing_earlier(model):
    changed = torch.cat([IDS[:, :11], IDS[:, 11:].flip(0)], 1)
    close(model(changed).logits[:, :11], model(IDS).logits[:, :11])


@pytest.mark.parametrize("sizes", [[1] * 20, [7, 1, 1, 5, 6]], ids=str)
def test_cached_equals_uncached(model, sizes):
    check_cached(model, IDS, sizes)
    check_cached(model, IDS, sizes, MASK)


@pytest.mark.parametrize("mix", pairwise(MIXES), ids=mix_id)
def test_decoding_holds_it_as_one_pass_does(mix, tight):
    budget = {"budget": 0.85} if mix["selection"] == "threshold" else {}  # within reach of the MLPs alone
    model, ids = build(hold_budget=True, **mix, **budget), IDS[:1]
    output = model(ids[:, :3])
    steps = [model(token, cache=output.cache).logits for token in ids[:, 3:].split(1, 1)]
    close(torch.cat([output.logits, *steps], 1), model(ids).logits)


def test_padded_and_packed_equal_alone(model):
    padded = model(IDS, MASK).logits
    for row, real in enumerate(MASK.bool()):
        close(padded[row, real], model(IDS[row, real][None]).logits[0])
    packed = model(IDS.view(1, -1), position_ids=torch.arange(20).repeat(4)[None], use_cache=False)
    close(packed.logits.view_as(padded), model(IDS).logits)


def test_a_cropped_cache_goes_on_as_if_nothing_had_followed(model):
    cache = model(torch.cat([IDS[:, :9], IDS[:, 9:].flip(0)], 1)).cache
    cache.crop(-11)
    close(model(IDS[:, 9:], cache=cache).logits, model(IDS).logits[:, 9:])


def test_rows_keep_their_debts_when_repeated_and_picked(model):
    cache, rows = model(IDS[:, :9]).cache, torch.tensor([3, 0, 0])
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(2 * rows + 1)
    close(model(IDS[rows, 9:], cache=cache).logits, model(IDS).logits[rows, 9:])
    cache.reset()
    close(model(IDS, cache=cache).logits, model(IDS).logits)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_equals_generating_without_a_cache(model, options):
    prompt, beams = IDS[:1, :5].repeat(1, 2), options.get("num_beams", 1)
    expected = model.generate(prompt, max_new_tokens=12, num_beams=beams, use_cache=False)
    assert torch.equal(model.generate(prompt, max_new_tokens=12, **options), expected)


def test_tokens_that_ran_dense_leave_no_debt(model):
    cache = model(IDS[:, :8], budget=1.0).cache
    model(IDS[:, 8:], cache=cache)
    debts = cache.layers[0].debts
    assert debts.shape[1] == 20
    assert not debts[:, :8].any()
    assert debts[:, 8:].any(2).all()


def test_training_is_untouched_and_the_setting_is_saved(tight, tmp_path):
    model = build(hold_budget=True)
    close(model.train()(IDS).logits, build().train()(IDS).logits)
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path)(IDS).logits, model.eval()(IDS).logits)
    close(type(model).from_pretrained(tmp_path, hold_budget=False)(IDS).logits, build()(IDS).logits)
