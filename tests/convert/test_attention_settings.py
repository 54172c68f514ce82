"""A config's settings of attention mean to a routed model what they mean to the source's own class."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from hf_mod import MoDConfig, MoDError
from hf_mod.checkpoint.wrapping import attach_routing
from hf_mod.convert import convert, output
from hf_mod.export import export
from hf_mod.generate import generate
from hf_mod.model.families import FAMILIES

IDS = tiny.token_ids(1, 90)
LONG_WINDOW = 60  # the converter's check runs fewer tokens
MIXED = ["full_attention", "sliding_attention"] * 2
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
load = AutoModelForCausalLM.from_pretrained

pytestmark = pytest.mark.usefixtures("no_grad")


def edit_config(folder, inner=False, **changes):
    config = json.loads((folder / "config.json").read_text())
    (config["text_config"] if inner else config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


def same(model, source, **options):
    torch.testing.assert_close(model(IDS, **options).logits, source(IDS, use_cache=False).logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_windows_follow_the_class_in_memory_and_in_a_checkpoint(name, tmp_path):
    dense = tiny.dense(name, sliding_window=LONG_WINDOW, layer_types=MIXED)
    wrapped = attach_routing(dense, MoDConfig(text_config=dense.config))
    same(wrapped, dense, budget=1.0, engine="torch")
    wrapped.save_pretrained(tmp_path)
    edit_config(tmp_path, inner=True, sliding_window=LONG_WINDOW, layer_types=MIXED)
    same(load(tmp_path), dense, budget=1.0, engine="torch")


@pytest.mark.parametrize("name", ["mistral", "phi3", "llama"])
def test_a_folder_converts_as_transformers_loads_it(name, tmp_path):
    edit_config(tiny.save_dense(tmp_path / "dense", name), sliding_window=LONG_WINDOW, layer_types=MIXED)
    same(convert(tmp_path / "dense", calibrate=False), load(tmp_path / "dense"), engine="torch")


def test_a_stray_setting_does_not_change_the_class_of_an_export(tmp_path):
    dense = tiny.dense("mistral", layer_types=MIXED)
    convert(dense, tmp_path / "routed", calibrate=False, load=False)
    export(tmp_path / "routed", tmp_path / "out")
    same(load(tmp_path / "out"), dense)


def test_the_check_reaches_past_a_long_window(monkeypatch):
    monkeypatch.setitem(FAMILIES, "qwen3", replace(FAMILIES["qwen3"], windows="all"))
    for module in "checkpoint.source.model", "model.configuration_mod":
        monkeypatch.setattr(f"hf_mod.{module}.drop_unread_settings", lambda config: None)
    with pytest.raises(MoDError, match="differs from its source"):
        convert(tiny.dense("qwen3", sliding_window=4096), calibrate=False)


def test_the_check_compares_the_size_of_the_window(tmp_path, monkeypatch):
    write = output.write_checkpoint
    monkeypatch.setattr(
        output, "write_checkpoint", lambda to, *rest: (write(to, *rest), edit_config(to, True, sliding_window=2048))[0]
    )
    with pytest.raises(MoDError, match="differs from its source"):
        convert(tiny.dense("mistral", sliding_window=4096), tmp_path / "out", calibrate=False)


@pytest.mark.parametrize("value", [False, None])
def test_a_model_that_is_not_causal_is_refused(value, tmp_path):
    edit_config(tiny.save_dense(tmp_path / "dense"), is_causal=value)
    tiny.routed().save_pretrained(tmp_path / "routed")
    edit_config(tmp_path / "routed", inner=True, is_causal=value)
    patched = tiny.dense()
    patched.model.layers[2].self_attn.is_causal = value
    for attempt in (
        lambda: convert(tmp_path / "dense", calibrate=False),
        lambda: convert(patched, calibrate=False),
        lambda: MoDConfig(text_config=tiny.backbone_config(is_causal=value)),
        lambda: load(tmp_path / "routed"),
    ):
        with pytest.raises(MoDError, match="is_causal"):
            attempt()


def test_a_config_that_its_own_class_cannot_run_is_refused(tmp_path):
    edit_config(tiny.save_dense(tmp_path / "dense", "qwen2"), use_sliding_window=False)
    with pytest.raises(MoDError, match="sliding_window"):
        convert(tmp_path / "dense", calibrate=False)


@pytest.mark.parametrize("where", ["source", "loading", "config.json", "text_config"])
def test_yarn_lengthens_the_context_and_keeps_the_base_frequency(where, tmp_path):
    plain, routed = {"rope_type": "default", "rope_theta": 300.0}, tmp_path / "routed"
    dense = tiny.dense("qwen3", max_position_embeddings=40, rope_parameters=plain | YARN)
    source = dense if where == "source" else tiny.dense("qwen3", max_position_embeddings=40, rope_parameters=plain)
    convert(source, routed, calibrate=False, tokenizer=tiny.tokenizer(), load=False)
    if where in ("config.json", "text_config"):
        edit_config(routed, inner=where == "text_config", rope_scaling=YARN)
    model = load(routed, engine="torch", **{"rope_scaling": YARN} if where == "loading" else {})
    assert (model.config.max_position_embeddings, model.config.text_config.max_position_embeddings) == (128, 40)
    same(model, dense)
    generate(model, "a" * 100, max_new_tokens=2, chat=False)
    with pytest.raises(MoDError, match="128"):
        generate(model, "a" * 128, max_new_tokens=2, chat=False)


@pytest.mark.parametrize(
    ("name", "limit", "scaling", "context"),
    [
        ("qwen2", 200, YARN, 200),
        ("qwen2", 16, YARN, 16),
        ("qwen2", 32, {"type": "yarn", "factor": 2.0}, 64),
        ("gemma3_text", 32, YARN, 128),
        ("llama", 32, {"rope_type": "linear", "factor": 4.0}, 32),
    ],
)
def test_the_context_of_other_scalings(name, limit, scaling, context):
    config = MoDConfig(text_config=tiny.backbone_config(name, max_position_embeddings=limit))
    config.rope_scaling = scaling
    assert config.max_position_embeddings == MoDConfig.from_dict(config.to_dict()).max_position_embeddings == context
