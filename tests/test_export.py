"""Ways out: the plain dense model, and other packages' quantisers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from commands import python_path
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_mod.checkpoint.loading import load_model
from hf_mod.export import export
from hf_mod.finetune import finetune
from hf_mod.quantize import quantized

IDS = tiny.token_ids(2, 40)
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", ["llama", "llama-3", "gpt2", "gemma2", "mixtral"])
def test_the_export_is_the_stock_model_again(name, run, tmp_path):
    source = tiny.dense(name, dtype=torch.bfloat16)
    model = tiny.wrap(source)
    model.generation_config.budget, model.generation_config.repetition_penalty = 0.8, 1.2
    tiny.save(tmp_path / "routed", model)
    (tmp_path / "routed" / "LICENSE").write_text("Terms")
    out = tmp_path / "dense"
    assert run("export", tmp_path / "routed", out).status == 0
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert type(loaded) is type(source)
    torch.testing.assert_close(loaded.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert not list(out.glob("*.py"))
    assert "auto_map" not in (out / "config.json").read_text()
    assert json.loads((out / "generation_config.json").read_text()).get("budget") is None
    assert loaded.generation_config.repetition_penalty == 1.2
    assert (AutoTokenizer.from_pretrained(out).chat_template, (out / "LICENSE").read_text()) == (
        tiny.CHAT_TEMPLATE,
        "Terms",
    )


@pytest.mark.parametrize("options", [{"train": "all"}, {"train": "lora", "adapter": True}])
def test_a_trained_backbone_is_exported_as_trained(options, converted, source, text, tmp_path):
    with torch.enable_grad():
        finetune(converted, tmp_path / "tuned", data=text, steps=3, mix=0, keep="last", backbone_rate=0.01, **options)
    export(tmp_path / "tuned", tmp_path / "dense")
    logits, original = (AutoModelForCausalLM.from_pretrained(each)(IDS).logits for each in (tmp_path / "dense", source))
    torch.testing.assert_close(
        logits, load_model(tmp_path / "tuned", None, None)(IDS, budget=1.0).logits, atol=1e-4, rtol=0
    )
    assert not torch.allclose(logits, original, atol=1e-2)


def test_what_cannot_be_exported_is_refused(run, source, converted, tmp_path):
    quantized(tiny.routed()).save_pretrained(tmp_path / "int8")
    assert "int8" in run("export", tmp_path / "int8", tmp_path / "out").err
    assert "not a routed model" in run("export", source, tmp_path / "out").err
    assert "already exists" in run("export", converted, tmp_path).err
    assert not Path(tmp_path / "out").exists()


QUANTISED = """
import torch, hf_mod
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig
from torchao.quantization import Int8WeightOnlyConfig

torch.set_grad_enabled(False)
load, ids = AutoModelForCausalLM.from_pretrained, torch.arange(10, 90).view(2, 40)
for method in TorchAoConfig(Int8WeightOnlyConfig()), BitsAndBytesConfig(load_in_4bit=True):
    model, stock = (load(name, quantization_config=method, device_map="cpu") for name in ("routed", "dense"))
    assert type(model.model.backbone.layers[0].mlp.up_proj.weight) is not torch.nn.Parameter
    torch.testing.assert_close(model.model.prompt_routes.state_dict(), load("routed").model.prompt_routes.state_dict())
    assert torch.cosine_similarity(model(ids, budget=1.0).logits.flatten(), stock(ids).logits.flatten(), 0) > 0.995
    assert model(ids, prompt_length=30, output_routing=True).routing.budget < 0.85
    assert model.generate(ids[:1], max_new_tokens=3, min_new_tokens=3).shape == (1, 43)
"""


def test_torchao_and_bitsandbytes_leave_the_routers_alone(tmp_path):
    """.ci/install.py keeps torchao in a folder of its own."""
    apart = Path(sys.prefix, "apart")
    if not apart.exists() and not os.environ.get("CI"):
        pytest.importorskip("torchao")
    (dense := tiny.dense(hidden_size=64, intermediate_size=128)).save_pretrained(tmp_path / "dense")
    tiny.wrap(dense, prompt_budget=0.6, prompt_tail=4).save_pretrained(tmp_path / "routed")
    environment = os.environ | {"PYTHONPATH": python_path(apart), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", QUANTISED]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
