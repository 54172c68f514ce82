"""Prompt routing: however a text reaches the model, it gives what one plain pass gives."""

import pytest
import tiny
import torch
from cases import mask_of
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, DynamicCache

from hf_mod import MoDError
from hf_mod.model.trace import Trace

pytestmark = pytest.mark.usefixtures("no_grad")

TAIL = 3
ALONE = {"budget": 1.0, "budgets": [1.0]}
KINDS = {"alone": ALONE, "both": {}, "held": {"hold_budget": True}}
GREEDY = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": None}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}
IDS = tiny.token_ids(3, 20)
LEFT = mask_of("x" * 20, "." * 8 + "x" * 12, "." * 18 + "xx")


def prompted(name="llama", **routing):
    return tiny.routed(name, **{"prompt_budget": 0.6, "prompt_tail": TAIL, **routing})


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


def assert_as_one_pass(model, output, mask=None, **options):
    """Each row's logits are those of one uncached pass over that row alone, on the PyTorch reference."""
    logits = torch.stack(output.logits, 1)
    steps = logits.shape[1]
    for row, text in enumerate(output.sequences):
        real = torch.ones_like(text, dtype=torch.bool)
        real[: len(text) - steps] = True if mask is None else mask[row].bool()
        text = text[real]
        plain = model(text[None, :-1], prompt_length=len(text) - steps, use_cache=False, engine="torch", **options)
        close(logits[row], plain.logits[0, -steps:])


def test_without_a_length_no_result_changes():
    model = prompted()
    routed = model(IDS).logits
    model.set_prompt_budget(None)
    assert torch.equal(routed, model(IDS).logits)
    assert torch.equal(routed, model(IDS, prompt_length=15).logits)
    close(prompted(**ALONE)(IDS).logits, tiny.dense()(IDS).logits)


def test_the_tail_and_the_answer_run_dense():
    report = prompted(**ALONE)(IDS, LEFT, prompt_length=torch.tensor([15, 12, 2]), output_routing=True).routing
    assert report.prompt.sum(1).tolist() == [12, 9, 0]
    rest = LEFT.bool() & ~report.prompt
    assert report.decisions[:, rest].all()
    assert report.scores[:, rest].isnan().all()
    assert torch.equal(report.flops[rest], report.dense_flops[rest])
    assert report.decisions[:, 1, 8].all()  # the first token
    assert 0.4 < report.prompt_budget < report.budget < 1


def test_each_budget_has_its_own_routers():
    model = prompted()
    before = model(IDS, prompt_length=13, output_routing=True).routing.scores
    for route in model.model.routes.values():
        route.router.bias.add_(0.5)
    after = model(IDS, prompt_length=13, output_routing=True).routing.scores
    close(before[..., :10], after[..., :10])
    close(after[0, :, 10:], before[0, :, 10:] + 0.5)


def test_a_route_does_not_depend_on_later_tokens():
    model, other = prompted(), torch.cat([IDS[:, :9], IDS[:, 9:].flip(1)], 1)
    close(*(model(ids, prompt_length=16).logits[:, :9] for ids in (IDS, other)))


def test_a_mask_gives_packed_documents_their_own_prompts():
    model, positions = prompted(), torch.cat([torch.arange(12), torch.arange(8)])[None]
    mask = torch.cat([torch.arange(12) < 12, torch.arange(8) < 6])[None]
    packed = model(IDS[:1], position_ids=positions, prompt_mask=mask).logits
    close(packed[:, :12], model(IDS[:1, :12], prompt_length=12).logits)
    close(packed[:, 12:], model(IDS[:1, 12:], prompt_length=6).logits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 6}, {"use_cache": False}], ids=str)
def test_generate_knows_where_each_prompt_ends(kind, options):
    model = prompted(**KINDS[kind])
    assert_as_one_pass(model, model.generate(IDS, attention_mask=LEFT, **GREEDY, **options), LEFT)


@pytest.mark.parametrize("budget", [0.8, 1.0])
def test_a_prompt_budget_for_one_call(budget):
    model = prompted()
    output = model.generate(IDS, prompt_budget=budget, **GREEDY)
    assert_as_one_pass(model, output, prompt_budget=budget)
    assert not torch.allclose(output.logits[0], model.generate(IDS, **GREEDY).logits[0], atol=1e-3)
    assert model.config.prompt_budget == 0.6


def test_embeddings_in_place_of_ids():
    model = prompted()
    embedded = model.generate(inputs_embeds=model.get_input_embeddings()(IDS), attention_mask=LEFT, **GREEDY)
    close(embedded.logits, model.generate(IDS, attention_mask=LEFT, **GREEDY).logits)


def test_beams():
    model, options = prompted(), {**GREEDY, "attention_mask": LEFT, "num_beams": 3, "output_scores": True}
    cached, plain = (model.generate(IDS, use_cache=cache, **options) for cache in (True, False))
    assert torch.equal(cached.sequences, plain.sequences)
    close(cached.sequences_scores, plain.sequences_scores)
    close(cached.logits[0][::3], model(IDS, LEFT, prompt_length=LEFT.sum(1)).logits[:, -1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("added", [1, 7])
def test_a_cache_kept_across_turns(kind, added):
    model, cache, ids, mask = prompted(**KINDS[kind]), DynamicCache(), IDS, LEFT
    for turn in range(3):
        trace = Trace()
        output = model.generate(ids, attention_mask=mask, cache=cache, trace=trace, **GREEDY)
        assert_as_one_pass(model, output, mask)
        assert trace.reports()[0].dense_flops[0].count_nonzero() < (TAIL + 5 + 2 * added + 1 if turn else 21)
        ids = torch.cat([output.sequences, tiny.token_ids(3, added, seed=turn)], 1)
        mask = torch.cat([mask, torch.ones(3, 5 + added, dtype=mask.dtype)], 1)
        mask[1, -added:-1] = 0  # a shorter message


def test_a_cache_cropped_for_a_shorter_prompt():
    model, cache = prompted(), DynamicCache()
    model.generate(IDS, cache=cache, **GREEDY)
    cache.crop(11 - cache.get_seq_length())
    assert_as_one_pass(model, model.generate(IDS[:, :12], cache=cache, **GREEDY))


def test_a_prefix_that_was_cached_without_a_prompt_is_kept():
    model, trace = prompted(**ALONE), Trace()
    model.generate(IDS, cache=model(IDS[:, :10], use_cache=True).cache, trace=trace, **GREEDY)
    assert trace.reports()[0].prompt[0].tolist() == [True] * 7 + [False] * TAIL


@pytest.mark.parametrize("draft", ["lookup", "dense", "routed"])
def test_assisted_decoding(draft):
    model, ids = prompted(), IDS[:1, :10].repeat(1, 2)
    helper = {"dense": tiny.dense(seed=1), "routed": prompted(**ALONE)}.get(draft)
    options = {"prompt_lookup_num_tokens": 3} if helper is None else {"assistant_model": helper}
    assert_as_one_pass(model, model.generate(ids, prompt_budget=0.7, **options, **GREEDY), prompt_budget=0.7)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_routed_prompt_fills_a_static_cache(name):
    model = prompted(name, **ALONE)
    output = model.generate(IDS, attention_mask=LEFT, cache_implementation="static", disable_compile=True, **GREEDY)
    assert type(output.cache).__name__ == "StaticCache"
    assert_as_one_pass(model, output, LEFT)
    with pytest.raises(MoDError, match="only into an empty one"):
        model(IDS, cache=output.cache, prompt_length=40)


@pytest.mark.parametrize(("routing", "keep"), [(ALONE, 0), ({}, 0), ({}, 1), ({"prompt_budget": 1.0, **ALONE}, 1)])
def test_the_report_counts_what_was_multiplied(routing, keep):
    model, trace = prompted(**routing), Trace()
    with FlopCounterMode(display=False) as counter:
        model(IDS, prompt_length=15, logits_to_keep=keep, trace=trace, use_cache=False)
    counts = counter.get_flop_counts()["Global"]
    products = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    report = trace.reports()[0]
    costs = model.model.costs
    idle_routers = 2 * 3 * 18 * costs.router if keep and model.config.prompt_budget < 1 else 0  # of the last layer
    assert products == report.projection_flops.sum() + 3 * (keep or 20) * costs.head + idle_routers
    assert (report.budget == 1) == (model.config.prompt_budget == 1)


def test_a_hook_in_the_last_layer_still_sees_every_token():
    model, seen = prompted(**ALONE), []
    model.model.backbone.layers[-1].mlp.register_forward_hook(lambda module, x, y: seen.append(y.shape[1]))
    model(IDS[:1], logits_to_keep=1)
    assert seen == [20]


def test_training_gives_what_eval_gives_and_teaches_the_prompts_routers():
    model = prompted()
    model.model.prompt_table.capacities[:, -1] = 0
    expected = model(IDS, prompt_length=15).logits
    with torch.enable_grad():
        output = model.train()(IDS, labels=IDS, prompt_length=15)
        output.loss.backward()
    close(output.logits, expected)
    for route in list(model.model.prompt_routes.values())[:-1]:
        assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in route.parameters())


def test_saved_and_loaded_with_another_prompt_budget(tmp_path):
    model = prompted(**ALONE)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, prompt_budget=0.8, dtype=torch.bfloat16)
    assert not loaded.model.routes
    assert {weight.dtype for weight in loaded.model.prompt_routes.parameters()} == {torch.float32}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, prompt_budget=0.8)
    close(loaded(IDS, prompt_length=15).logits, model(IDS, prompt_length=15, prompt_budget=0.8).logits)


def test_a_missing_set_of_routers_is_named_and_can_be_added(tmp_path):
    model = tiny.routed(prompt_tail=TAIL)
    model.save_pretrained(tmp_path)
    for ask in (
        lambda: model.set_prompt_budget(0.6),
        lambda: model.generate(IDS, prompt_budget=0.6),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, prompt_budget=0.6),
    ):
        with pytest.raises(MoDError, match=r"no routers for prompts.*finetune MODEL OUT --prompt-budget 0\.6"):
            ask()
    with pytest.raises(MoDError, match=r"for prompts alone.*finetune MODEL OUT --budget"):
        prompted(**ALONE).set_budget(0.75)
    model.model.add_routing(prompt=True)
    assert model(IDS, prompt_length=19, prompt_budget=0.6, output_routing=True).routing.prompt_budget < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_length": -1}, "0 or more"),
        ({"prompt_length": 2.5}, "whole number"),
        ({"prompt_length": "9"}, "whole number"),
        ({"prompt_length": torch.tensor([4, 5])}, "one length, or 3"),
        ({"prompt_budget": 0.05}, "lowest is"),
        ({"prompt_budget": float("nan")}, "prompt budget must be"),
        ({"prompt_length": 9, "routing": "topk"}, "not with top-k"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(MoDError, match=message):
        prompted()(IDS, **options)


def test_the_paper_preset_has_no_prompt_budget():
    with pytest.raises(MoDError, match="needs the retrofit preset"):
        tiny.routed(preset="paper", prompt_budget=0.6)
