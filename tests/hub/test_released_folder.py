"""A whole folder as a release wrote it, with that release's own model code and card, whose files have other names."""

import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, dynamic_module_utils

from hf_mod import MoDForCausalLM
from hf_mod.export import export
from hf_mod.finetune import finetune
from hf_mod.hub import push

SAMPLE = Path(__file__).parent.parent / "checkpoints" / "v2" / "llama-converted"
EXPECTED = load_file(SAMPLE / "expected.safetensors")
REPO = "owner/routed"


@pytest.fixture
def released(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "released", ignore=shutil.ignore_patterns("expected.*", "*.zip"))
    with ZipFile(SAMPLE / "other-files.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def on_its_own_code(tmp_path, monkeypatch):
    """Loads a model as Transformers does where the package is missing."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not Path(each, "transformers_modules").exists()])
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)  # another test's, from another folder

    def load(name):
        copied = dynamic_module_utils.get_class_from_dynamic_module("modeling_mod.MoDForCausalLM", name)
        assert not issubclass(copied, MoDForCausalLM)
        return copied.from_pretrained(name)

    return load


@torch.no_grad()
def computes_what_it_did(model):
    logits = model(EXPECTED["ids"], prompt_length=EXPECTED["prompt_length"]).logits
    torch.testing.assert_close(logits, EXPECTED["own.logits"], atol=1e-3, rtol=1e-3)


def code(files):
    return {name: content for name, content in files.items() if name.endswith(".py")}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("by_its_own_code", [False, True])
def test_it_is_pushed_whole(by_its_own_code, hub, released, on_its_own_code):
    on_its_own_code(released).push_to_hub(REPO) if by_its_own_code else push(released, REPO)
    assert hub.files(REPO).keys() == contents(released).keys()
    assert code(hub.files(REPO)) == code(contents(released))
    card = hub.files(REPO)["README.md"].decode()
    assert (card.count("## Usage"), card.count("## Results")) == (1, 1)
    computes_what_it_did(on_its_own_code(REPO))


def test_saving_over_it_brings_todays_code(hub, released, converted, on_its_own_code):
    computes_what_it_did(on_its_own_code(released))  # which puts the old code into Transformers' cache
    AutoModelForCausalLM.from_pretrained(released).save_pretrained(released)
    computes_what_it_did(on_its_own_code(released))
    push(released, REPO)
    assert code(hub.files(REPO)).keys() == code(contents(converted)).keys()


def test_it_is_exported_and_fine_tuned(released, converted, text, on_its_own_code, tmp_path, no_grad):
    export(released, tmp_path / "dense")
    assert not code(contents(tmp_path / "dense"))
    with torch.enable_grad():
        finetune(released, tmp_path / "tuned", data=text, prompt_budget=0.625, steps=2, length=64, mix=0, keep="last")
    assert code(contents(tmp_path / "tuned")).keys() == code(contents(converted)).keys()
    assert (tmp_path / "tuned" / "README.md").read_text().count("## Usage") == 1
    dense, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), EXPECTED["ids"]
    for folder in released, tmp_path / "tuned":
        torch.testing.assert_close(
            on_its_own_code(folder)(ids, budget=1.0).logits, dense(ids).logits, atol=1e-4, rtol=0
        )
