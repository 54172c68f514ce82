"""Saving, loading and casting."""

import json

import pytest
import tiny
import torch
from cases import close, each_backbone, each_preset, llama_and_gpt2, single
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_mod import MoDConfig, MoDError, MoDForCausalLM, MoDModel

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(2, 12)


def load(folder, kind=AutoModelForCausalLM, engine="torch", **options):
    model, info = kind.from_pretrained(folder, output_loading_info=True, engine=engine, **options)
    assert not any(info.values()), info
    return model


def routing_tensors(model):
    return {name: t.clone() for name, t in model.state_dict().items() if "backbone" not in name and "head" not in name}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@each_backbone
@each_preset
def test_save_and_reload_is_bit_exact(name, preset, tmp_path):
    model = single(name, preset, causal="predictor" if preset == "paper" else "router")
    model.model.budget_table.thresholds.add_(0.1)  # or a table that was not loaded would pass
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert type(loaded) is MoDForCausalLM
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mod"
    assert routing_tensors(model).keys() <= load_file(tmp_path / "model.safetensors").keys()
    same(loaded.state_dict(), model.state_dict())
    same(loaded(IDS).logits, model(IDS).logits)
    tied = loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert tied == tiny.backbone_config(name).tie_word_embeddings


@llama_and_gpt2
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_routing_stays_in_float32(name, dtype, tmp_path):
    model = single(name, selection="topk", causal="predictor")
    expected = routing_tensors(model)
    model.save_pretrained(tmp_path / "single")
    model.half() if dtype == torch.float16 else model.to(dtype)
    model.save_pretrained(tmp_path / "half")
    for halved in (model, load(tmp_path / "single", dtype=dtype), load(tmp_path / "half")):
        assert halved.dtype == dtype
        assert {p.dtype for p in halved.model.backbone.parameters()} == {dtype}
        same(routing_tensors(halved), expected)
        assert halved(IDS).logits.isfinite().all()


@llama_and_gpt2
@each_preset
def test_auto_model_is_the_decoder_without_its_head(name, preset, tmp_path):
    model = single(name, preset)
    model.save_pretrained(tmp_path / "whole")
    decoder = load(tmp_path / "whole", AutoModel)
    assert type(decoder) is MoDModel
    same(model.lm_head(decoder(IDS).last_hidden_state), model(IDS).logits)
    decoder.save_pretrained(tmp_path / "decoder")
    same(load(tmp_path / "decoder", AutoModel).state_dict(), decoder.state_dict())


@each_preset
@pytest.mark.parametrize("budget", [0.83, 1.0])
def test_a_budget_given_at_loading_or_saved(preset, budget, tmp_path):
    model = single(preset=preset)
    model.save_pretrained(tmp_path / "before")
    before = model(IDS).logits
    model.set_budget(budget)
    model.save_pretrained(tmp_path / "after")
    assert not torch.equal(model(IDS).logits, before)
    same(load(tmp_path / "before", budget=budget)(IDS).logits, model(IDS).logits)
    same(load(tmp_path / "after")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(("budget", "reason"), [(0, "above 0"), (1.5, "at most 1"), (0.01, "lower than")])
def test_a_bad_budget_is_refused_at_loading(budget, reason, tmp_path):
    tiny.routed().save_pretrained(tmp_path)
    with pytest.raises(MoDError, match=reason):
        load(tmp_path, budget=budget)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_attention_function_is_chosen_at_loading_or_later(attention, tmp_path):
    tiny.routed().save_pretrained(tmp_path)
    model = load(tmp_path, attn_implementation=attention)
    config = model.model.backbone.layers[0].self_attn.config
    assert config._attn_implementation == attention
    model.set_attn_implementation(other := "eager" if attention == "sdpa" else "sdpa")
    assert config._attn_implementation == other


def test_gemma2_refuses_sdpa_which_has_no_soft_cap(tmp_path):
    tiny.routed("gemma2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="scaled_dot_product_attention"):
        load(tmp_path, attn_implementation="sdpa")


def test_a_newer_format_is_refused(tmp_path):
    config = tiny.routed().config
    config.format_version += 1
    config.save_pretrained(tmp_path)
    with pytest.raises(MoDError, match="Upgrade hf-mod"):
        AutoConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_wrapping_a_live_models_config_leaves_it_causal(attention):
    source = tiny.dense(attention=attention)
    before = source(IDS).logits
    MoDForCausalLM(MoDConfig(text_config=source.config))
    assert source.config._attn_implementation == attention
    same(source(IDS).logits, before)
    close(source(IDS[:, :5]).logits, before[:, :5])


@llama_and_gpt2
def test_a_resized_vocabulary_survives_saving(name, tmp_path):
    model = single(name)
    before = model(IDS).logits
    model.resize_token_embeddings(300, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.config.vocab_size == loaded(IDS).logits.shape[-1] == 300
    close(loaded(IDS).logits[..., : tiny.VOCABULARY], before)


@llama_and_gpt2
def test_offloaded_weights(name, tmp_path):
    """With engine="auto", which has to leave them to the PyTorch reference."""
    model = single(name)
    model.save_pretrained(tmp_path)
    placement = {"device_map": "auto", "max_memory": {"cpu": 90_000}, "offload_folder": tmp_path / "offloaded"}
    loaded = load(tmp_path, engine="auto", **placement)
    assert "disk" in loaded.hf_device_map.values()
    close(loaded(IDS).logits, model(IDS).logits)
