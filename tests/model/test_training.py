"""Losses and gradients."""

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from cases import (
    PRESETS,
    build,
    close,
    each_backbone,
    each_pair,
    each_preset,
    gradients,
    llama_and_gpt2,
    mask_of,
    moved,
)

IDS = tiny.token_ids(4, 12)
MASK = mask_of("xxxxxxxxxxxx", "xxxxxxx.....", "...xxxxxxxxx", "xx..........")
RECIPES = {
    "retrofit": {},
    "gated blocks": {"units": "block", "keep_kv": False, "gate": "sigmoid", "budget": 0.5},
    "ungated top-k": {"selection": "topk"},
    "paper": {"preset": "paper"},
    "predictor": {"preset": "paper", "causal": "predictor"},
    "raw gate": {"preset": "paper", "gate": "raw", "capacity": [0.25, 0.5]},
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


@each_recipe
def test_the_training_loss_is_the_sum_of_its_parts(recipe):
    output = build(**recipe).train()(IDS, labels=IDS)
    assert output.routing_loss > 0
    close(output.loss, output.lm_loss + output.routing_loss)
    close(output.lm_loss, F.cross_entropy(output.logits[:, :-1].mT, IDS[:, 1:]).float())


@each_preset
def test_the_eval_loss_is_the_plain_causal_loss(preset):
    model = build(preset=preset)
    output, logits = model(IDS, labels=IDS), torch.stack([reference.forward(model, ids).logits for ids in IDS])
    assert output.routing_loss is None
    close(output.loss, F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).float())


def test_the_budget_loss_is_each_sequences_squared_error():
    model = build(routing_loss_weight=3.0)
    rows = [reference.forward(model, ids) for ids in IDS]
    errors = torch.stack([row.flops[1:].sum() / row.dense_flops[1:].sum() - 0.75 for row in rows])
    close(model.train()(IDS, labels=IDS).routing_loss, 3 * errors.square().mean())


def test_the_auxiliary_loss_is_cross_entropy_against_topk_membership():
    model = build(preset="paper", routing_loss_weight=3.0).train()
    output = model(IDS, labels=IDS, output_routing=True)
    thresholds = torch.tensor([setting.threshold for setting in model.model.budget_table(model.config, None)])
    margins, chosen = output.routing.scores - thresholds[:, None, None], output.routing.decisions.double()
    losses = F.binary_cross_entropy_with_logits(margins, chosen, reduction="none").mean(0)
    close(output.routing_loss, 3 * losses[:, 1:-1].sum() / IDS[:, 1:].numel())  # first and last tokens add nothing


@pytest.mark.parametrize("budget", [0.4, 0.9])
def test_the_budget_loss_pushes_toward_the_budget(budget):
    model = build(budget=budget).train()
    model.model.budget_table.thresholds.zero_()  # about half of the tokens run, whatever the budget
    found = gradients(model, model(IDS, labels=IDS).routing_loss)
    assert all((g > 0) == (budget == 0.4) for name, g in found.items() if name.endswith("router.bias"))
    assert not any(g.any() for name, g in found.items() if "router" not in name)


@llama_and_gpt2
@each_recipe
def test_the_language_model_loss_reaches_every_router_and_bypass(name, recipe):
    model = build(name, **recipe).train()
    routing = {name for name, _ in model.named_parameters() if "routes" in name and "predictor" not in name}
    assert routing <= moved(model, model(IDS, labels=IDS).lm_loss)


def test_the_predictors_loss_moves_only_predictors():
    model = build(preset="paper", causal="predictor").train()
    predictors = {name for name, _ in model.named_parameters() if "predictor" in name}
    assert moved(model, model(IDS, labels=IDS).routing_loss) == predictors
    assert not moved(model, model(IDS, labels=IDS).lm_loss) & predictors


def test_the_auxiliary_loss_moves_routers_and_the_language_model():
    model = build(preset="paper").train()
    expected = {"model.routes.block_1.router.weight", "model.backbone.layers.0.mlp.up_proj.weight"}
    assert expected <= moved(model, model(IDS, labels=IDS).routing_loss)


@each_backbone
def test_topk_gradients_equal_the_references(name):
    model, ids = build(name, "paper", bypass_rank=2).train(), IDS[:2]
    logits = torch.stack([reference.forward(model, row, topk=True).logits for row in ids])
    expected = gradients(model, F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]))
    close(gradients(model, model(ids, labels=ids).lm_loss), expected)


@each_recipe
def test_every_parameter_gets_a_gradient_even_when_idle(recipe):
    """DDP hangs on a parameter without one."""
    model = build(**recipe).train()
    calls = [(12, {}), (1, {}), (12, {"budget": 1.0}), (12, {"routing": "causal"}), (12, {"routing": "topk"})]
    for length, options in calls:
        found = gradients(model, model(IDS[:, :length], labels=IDS[:, :length], **options).loss)
        assert found.keys() == dict(model.named_parameters()).keys(), (length, options)
        assert all(gradient.isfinite().all() for gradient in found.values()), (length, options)


@each_recipe
def test_padding_is_in_no_loss(recipe):
    """Not even when its labels are left in. Each row alone, as an accumulation step, gives the same gradients."""
    model, rows = build(**recipe).train(), [ids[real.bool()][None] for ids, real in zip(IDS, MASK, strict=True)]
    count = sum(row.numel() - 1 for row in rows)
    padded, alone = model(IDS, MASK, labels=IDS), [model(row, labels=row, num_items_in_batch=count) for row in rows]
    close(padded.lm_loss, sum(output.lm_loss for output in alone))
    close(padded.routing_loss, sum(output.routing_loss for output in alone))
    close(gradients(model, padded.loss), gradients(model, *(output.loss for output in alone)))


def test_padding_is_in_no_loss_with_shifted_labels():
    model, shifted = build().train(), IDS.roll(-1, 1)
    expected = model(IDS, MASK, labels=IDS, shift_labels=shifted.masked_fill(MASK == 0, -100)).loss
    close(model(IDS, MASK, labels=IDS, shift_labels=shifted).loss, expected)


@each_recipe
def test_accumulation_matches_one_large_batch(recipe):
    model, labels = build(**recipe).train(), IDS.masked_fill(MASK == 0, -100)
    count = (labels[:, 1:] != -100).sum()
    steps = [model(IDS[rows], labels=labels[rows], num_items_in_batch=count).loss for rows in (slice(1), slice(1, 4))]
    whole = model(IDS, labels=labels).loss
    close(sum(steps), whole)
    close(gradients(model, *steps), gradients(model, whole))


@each_recipe
def test_packed_documents_have_the_loss_of_a_batch(recipe):
    model, packed = build(**recipe).train(), IDS.reshape(1, -1)
    output = model(packed, position_ids=torch.arange(12).repeat(4)[None], labels=packed)
    close(output.loss, model(IDS, labels=IDS).loss)


@each_pair(recipe=RECIPES, reentrant=[False, True], frozen=[False, True])
def test_activation_checkpointing_changes_no_gradient(recipe, reentrant, frozen):
    """With dropout, so that a replay that drew other numbers would route differently."""
    source = tiny.dense("gpt2", dtype=torch.float64, resid_pdrop=0.2, attn_pdrop=0.2)
    model = tiny.wrap(source, **RECIPES[recipe]).train()
    model.model.backbone.requires_grad_(not frozen)
    calls = []
    model.model.backbone.h[0].attn.c_proj.register_forward_pre_hook(lambda *_: calls.append(1))

    def step():
        torch.manual_seed(0)
        return gradients(model, model(IDS, MASK, labels=IDS).loss)

    expected = step()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    close(step(), expected)
    assert len(calls) == 3  # once without checkpointing, twice with


def test_checkpointing_every_other_layer():
    model, calls = build().train(), []
    for index, layer in enumerate(model.model.backbone.layers):
        layer.mlp.up_proj.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    model.activation_checkpointing_enable(every_n_layers=2)
    model(IDS, labels=IDS).loss.backward()
    assert calls == [0, 1, 2, 3, 2, 0]


@pytest.mark.parametrize(
    ("name", "dropout"),
    [
        *(("gpt2", option) for option in ("attn_pdrop", "embd_pdrop", "resid_pdrop")),
        ("llama", "attention_dropout"),
        ("phi3", "resid_pdrop"),
    ],
)
def test_dropout_is_the_stock_models(name, dropout):
    source = tiny.dense(name, attention="eager", dtype=torch.float64, **{dropout: 0.3})
    model = tiny.wrap(source, budget=1.0)
    close(model(IDS).logits, source(IDS).logits)
    logits = []
    for twin in (model, source):
        torch.manual_seed(0)
        logits.append(twin.train()(IDS).logits)
    close(*logits)


@each_pair(name=["llama", "gpt2"], preset=PRESETS, precision=["bfloat16", "float16", "autocast"])
def test_half_precision_training_is_finite(name, preset, precision):
    model = tiny.routed(name, preset, dtype=torch.float32 if precision == "autocast" else getattr(torch, precision))
    model.train()
    with torch.autocast("cpu", enabled=precision == "autocast"):
        output = model(IDS, MASK, labels=IDS, output_routing=True)
    assert output.routing.scores.dtype == torch.float32
    assert output.loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients(model, output.loss).values())
