import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from hf_mod import MoDError
from hf_mod.convert import convert
from hf_mod.evaluate import evaluate
from hf_mod.finetune import finetune
from hf_mod.finetune.distillation import Distillation


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(converted, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "out"
    finetune(converted, out, data=text, steps=60, batch_size=2, learning_rate=2e-3)
    return out


def test_training_brings_the_model_closer_to_dense_at_the_budget(text, tmp_path):
    """From random routing: on a random backbone, calibration leaves little to learn."""
    tiny.wrap(tiny.dense(max_position_embeddings=128)).save_pretrained(tmp_path / "fresh")
    tiny.tokenizer().save_pretrained(tmp_path / "fresh")
    finetune(tmp_path / "fresh", tmp_path / "out", data=text, steps=40, learning_rate=1e-2)
    before, after = evaluate(tmp_path / "fresh", text), evaluate(tmp_path / "out", text)
    assert after["realised_budget"] == pytest.approx(0.75, abs=0.01)
    assert after["kl"] < 0.7 * before["kl"]


@pytest.mark.parametrize("budget", [0.45, 0.6, 0.85, 0.97])
def test_the_other_budgets_hold_after_training(trained, text, budget):
    assert evaluate(trained, text, budget=budget)["realised_budget"] == pytest.approx(budget, abs=0.02)


def test_only_the_routing_changes(converted, trained):
    before, after = load_file(converted / "model.safetensors"), load_file(trained / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys()
    assert not any(name.startswith("model.backbone") for name in changed)
    assert {name.split(".", 3)[3] for name in changed if "routes" in name} == {
        f"{layer}.{part}" for layer in ("router", "bypass.down", "bypass.up") for part in ("weight", "bias")
    }
    steps = json.loads((trained / "recipe.json").read_text())["steps"]
    assert [step["command"] for step in steps] == ["convert", "finetune"]


def test_the_loss_and_its_gradient_are_those_of_kl():
    model, ids = tiny.routed("gemma2", routing_loss_weight=0.0).train(), tiny.token_ids(3, 100)
    routes = list(model.model.routes.parameters())
    losses = Distillation(model)(ids, price=0.0)
    teacher = model(ids, budget=1.0).logits.detach().log_softmax(-1)
    expected = F.kl_div(model(ids).logits.log_softmax(-1), teacher, log_target=True, reduction="sum") / ids.numel()
    torch.testing.assert_close(losses.kl, expected)
    torch.testing.assert_close(torch.autograd.grad(losses.total, routes), torch.autograd.grad(expected, routes))


def test_another_budget_becomes_the_default(converted, text, tmp_path):
    finetune(converted, tmp_path / "out", data=text, steps=10, budget=0.63)
    figures = evaluate(tmp_path / "out", text)
    assert figures["budget"] == 0.63
    assert figures["realised_budget"] == pytest.approx(0.63, abs=0.02)


@pytest.mark.parametrize("preset", ["retrofit", "paper"])
def test_an_uncalibrated_checkpoint_is_calibrated_first(preset, source, text, tmp_path):
    convert(source, tmp_path / "copied", calibrate=False, preset=preset)
    finetune(tmp_path / "copied", tmp_path / "out", data=text, steps=2, budget=0.7)
    assert evaluate(tmp_path / "out", text)["realised_budget"] == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("causal", ["router", "predictor"])
def test_the_paper_preset_trains(causal, source, text, tmp_path):
    convert(source, tmp_path / "paper", data=text, preset="paper", capacity=0.5, routing={"causal": causal})
    finetune(tmp_path / "paper", tmp_path / "out", data=text, steps=40, learning_rate=5e-3)
    before, after = evaluate(tmp_path / "paper", text), evaluate(tmp_path / "out", text)
    assert after["realised_budget"] == pytest.approx(before["budget"], abs=0.02)
    assert after["kl"] < before["kl"]


def test_without_data_and_with_a_time_limit(run, converted, tmp_path):
    result = run("finetune", converted, tmp_path / "out", "--steps", 50, "--length", 32, "--max-minutes", 1e-9)
    assert "sampled" in result.out
    assert len(history(tmp_path / "out")) == 1


def test_a_diverging_run_stops_and_leaves_nothing(converted, text, tmp_path):
    with pytest.raises(MoDError, match="not finite"):
        finetune(converted, tmp_path / "out", data=text, steps=10, learning_rate=1e38)
    assert not list(tmp_path.iterdir())


def launch(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True, env=environment, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result


def test_two_processes_match_one_at_the_same_global_batch(converted, text, tmp_path):
    """Windows of 4 tokens, so that many units get no token but the first on a rank, and a budget with dense units."""
    options = "--data", text, "--steps", 6, "--length", 4, "--budget", 0.9, "--device", "cpu"
    module = "-m", "hf_mod.finetune", converted
    launch("accelerate.commands.accelerate_cli", "launch", *module, tmp_path / "one", *options, "--batch-size", 2)
    two = launch(
        "torch.distributed.run",
        "--nnodes=1",
        "--nproc_per_node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        *module,
        tmp_path / "two",
        *options,
    )
    assert two.stdout.count("Wrote") == 1
    for alone, together in zip(history(tmp_path / "one"), history(tmp_path / "two"), strict=True):
        assert together == pytest.approx(alone, rel=1e-3)
    assert json.loads((tmp_path / "two" / "recipe.json").read_text())["steps"][-1]["settings"]["processes"] == 2
