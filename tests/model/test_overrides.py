"""Settings that are given at load time or in a generation config take effect, and old libraries are refused."""

import re
import tomllib
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from hf_mod import MoDError, MoDForCausalLM
from hf_mod.model import versions
from hf_mod.model.trace import Trace

IDS = tiny.token_ids(1, 40)
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
DYNAMIC = LINEAR | {"rope_type": "dynamic"}

pytestmark = pytest.mark.usefixtures("no_grad")


def through_a_config(folder, **overrides):
    config = AutoConfig.from_pretrained(folder)
    for name, value in overrides.items():
        setattr(config, name, value)
        assert getattr(config, name) == value
    return AutoModelForCausalLM.from_pretrained(folder, config=config)


@pytest.mark.parametrize(
    "load", [AutoModelForCausalLM.from_pretrained, MoDForCausalLM.from_pretrained, through_a_config]
)
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama", {"rope_scaling": LINEAR}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 8}),
        ("mistral", {"sliding_window": 9}),
    ],
)
def test_an_override_reaches_the_backbone_and_is_saved(name, overrides, load, tmp_path):
    tiny.dense(name).save_pretrained(tmp_path / "dense")
    tiny.routed(name).save_pretrained(tmp_path / "routed")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **overrides)(IDS).logits
    assert not torch.allclose(expected, tiny.dense(name)(IDS).logits, atol=1e-2)
    model = load(tmp_path / "routed", **overrides)
    model.save_pretrained(tmp_path / "again")
    for each in model, load(tmp_path / "again"):
        torch.testing.assert_close(each(IDS, budget=1.0).logits, expected, atol=1e-4, rtol=1e-4)


def spent(model, **options):
    """The FLOPs of the prompt's pass and of each step."""
    model.generate(IDS, max_new_tokens=6, min_new_tokens=6, do_sample=False, trace=(trace := Trace()), **options)
    return [float(report.flops.sum()) for report in trace.reports()]


@pytest.mark.parametrize("name", ["budget", "prompt_budget"])
def test_a_budget_in_a_generation_config_is_used_unless_another_is_asked_for(name, tmp_path):
    model = tiny.routed(prompt_budget=0.7)
    usual, low, high = spent(model), spent(model, **{name: 0.5}), spent(model, **{name: 0.9})
    assert usual != low != high
    assert spent(model, generation_config=GenerationConfig(**{name: 0.5})) == low
    setattr(model.generation_config, name, 0.5)
    assert (spent(model), spent(model, **{name: 0.9})) == (low, high)
    model.save_pretrained(tmp_path)
    assert spent(AutoModelForCausalLM.from_pretrained(tmp_path)) == low
    assert spent(AutoModelForCausalLM.from_pretrained(tmp_path, **{name: 0.9})) == high
    getattr(model, f"set_{name}")(0.9)
    assert spent(model) == high


@pytest.mark.parametrize(("version", "refused"), [("5.21.0", True), ("5.3.0.dev0", True), ("5.100.0", False)])
def test_an_old_transformers_is_refused(version, refused, monkeypatch):
    monkeypatch.setattr(versions.transformers, "__version__", version)
    if refused:
        with pytest.raises(MoDError, match=f"needs transformers 5.24 or later, not {version}"):
            versions.check_versions()
    else:
        versions.check_versions()


def test_the_copied_code_asks_for_what_the_package_does(converted):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    bounds = dict(re.findall(r"(\w+)>=(\d+\.\d+)", " ".join(project["dependencies"])))
    assert {name: bounds[name] for name in versions.LOWEST} == versions.LOWEST
    assert (converted / "versions.py").is_file()
    assert f"Transformers ({bounds[transformers.__name__]} or later)" in (converted / "README.md").read_text()
