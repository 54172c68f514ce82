"""`hf-mod convert --prompt-budget auto`, from the flag to a checkpoint that skims by itself."""

import json
import subprocess
import sys

import pytest
import tiny

from hf_mod.calibration import question_check
from hf_mod.calibration.synthetic import long_prompts
from hf_mod.checkpoint.recipe import read_steps

WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["hf_mod"] = None
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
gate = model.model.question_router.gate
assert gate.radius > 0
gate.probe.bias.data.fill_(100), gate.radius.data.fill_(1000)
output = model.generate(torch.arange(700)[None] % 256, max_new_tokens=2, return_dict_in_generate=True)
assert output.cache.layers[0].skim.readings[0].skimmed.sum() > 20
"""


@pytest.fixture
def converting(run, tmp_path, text, monkeypatch):
    for name in "ASKED", "UNANSWERED", "OTHERS":
        monkeypatch.setattr(long_prompts, name, 2)
    monkeypatch.setattr(question_check, "ANSWER_TOKENS", 2)
    source, out = tiny.save_dense(tmp_path / "dense", max_position_embeddings=2048), tmp_path / "out"

    def converting():
        result = run("convert", source, out, "--prompt-budget", "auto", "--tokens", 2048, "--data", text, "--mix", 0)
        assert result.status == 0, result.err
        config, card = json.loads((out / "config.json").read_text()), (out / "README.md").read_text()
        return result.out, config, card, read_steps(out)[-1].checks["question_routing"]

    return converting


def test_a_model_that_cannot_be_skimmed_safely_runs_dense_and_says_why(converting):
    said, config, card, check = converting()
    assert config["prompt_budget"] is None
    assert all(f"cannot be skimmed safely: {check['unsafe']}" in each for each in (said, card))
    assert "--prompt-budget 0.625" in said
    assert "Not calibrated" not in said
    assert "it runs dense" in card


def test_a_model_that_passes_the_check_skims_with_its_own_code(converting, monkeypatch, tmp_path):
    for name in "FEWEST_RIGHT", "LEAST_SKIMMED", "LEAST_KEPT":
        monkeypatch.setattr(question_check, name, 0)
    said, config, card, check = converting()
    assert (config["prompt_budget"], config["format_version"], check["unsafe"]) == ("auto", 3, None)
    assert all(f"Right answers, of {check['questions']}" in each for each in (said, card))
    assert "--prompt-budget auto" in card
    assert "at a cost" not in said
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, tmp_path / "out"], check=True)


def test_a_prompt_budget_is_a_number_or_auto(run, source, tmp_path):
    assert "neither a number nor auto" in run("convert", source, tmp_path / "out", "--prompt-budget", "half").err
    assert "needs a context of" in run("convert", source, tmp_path / "out", "--prompt-budget", "auto").err
