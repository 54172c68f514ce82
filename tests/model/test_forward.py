"""What a forward pass takes and returns, and how tokens are selected."""

import pytest
import tiny
import torch
from cases import build, check_batch, check_cached, close, each_preset, mask_of

from hf_mod import MoDError

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(2, 12)


def force(model, bias):
    for route in model.model.routes.values():
        route.router.bias.fill_(bias)
    return model


@each_preset
def test_only_the_first_token_runs_when_every_score_is_low(preset):
    model, mask = force(build(preset=preset), -100), mask_of("x" * 12, "..." + "x" * 9)
    for decisions in check_batch(model, IDS, mask).routing.decisions:
        assert decisions.nonzero().tolist() == [[0, 0], [1, 3]]
    check_cached(model, IDS, [2, 2, 1, 7], mask)


@each_preset
def test_huge_scores_give_the_dense_model(preset):
    """The residual is added once, and no raw score multiplies the stream."""
    source = tiny.dense(dtype=torch.float64)
    close(force(tiny.wrap(source, preset=preset), 1e4)(IDS).logits, source(IDS).logits)


def test_a_skipped_token_passes_a_paper_block_unchanged():
    output = build(preset="paper")(IDS, output_routing=True, output_hidden_states=True)
    changed = (output.hidden_states[2] != output.hidden_states[1]).any(-1)
    assert torch.equal(changed, output.routing.decisions[0])
    assert not changed.all()


def test_eval_is_causal_unless_topk_is_asked_for():
    model = build(preset="paper")
    assert torch.equal(model(IDS).logits, model(IDS, routing="causal").logits)
    assert not torch.equal(model(IDS).logits, model(IDS, routing="topk").logits)


@pytest.mark.parametrize(("capacity", "kept"), [(0.01, [1, 1, 1]), (0.25, [3, 2, 1]), (1.0, [12, 8, 1])])
def test_topk_takes_its_count_from_each_rows_real_length(capacity, kept):
    model, mask = build(preset="paper", capacity=capacity), mask_of("x" * 12, "...." + "x" * 8, "x" + "." * 11)
    report = model(tiny.token_ids(3, 12), mask, routing="topk", output_routing=True).routing
    assert report.decisions.sum(-1).tolist() == [kept, kept]


@each_preset
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_row_of_nothing_but_padding_disturbs_no_other(preset, training):
    model, ids = build(preset=preset).train(training), tiny.token_ids(3, 6)
    output, expected = model(ids, mask_of("xxxxxx", "......", "xxxxxx"), labels=ids), model(ids[::2], labels=ids[::2])
    close(output.logits[::2], expected.logits)
    close(output.loss, expected.loss)


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3-longrope"])
@each_preset
def test_a_step_of_nothing_but_padding(name, preset):
    check_cached(build(name, preset), IDS[:, :8], [2, 2, 1, 3], mask_of("..xx.xxx", "...x.xxx"))


@each_preset
def test_embeddings_tuples_and_logits_to_keep(preset):
    model = build(preset=preset)
    logits = model(IDS).logits
    close(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, logits)
    close(model(IDS, return_dict=False)[0], logits)
    close(model(IDS, logits_to_keep=2).logits, logits[:, -2:])
    close(model(IDS, logits_to_keep=torch.tensor([1, 7])).logits, logits[:, [1, 7]])


def test_extras_come_only_on_request():
    model = build()
    assert list(model(IDS)) == ["logits", "cache"]
    assert list(model(IDS, use_cache=False)) == ["logits"]
    assert model(IDS, output_routing=True).routing.units[:3] == ("attention_0", "mlp_0", "attention_1")


@each_preset
def test_given_positions_are_the_ones_embedded(preset):
    source, positions = tiny.dense(dtype=torch.float64), 3 + 2 * torch.arange(12)[None]
    expected = source(IDS, torch.ones_like(IDS), positions).logits
    close(tiny.wrap(source, preset=preset, budget=1.0)(IDS, position_ids=positions).logits, expected)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"input_ids": None}, "either input_ids or inputs_embeds"),
        ({"input_ids": IDS[:, :0]}, "not empty"),
        ({"input_ids": IDS[0]}, r"\[sequences, tokens\]"),
        ({"input_ids": tiny.token_ids(1, 1025)}, "longer than the 1024 tokens"),
        ({"attention_mask": torch.ones(2, 11)}, r"\(2, 12\) is needed"),
        ({"attention_mask": torch.ones(2, 1, 12, 12)}, r"\(2, 12\) is needed"),
        ({"routing": "random"}, '"causal" or "topk"'),
        ({"budget": 0.01}, "lower than"),
        ({"output_attentions": True}, "output_routing"),
    ],
)
def test_bad_arguments_are_refused(arguments, reason):
    with pytest.raises(MoDError, match=reason):
        tiny.routed("gpt2")(**{"input_ids": IDS, **arguments})


@each_preset
def test_inference_changes_no_tensor_that_others_hold(preset):
    model, seen = build(preset=preset), []
    embeds = model.get_input_embeddings()(tiny.token_ids(2, 9)).detach()
    before = embeds.clone()
    norm = model.model.backbone.layers[0].input_layernorm
    norm.register_forward_pre_hook(lambda module, inputs: seen.append((inputs[0], inputs[0].clone())))
    with torch.no_grad():
        model(inputs_embeds=embeds)
    assert torch.equal(embeds, before)
    assert torch.equal(*seen[0])
