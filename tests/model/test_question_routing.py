"""Question routing, with random weights, against a slow and obvious version of it."""

import copy

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from hf_mod import MoDError
from hf_mod.model import reading
from hf_mod.model.trace import Trace
from hf_mod.runtime.realised import realised_budgets

IDS, GREEDY = tiny.token_ids(1, 300), {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
FAMILIES = [name for name in tiny.BACKBONES if "longrope" not in name]


def first_pass(model, ids=IDS, **options):
    return model(ids, prompt_length=ids.shape[1], logits_to_keep=1, output_routing=True, **options)


def answer(model, ids=IDS, **options):
    output = model.generate(ids, **GREEDY | options, return_dict_in_generate=True, output_logits=True)
    return output.sequences[:, ids.shape[1] :].tolist(), torch.stack(output.logits, 1)


def same(ours, theirs):
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], atol=2e-4, rtol=1e-4)


class Substitutes(DynamicCache):
    """For a stock model: it attends to these keys and values in place of the skimmed tokens' own."""

    def __init__(self, cache, skimmed):
        super().__init__()
        self.theirs, self.skimmed = cache, skimmed[:, None]

    def update(self, keys, values, layer, *args, **kwargs):
        theirs, skimmed = self.theirs.layers[layer], self.skimmed & (layer >= 1)
        return torch.where(skimmed, theirs.keys, keys), torch.where(skimmed, theirs.values, values)


@pytest.mark.parametrize("name", FAMILIES)
def test_deepened_tokens_are_the_stock_models_over_the_others_estimates(name, no_grad, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PLACES", 0)
    model, stock = tiny.skimming(name, engine="torch"), tiny.dense(name)
    output = first_pass(model)
    skimmed = ~output.routing.decisions[-1, 0]
    assert skimmed.sum() == skimmed[64:-64].sum() >= 7 * 16
    expected = stock(IDS, cache=Substitutes(output.cache, skimmed)).logits[:, -1:]
    torch.testing.assert_close(output.logits, expected, atol=2e-4, rtol=1e-4)
    assert not torch.allclose(output.logits, stock(IDS).logits[:, -1:], atol=1e-3) or name in (
        "mistral",
        "phi3",
        "mixtral",
        "qwen3_moe",
    )


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in tiny.MIXTURES])
def test_the_cpu_engine_routes_and_answers_as_the_reference_does(name, no_grad, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PLACES", 9)
    traces = Trace(), Trace()
    same(
        *(
            answer(tiny.skimming(name, engine=engine), trace=own)
            for engine, own in zip(("cpu", "torch"), traces, strict=True)
        )
    )
    assert [each.engine for each in traces] == ["cpu", "torch"]
    assert realised_budgets(traces[0].reports()) == pytest.approx(realised_budgets(traces[1].reports()))


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_a_prompt_that_the_gate_turns_back_is_the_dense_models(name, no_grad):
    model, trace = tiny.skimming(name, gate=-1), Trace()
    same(answer(model, trace=trace), answer(tiny.dense(name)))
    assert 1 < realised_budgets(trace.reports())["realised_prompt_budget"] < 1.25


def test_a_short_prompt_and_prompt_budget_1_are_the_dense_models(no_grad):
    model, dense = tiny.skimming(), tiny.dense()
    same(answer(model, IDS[:, :150]), answer(dense, IDS[:, :150]))
    same(answer(model, prompt_budget=1.0), answer(dense))
    assert not torch.allclose(answer(model)[1], answer(dense)[1], atol=1e-3)


def test_what_an_answer_reads_is_deepened_and_counted(no_grad, monkeypatch):
    spent = []
    for demand in 0, 9:
        monkeypatch.setattr(reading, "MOST_PLACES", demand)
        output = tiny.skimming().generate(IDS, **GREEDY, trace=(trace := Trace()), return_dict_in_generate=True)
        assert output.cache.layers[0].skim.readings[0].demanded.any() == bool(demand)
        spent.append(realised_budgets(trace.reports())["realised_prompt_budget"])
    assert spent[0] + 0.02 < spent[1]


@pytest.mark.parametrize(
    ("answer", "places"),
    [([], []), ([9], []), ([1], []), ([2], [2, 5]), ([9, 1, 2], [2, 5]), ([3, 1, 2], [5]), ([4], [6]), ([5], [])],
)
def test_an_answer_may_quote_from_after_its_longest_match_if_that_is_rare(answer, places):
    assert reading.quoted_at(np.array([1, 2, 3, 1, 2, 4, 1, 5]), answer).tolist() == places


def test_the_router_deepens_the_chunk_that_has_the_questions_words(no_grad):
    for chunk in 6, 11, 17:
        ids = torch.cat([tiny.token_ids(1, 400) % 100, torch.arange(120, 152)[None]], 1)
        ids[0, 16 * chunk : 16 * chunk + 16] = ids[0, -20:-4]
        (model := tiny.skimming()).config.deepened_share = 0.01
        deep = first_pass(model, ids).routing.decisions[-1, 0, ::16]
        assert (deep[4:23].nonzero()[:, 0] + 4).tolist() == [chunk]


def test_a_tail_without_a_question_falls_back(no_grad):
    (model := tiny.skimming()).model.question_router.router.probe.bias.fill_(-100)
    same(answer(model), answer(tiny.dense()))


@pytest.mark.parametrize(("turn", "rule", "skims"), [(63, -100, True), (63, 100, False), (64, -100, False)])
def test_a_system_prompt_that_is_long_or_has_a_rule_runs_dense(turn, rule, skims, no_grad):
    model, ids = tiny.skimming(), IDS.clone()
    model.model.question_router.gate.rules.bias.fill_(rule)
    ids[0, -3] = tiny.EOS
    assert not first_pass(model, ids).routing.decisions.all()
    ids[0, turn] = tiny.EOS
    assert first_pass(model, ids).routing.decisions.all() != skims
    if not skims:
        same(answer(model, ids), answer(tiny.dense(), ids))


def test_a_prompt_with_a_rule_is_not_scouted(no_grad, monkeypatch):
    model, ids = tiny.skimming(), IDS.clone()
    model.model.question_router.gate.rules.bias.fill_(100)
    ids[0, [20, -3]] = tiny.EOS
    monkeypatch.setattr(reading.Reading, "scout", lambda *_: pytest.fail("It was scouted."))
    assert first_pass(model, ids).routing.decisions.all()


def test_the_reported_cost_is_what_a_flop_counter_sees(no_grad):
    """Attention is counted as if a causal mask saved its half, so only the matmuls of weights are compared."""
    from torch.utils.flop_counter import FlopCounterMode

    model = tiny.skimming()
    model.model.costs.per_key = 0
    with FlopCounterMode(display=False) as counter:
        report = first_pass(model).routing
    counts = counter.get_flop_counts()["Global"]
    matmuls = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm] - model.model.costs.head
    assert float(report.flops.sum()) == pytest.approx(matmuls, rel=0.01)


@pytest.mark.parametrize("engine", ["cpu", "torch"])
def test_rows_of_a_padded_batch_get_their_own_answers(engine, no_grad, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PLACES", 9)
    model, rows = tiny.skimming(engine=engine), [IDS[0], IDS[0, 37:], IDS[0, :20], IDS[0, :1]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, tiny.PAD, "left")
    tokens, logits = answer(model, ids, attention_mask=ids != tiny.PAD)
    for at, row in enumerate(rows):
        same(([tokens[at]], logits[at, None]), answer(model, row[None]))


def test_each_beam_deepens_what_it_reads(no_grad, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PLACES", 9)
    model = tiny.skimming()
    beams = model.generate(
        IDS, **GREEDY, num_beams=3, num_return_sequences=3, return_dict_in_generate=True, output_scores=True
    )
    for beam, score in zip(beams.sequences[:, 300:], beams.sequences_scores, strict=True):
        output, total = first_pass(model), 0
        for token in beam:
            total += output.logits[0, -1].log_softmax(-1)[token]
            output = model(token.view(1, 1), cache=output.cache)
        assert float(total) / 6 == pytest.approx(float(score), abs=1e-4)


@pytest.mark.parametrize("whole", [True, False])
def test_a_cache_that_is_passed_back_is_read_again_for_the_new_question(whole, no_grad):
    model = tiny.skimming()
    first = model.generate(IDS, **GREEDY, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, tiny.token_ids(1, 20, seed=1)], 1)
    given = {"ids": ids if whole else ids[:, 305:], "attention_mask": torch.ones_like(ids)}
    same(answer(model, cache=copy.deepcopy(first.cache), **given), answer(model, ids))
    same(answer(model, cache=first.cache, prompt_budget=1.0, **given), answer(tiny.dense(), ids))
    assert first.cache.layers[0].skim is None


def test_a_cache_that_may_hold_a_rule_is_followed_by_a_dense_prompt(no_grad):
    cache = (model := tiny.skimming())(IDS[:, :20], use_cache=True).cache
    with pytest.warns(UserWarning, match="full depth, because its cache has tokens"):
        same(answer(model, cache=cache), answer(tiny.dense()))


def test_the_callers_ids_may_change_after_the_pass(no_grad):
    cache = first_pass(model := tiny.skimming(), ids := IDS.clone()).cache
    ids.zero_()
    ours = model(IDS[:, :2], cache=cache).logits  # this reads the text again
    expected = tiny.dense()(torch.cat([IDS, IDS[:, :2]], 1)).logits[:, -2:]
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-4)


def test_a_copy_of_a_cache_holds_no_copy_of_the_model(no_grad):
    cache = first_pass(model := tiny.skimming()).cache
    (own,), (twin,) = (each.layers[0].skim.readings for each in (cache, copy.deepcopy(cache)))
    assert (twin.decoder is model.model, twin.skimmed is own.skimmed) == (True, False)


def test_assisted_decoding_runs_dense_even_if_it_starts_without_a_draft(no_grad):
    ids, trace = torch.cat([IDS, torch.tensor([[256]])], 1), Trace()
    with pytest.warns(UserWarning, match="full depth, because .*assisted"):
        ours = tiny.skimming().generate(ids, **GREEDY, prompt_lookup_num_tokens=3, trace=trace)
    assert ours.tolist() == tiny.dense().generate(ids, **GREEDY).tolist()
    assert realised_budgets(trace.reports())["realised_prompt_budget"] is None


def test_the_headless_model_refuses_a_skimmed_cache(no_grad):
    model = tiny.skimming()
    with pytest.raises(MoDError, match="skimmed prompt"):
        model.model(IDS[:, :1], cache=first_pass(model).cache)


def test_a_cropped_cache_goes_on_as_the_dense_model(no_grad):
    model = tiny.skimming()
    (cache := first_pass(model).cache).crop(-100)
    torch.testing.assert_close(
        model(IDS[:, 200:201], cache=cache).logits, tiny.dense()(IDS[:, :201]).logits[:, -1:], atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("llama", {"use_cache": False}, "no KV cache"),
        ("llama", {"prefill_chunk_size": 200}, "prompt's end"),
        ("llama", {"output_hidden_states": True}, "last token's logits"),
        ("phi3-longrope", {}, "LongRoPE"),
    ],
)
def test_what_is_not_covered_runs_dense_and_says_so(name, options, reason, no_grad):
    with pytest.warns(UserWarning, match=f"full depth, because .*{reason}"):
        ours = answer(tiny.skimming(name), **options)
    same(ours, answer(tiny.dense(name)))


def test_a_backbone_that_has_been_trained_is_not_skimmed_by_old_estimates(tmp_path, no_grad):
    tiny.skimming().save_pretrained(tmp_path / "before")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "before")
    model.model.backbone.layers[2].self_attn.k_proj.weight.neg_()
    model.save_pretrained(tmp_path / "after")
    with pytest.warns(UserWarning, match="gate is shut"):
        same(answer(AutoModelForCausalLM.from_pretrained(tmp_path / "after")), answer(model, prompt_budget=1.0))


def test_it_is_saved_and_loaded(tmp_path, no_grad):
    (model := tiny.skimming()).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (loaded.config.prompt_budget, len(loaded.model.routes)) == ("auto", 0)
    same(answer(loaded), answer(model))
    with pytest.raises(MoDError, match="--prompt-budget auto"):
        tiny.routed().generate(IDS, **GREEDY, prompt_budget="auto")


@torch.no_grad()
def test_a_prompt_that_is_interrupted_leaves_its_cache_fit_for_another_try(monkeypatch):
    model, cache = tiny.skimming(), DynamicCache()
    with monkeypatch.context() as patch:
        patch.setattr(reading.Reading, "scout", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            first_pass(model, cache=cache)
    torch.testing.assert_close(first_pass(model, cache=cache).logits, first_pass(model).logits)
