"""Both kinds of MoDE through the commands."""

from functools import cache

import pytest
import tiny
import torch
from runs import history, weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.checkpoint.loading import load_model
from hf_mod.convert import convert
from hf_mod.evaluate import evaluate
from hf_mod.finetune import finetune

IDS = tiny.token_ids(2, 20)
KINDS = {"staged": {}, "integrated": {"units": "experts"}}


@pytest.fixture(scope="module")
def convert_once(text, tmp_path_factory):
    @cache
    def convert_once(name, kind):
        folder = tmp_path_factory.mktemp("mode")
        tiny.save_dense(folder / "dense", name, max_position_embeddings=64)
        convert(folder / "dense", folder / "routed", data=text, budget=0.8, routing=KINDS[kind])
        return folder / "routed"

    return convert_once


@pytest.fixture
def mode(request, convert_once):
    return convert_once(*request.param.split("-"))


def modes(*names):
    return pytest.mark.parametrize("mode", names, indirect=True)


@modes(*(f"{name}-{kind}" for name in tiny.MIXTURES for kind in KINDS))
def test_conversion_keeps_the_source_and_realises_each_budget(mode, text, run, tmp_path):
    assert any(".experts.0." in name for name in weights(mode.parent / "dense"))
    source, model = (AutoModelForCausalLM.from_pretrained(folder) for folder in (mode.parent / "dense", mode))
    torch.testing.assert_close(model.model.backbone.state_dict(), source.model.state_dict(), atol=0, rtol=0)
    low, high = (evaluate(mode, text, budget=budget, windows=40) for budget in (0.7, 0.9))
    assert (low["realised_budget"], high["realised_budget"]) == pytest.approx((0.7, 0.9), abs=0.05)  # windows vary
    assert low["kl"] > high["kl"]
    assert run("generate", mode, "Hello", "--max-new-tokens", 4).status == 0
    assert run("routes", mode, "--text", "Hello there", "--out", tmp_path / "routes.html").status == 0


@modes("mixtral-integrated", "qwen3_moe-staged", "olmoe-integrated")
def test_lora_trains_the_experts_merged_or_as_an_adapter(mode, text, tmp_path):
    options = {"data": text, "train": "lora", "steps": 4, "backbone_rate": 1e-2, "lora_rank": 2, "length": 32}
    finetune(mode, tmp_path / "merged", keep="last", **options)
    finetune(mode, tmp_path / "adapter", keep="last", adapter=True, **options)
    before, after = weights(mode), weights(tmp_path / "merged")
    experts = [name for name in before if ".experts." in name]
    assert experts
    assert not any(torch.equal(before[name], after[name]) for name in experts)
    assert history(tmp_path / "merged")[0]["balancing_loss"] > 0
    merged, adapter = (load_model(tmp_path / name, "cpu", None) for name in ("merged", "adapter"))
    torch.testing.assert_close(merged(IDS).logits, adapter(IDS).logits, atol=1e-4, rtol=1e-4)


@modes("mixtral-staged", "qwen3_moe-integrated", "olmoe-staged")
def test_routers_train_alone_from_a_checkpoint_that_transformers_saved(mode, text, tmp_path):
    AutoModelForCausalLM.from_pretrained(mode).save_pretrained(tmp_path / "saved", max_shard_size=20_000)
    tiny.tokenizer().save_pretrained(tmp_path / "saved")
    finetune(tmp_path / "saved", tmp_path / "out", data=text, steps=3, length=32, keep="last")
    before, after = weights(mode), weights(tmp_path / "out")
    assert before.keys() == after.keys()
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"routes", "budget_table"}
    assert "balancing_loss" not in history(tmp_path / "out")[0]


def test_calibrated_no_ops_do_less_damage_than_random_ones(text, tmp_path):
    source = tiny.save_dense(tmp_path / "dense", "mixtral", max_position_embeddings=64)
    fitted = evaluate(convert(source, tmp_path / "out", data=text, routing={"units": "experts"}), text)
    fresh = evaluate(tiny.wrap(tiny.dense("mixtral"), units="experts"), text, tokenizer=tiny.tokenizer(), length=64)
    assert fitted["realised_budget"] < fresh["realised_budget"] + 0.05
    assert fitted["kl"] < 0.9 * fresh["kl"]


@pytest.mark.parametrize("damage", ["missing", "reshaped"])
def test_a_damaged_expert_is_named(damage, tmp_path):
    file = tiny.save_dense(tmp_path / "dense", "olmoe") / "model.safetensors"
    tensors, name = load_file(file), "model.layers.2.mlp.experts.3.up_proj.weight"
    tensors |= {name: tensors.pop(name)[1:]} if damage == "reshaped" else {"unused": tensors.pop(name)}
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(MoDError, match=r"layers\.2\.mlp\.experts (is missing|differ in shape)"):
        convert(tmp_path / "dense", tmp_path / "out", calibrate=False)
    assert not (tmp_path / "out").exists()
