"""MoDE. Both kinds are in the equality suite too."""

import copy
import warnings

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from cases import NO_OP_PRESETS, NO_OPS, build, close, each_pair, gradients, mask_of, moved, single
from peft import LoraConfig, get_peft_model
from test_flops import counted
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from hf_mod import MoDConfig, MoDError
from hf_mod.model.experts import EXPERT_WEIGHTS
from hf_mod.quantize import quantized

IDS, MASK = tiny.token_ids(2, 12), mask_of("x" * 12, "x" * 8 + "....")
each_mixture = pytest.mark.parametrize("name", tiny.MIXTURES)
each_no_op = pytest.mark.parametrize(("name", "preset"), NO_OPS)
each_kind = pytest.mark.parametrize("preset", ["retrofit", "paper", *NO_OP_PRESETS])


@each_mixture
@pytest.mark.parametrize("training", [False, True])
def test_experts_see_only_the_kept_tokens(name, training):
    model, seen = tiny.routed(name, "paper").train(training), []
    expected = model(IDS).logits
    model.model.backbone.layers[3].mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    output = model(IDS, output_routing=True, output_router_logits=True)
    assert seen == [output.routing.decisions[1].sum()] == [len(output.router_logits[-1])]
    assert seen[0] < IDS.numel()
    close(output.logits, expected)


@each_no_op
@torch.no_grad()
def test_a_no_op_costs_nothing(name, preset):
    model = single(name, preset)
    (routed, spent), (_, dense) = counted(model, IDS), counted(model, IDS, budget=1.0)
    assert spent == routed.routing.projection_flops.sum()
    assert spent < 0.9 * dense
    assert 0 < routed.routing.shares[routed.routing.decisions].min() < 1


@each_pair(name=tiny.MIXTURES, preset=NO_OP_PRESETS, kernel=["eager", "grouped_mm", "batched_mm"])
@torch.no_grad()
def test_the_stock_expert_kernels_get_only_real_picks(name, preset, kernel):
    """A hook sends the work to the module, as an accelerator or an adapter does."""
    model, seen = single(name, preset), []
    expected = model(IDS, output_routing=True)
    model.set_experts_implementation(kernel)
    model.model.backbone.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    close(model(IDS).logits, expected.logits)
    assert seen[0].numel() == expected.routing.shares[0].sum() * model.config.text_config.num_experts_per_tok


@each_mixture
@torch.no_grad()
def test_no_ops_are_stock_experts_with_zero_weights(name):
    """The stock router has no bias, so here the no-ops have none. The first token would never take one."""
    model = build(name, "paper+no-ops", routed_layers=[3], budget=0.95)
    stock, layer, router = tiny.dense(name, dtype=torch.float64), 3, model.model.routes["experts_3"].router
    router.bias.fill_(-model.model.budget_table(model.config, 0.95)[0].threshold)
    block, scale = stock.model.layers[layer].mlp, stock.model.layers[layer].post_attention_layernorm.weight
    block.gate.weight.data = torch.cat([block.gate.weight, router.weight / scale])
    for stack in (block.experts.gate_up_proj, block.experts.down_proj):
        stack.data = torch.cat([stack, torch.zeros_like(stack[: len(router.weight)])])
    block.experts.num_experts = len(block.gate.weight)
    output = model(IDS, output_routing=True)
    assert output.routing.shares.mean() < 0.9
    close(output.logits[:, 1:], stock(IDS).logits[:, 1:])


@each_mixture
def test_the_balancing_loss_is_the_stock_models_at_budget_one(name):
    source = tiny.dense(name, dtype=torch.float64, router_aux_loss_coef=0.5).train()
    model, labels = tiny.wrap(source, budget=1.0).train(), IDS.masked_fill(MASK == 0, -100)
    ours, theirs = model(IDS, MASK, labels=labels), source(IDS, MASK, labels=labels, output_router_logits=True)
    close(ours.aux_loss, theirs.aux_loss)
    close(ours.loss, theirs.loss)
    assert ours.router_logits is None
    assert model.eval()(IDS).aux_loss is None
    close(model(IDS, output_router_logits=True).router_logits, source(IDS, output_router_logits=True).router_logits)


@each_kind
def test_the_balancing_loss_survives_routing(preset):
    model = build("mixtral", preset).train()
    output = model(IDS, MASK, labels=IDS, output_router_logits=True)
    close(output.aux_loss, load_balancing_loss_func(output.router_logits, 4, 2))
    close(output.loss, output.lm_loss + output.routing_loss + 0.001 * output.aux_loss)
    assert {f"model.backbone.layers.{layer}.mlp.gate.weight" for layer in range(4)} <= moved(model, output.aux_loss)
    halved = model(IDS, MASK, labels=IDS, num_items_in_batch=2 * (MASK.sum() - 2))
    close(2 * halved.loss, output.loss)


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(preset, reentrant):
    model = build("mixtral", preset).train()
    for layer in model.model.backbone.layers:
        layer.mlp.jitter_noise = 0.1

    def step():
        torch.manual_seed(0)
        return gradients(model, model(IDS, MASK, labels=IDS).loss)

    expected = step()
    assert expected.keys() == dict(model.named_parameters()).keys()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    close(step(), expected)


def test_jitter_is_the_stock_models():
    source, logits = tiny.dense("mixtral", dtype=torch.float64, router_jitter_noise=0.3), []
    for twin in (tiny.wrap(source, budget=1.0), source):
        torch.manual_seed(0)
        logits.append(twin.train()(IDS).logits)
    close(*logits)
    assert not torch.allclose(logits[0], source.eval()(IDS).logits, atol=1e-3)


@each_no_op
def test_the_language_model_loss_reaches_the_no_ops(name, preset):
    model = build(name, preset).train()
    assert {n for n, _ in model.named_parameters() if "routes" in n} <= moved(model, model(IDS, labels=IDS).lm_loss)


@each_mixture
def test_gradients_under_the_joint_softmax_equal_the_references(name):
    """For the last layer: a router's input is detached, and the reference's is not."""
    model = build(name, "paper+no-ops").train()
    logits = torch.stack([reference.forward(model, row).logits for row in IDS])
    expected = gradients(model, F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]))
    found = gradients(model, model(IDS, labels=IDS).lm_loss)
    names = [name for name in found if "layers.3.mlp" in name or "experts_3" in name]
    assert len(names) == 5
    close([found[name] for name in names], [expected[name] for name in names])


@each_mixture
@pytest.mark.parametrize("preset", ["paper", "paper+no-ops"])
@torch.no_grad()
def test_saving_loading_and_generating(name, preset, tmp_path):
    model = single(name, preset)
    model.save_pretrained(tmp_path)
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    options = {"max_new_tokens": 8, "eos_token_id": None}
    assert torch.equal(loaded.generate(IDS, **options), model.generate(IDS, use_cache=False, **options))


@each_kind
def test_lora_reaches_the_experts_or_says_that_it_does_not(preset):
    model = tiny.routed("olmoe", preset)
    with pytest.warns(UserWarning, match="leaves the experts as they are"):
        get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj"]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This LoRA")
        get_peft_model(tiny.routed("llama"), LoraConfig(target_modules=["q_proj"]))
        config = LoraConfig(r=2, target_modules=[], target_parameters=EXPERT_WEIGHTS, init_lora_weights=False)
        original, adapted = model(IDS).logits, get_peft_model(model, config).eval()
    logits = adapted(IDS).logits
    assert not torch.allclose(logits, original, atol=1e-3)
    close(adapted.merge_and_unload()(IDS).logits, logits)


@pytest.mark.parametrize(
    ("name", "fields", "complaint"),
    [
        ("llama", {}, "needs a mixture of experts"),
        ("qwen3_moe", {"routed_layers": [0, 1]}, r"Only layers \[0, 2, 3\] have experts"),
        ("mixtral", {"selection": "topk"}, "need selection='threshold'"),
        ("mixtral", {"bypass_rank": 4}, "need bypass_rank=0"),
        ("mixtral", {"gate": "sigmoid"}, '"softmax" or "none"'),
        ("mixtral", {"hold_budget": True}, "hold_budget does not work"),
        ("mixtral", {"units": "mlp", "gate": "softmax"}, 'needs units="experts"'),
        ("mixtral", {"units": ["attention", "experts"]}, '"experts" alone'),
    ],
)
def test_what_cannot_work_is_refused(name, fields, complaint):
    with pytest.raises(MoDError, match=complaint):
        MoDConfig(text_config=tiny.backbone_config(name), **{"units": "experts"} | fields)


def test_int8_does_not_pretend_to_cover_experts():
    with pytest.raises(MoDError, match="does not cover experts"):
        quantized(tiny.routed("mixtral"))
