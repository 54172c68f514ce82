"""Checkpoints as each format version saved them. They are never rewritten: a new version adds a folder."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_mod.finetune import finetune
from hf_mod.model.configuration_mod import FORMAT_VERSION

SAVED = Path(__file__).parent.parent / "checkpoints"
MODELS = sorted(file.parent for file in SAVED.glob("v*/*/config.json"))


def test_every_version_has_checkpoints():
    assert {folder.name for folder in SAVED.iterdir()} == {f"v{n}" for n in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: str(folder.relative_to(SAVED)))
def test_it_opens_whole_and_computes_what_it_did(folder, no_grad):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, output_loading_info=True)
    assert not any(info.values())
    expected = load_file(folder / "expected.safetensors")
    for name, budget in (("own", None), ("other", 0.85)):
        output = model(expected["ids"], budget=budget, prompt_length=expected.get("prompt_length"), output_routing=True)
        assert torch.equal(output.routing.decisions, expected[f"{name}.decisions"])
        assert output.routing.shares.min() < 1
        torch.testing.assert_close(output.logits.float(), expected[f"{name}.logits"], atol=1e-4, rtol=1e-4)


def test_question_routing_computes_what_it_did(no_grad):
    model = AutoModelForCausalLM.from_pretrained(SAVED / "v3/llama-questions", dtype=torch.float64)
    expected = load_file(SAVED / "v3/llama-questions/expected.safetensors")
    ids = expected["auto.ids"]
    output = model(ids, budget=1.0, prompt_length=ids.shape[1], logits_to_keep=1, output_routing=True)
    assert torch.equal(output.routing.decisions, expected["auto.decisions"])
    assert not output.routing.decisions.all()
    torch.testing.assert_close(output.logits.float(), expected["auto.logits"], atol=1e-4, rtol=1e-4)


def test_a_version_1_adapter_computes_what_it_did(no_grad):
    base = AutoModelForCausalLM.from_pretrained(SAVED / "v1/llama-retrofit", dtype=torch.float64)
    model, expected = (
        PeftModel.from_pretrained(base, SAVED / "v1/adapter"),
        load_file(SAVED / "v1/adapter/expected.safetensors"),
    )
    torch.testing.assert_close(
        model(input_ids=expected["ids"]).logits.float(), expected["logits"], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("version", "model"), [("v1", "llama-retrofit"), ("v2", "llama-converted")])
def test_a_saved_run_goes_on_as_it_did(version, model, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED / version / "run", tmp_path / "run"))
    tiny.tokenizer().save_pretrained(shutil.copytree(SAVED / version / model, "model"))
    finetune("model", "out", resume=True)
    ours, theirs = (
        [json.loads(row)[key] for row in Path(name).read_text().splitlines() for key in ("loss", "lm_loss")]
        for name in ("out/metrics.jsonl", "expected.jsonl")
    )
    assert ours == pytest.approx(theirs, rel=1e-2)
