"""The commands pick MPS on a Mac, which has no float64 and lacks some operators."""

import pytest
import tiny
import torch
from apple import DEVICE, Apple

from hf_mod.bench import bench
from hf_mod.convert import convert
from hf_mod.evaluate import evaluate
from hf_mod.finetune import finetune
from hf_mod.generate import generate

ON_DEVICE = {"device": str(DEVICE), "engine": "torch"}


@pytest.mark.parametrize(
    "fault", [torch.special.ndtri, torch.linalg.eigh, torch.Tensor.double, lambda x: x + torch.ones(2)]
)
def test_the_stand_in_refuses_only_on_the_device(fault):
    with Apple():
        there = torch.eye(2).to(DEVICE) / 2
        fault(there.cpu())
        with pytest.raises((NotImplementedError, TypeError, RuntimeError), match=r"MPS|two devices"):
            fault(there)


def test_the_first_run(source, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode does not reach other threads
    converted, tuned = tmp_path / "converted", tmp_path / "tuned"
    jobs = [
        lambda: convert(source, converted, data=text, budget=0.8, prompt_budget=0.6, tokens=512, **ON_DEVICE),
        lambda: finetune(converted, tuned, data=text, steps=2, **ON_DEVICE),
        lambda: evaluate(tuned, text, windows=2, budget=0.77, prompt_budget=0.55, **ON_DEVICE),
        lambda: bench(tuned, text, runs=1, new_tokens=2, **ON_DEVICE),
        lambda: generate(tuned, "The river rises in the hills", hold_budget=True, **ON_DEVICE),
    ]
    for job in jobs:
        with Apple() as device:
            job()
        assert "scaled_dot_product_attention" in device.ran


@pytest.mark.parametrize("routing", [{}, {"random_routing": True}])
def test_top_k_on_a_ragged_batch(routing):
    model, ids = tiny.routed(preset="paper", **routing).train(), tiny.token_ids(2, 12)
    mask = torch.arange(12) >= torch.tensor([[0], [3]])
    expected = model(ids, attention_mask=mask).logits
    with Apple():
        logits = model.to(DEVICE)(ids.to(DEVICE), attention_mask=mask.to(DEVICE)).logits
        assert logits.is_mps
    torch.testing.assert_close(logits, expected)
