"""LoRA and hooks on the backbone's modules: the routed layers must not go around them."""

import pytest
import tiny
import torch
from cases import build, check_batch, close, each_preset, llama_and_gpt2, single
from peft import LoraConfig, PeftModel, get_peft_model

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:fan_in_fan_out")]
IDS = tiny.token_ids(2, 12)


def with_lora(model, **options):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(model, config).eval()


@llama_and_gpt2
def test_all_linear_lora_leaves_the_routing_alone(name):
    model = with_lora(tiny.routed(name, selection="topk", causal="predictor"))
    adapted = [path for path, _ in model.named_modules() if path.endswith("lora_A")]
    assert len(adapted) == tiny.DEPTH * {"llama": 7, "gpt2": 4}[name]
    assert all(".backbone." in path for path in adapted)


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3"])
@each_preset
def test_lora_equals_its_merged_weights(name, preset):
    original, model = build(name, preset)(IDS).logits, with_lora(build(name, preset))
    adapted, text = model(input_ids=IDS).logits, model.generate(input_ids=IDS, max_new_tokens=3)
    assert not torch.allclose(adapted, original, atol=1e-2)
    with model.disable_adapter():
        close(model(input_ids=IDS).logits, original)
    merged = model.merge_and_unload()
    close(adapted, check_batch(merged, IDS).logits)
    assert torch.equal(merged.generate(IDS, max_new_tokens=3), text)


def test_routers_and_bypasses_can_be_saved_with_an_adapter(tmp_path):
    model = with_lora(tiny.routed(), modules_to_save=["router", "bypass"])
    before = model(input_ids=IDS).logits
    for path, parameter in model.named_parameters():
        if "modules_to_save" in path:
            parameter.neg_()
    after = model(input_ids=IDS).logits
    assert not torch.allclose(after, before, atol=1e-2)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    close(PeftModel.from_pretrained(tiny.routed(), tmp_path)(input_ids=IDS).logits, after)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(("llama", f"layers.1.self_attn.{part}_proj") for part in "qkvo"),
        *(("llama", f"layers.1.{part}") for part in ("mlp", "mlp.up_proj", "mlp.down_proj", "input_layernorm")),
        *(("gpt2", f"h.1.{part}") for part in ("attn.c_attn", "attn.c_proj", "mlp", "mlp.c_fc", "ln_2")),
        ("phi3", "layers.1.self_attn.qkv_proj"),
    ],
)
@each_preset
def test_a_hook_takes_effect(name, path, preset):
    """In float32, where the norms have a shortcut too. A hook that doubles an output is like doubled weights."""
    hooked, doubled = build(name, preset, torch.float32), single(name, preset)
    hooked.model.backbone.get_submodule(path).register_forward_hook(lambda module, inputs, output: 2 * output)
    module = doubled.model.backbone.get_submodule(path)
    if path.endswith("mlp"):
        module = module.c_proj if name == "gpt2" else module.down_proj
    for parameter in module.parameters():
        parameter.mul_(2)
    close(hooked(IDS).logits, doubled(IDS).logits)
