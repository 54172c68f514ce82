"""Checkpoints as each format version saved them. They are never rewritten: a new version adds a folder."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_mod.configuration_mod import FORMAT_VERSION

SAVED = Path(__file__).parent.parent / "checkpoints"


def test_every_version_has_checkpoints():
    assert {folder.name for folder in SAVED.iterdir()} == {f"v{n}" for n in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("folder", sorted(SAVED.glob("v*/*")), ids=lambda folder: str(folder.relative_to(SAVED)))
def test_it_opens_whole_and_computes_what_it_did(folder, no_grad):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, output_loading_info=True)
    assert not any(info.values())
    expected = load_file(folder / "expected.safetensors")
    for name, budget in (("own", None), ("other", 0.85)):
        output = model(expected["ids"], budget=budget, output_routing=True)
        assert torch.equal(output.routing.decisions, expected[f"{name}.decisions"])
        assert not output.routing.decisions.all()
        torch.testing.assert_close(output.logits.float(), expected[f"{name}.logits"], atol=1e-4, rtol=1e-4)
