import json
import math
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml
from commands import Witness
from peft import PeftModel
from runs import CONFIGS, history, same_curve, same_result, weights
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.convert import convert
from hf_mod.evaluate import evaluate
from hf_mod.finetune import finetune, loop
from hf_mod.quantize import quantized

each_mode = pytest.mark.parametrize("train", ["routers", "lora", "all"])


@pytest.fixture(scope="module")
def trained(converted, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "out"
    finetune(converted, out, data=text, steps=60, batch_size=2, mix=0, keep="last")
    return out


def test_training_brings_the_model_closer_to_dense_at_the_budget(text, tmp_path):
    """From random routing: on a random backbone, calibration leaves little to learn."""
    tiny.save(tmp_path / "fresh", tiny.wrap(tiny.dense(max_position_embeddings=128)))
    finetune(tmp_path / "fresh", tmp_path / "out", data=text, steps=40, learning_rate=1e-2)
    before, after = evaluate(tmp_path / "fresh", text), evaluate(tmp_path / "out", text)
    assert after["realised_budget"] == pytest.approx(0.75, abs=0.01)
    assert after["kl"] < 0.7 * before["kl"]


@pytest.mark.parametrize("budget", [0.45, 0.6, 0.85, 0.97])
def test_the_other_budgets_hold_after_training(trained, text, budget):
    assert evaluate(trained, text, budget=budget)["realised_budget"] == pytest.approx(budget, abs=0.02)


def test_only_the_routing_changes(converted, trained):
    before, after = weights(converted), weights(trained)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys()
    assert not any(name.startswith("model.backbone") for name in changed)
    assert {name.split(".", 3)[3] for name in changed if "routes" in name} == {
        f"{layer}.{part}" for layer in ("router", "bypass.down", "bypass.up") for part in ("weight", "bias")
    }
    steps = json.loads((trained / "recipe.json").read_text())["steps"]
    assert [step["command"] for step in steps] == ["convert", "finetune"]


def test_the_run_trains_at_three_budgets_and_leaves_its_records(trained):
    rows = history(trained)
    for target in (0.5, 0.75, 0.9):
        realised = [row["budget"] for row in rows[30:] if row["target"] == target]
        assert sum(realised) / len(realised) == pytest.approx(target, abs=0.03)
    assert (trained / "training.png").read_bytes().startswith(b"\x89PNG")
    assert not trained.with_name("out.training").exists()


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
        finetune(converted, tmp_path / "out", data=text, steps=10, learning_rate=1e29)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("train", ["lora", "all"])
def test_a_trained_backbone_is_compared_with_the_original(train, run, source, converted, text):
    out = source.parent / train  # beside the source, where `eval` looks for it
    short = "--steps", 8, "--length", 32, "--keep", "last"
    result = run("finetune", converted, out, "--data", text, "--train", train, *short, "--backbone-rate", 1e-3)
    assert "no longer the original" in result.out
    assert "no longer the original" in (out / "README.md").read_text()
    before, after = weights(converted), weights(out)
    changed = {name for name in before if "backbone" in name and not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "backbone" in name and (train == "all" or "proj" in name)}
    figures = evaluate(out, text, budget=1.0, windows=2)
    assert figures["reference"] == source.name
    assert figures["kl"] > 1e-5
    assert figures["dense_perplexity"] == pytest.approx(evaluate(converted, text, windows=2)["dense_perplexity"])
    recorded = json.loads((out / "recipe.json").read_text())["steps"][-1]
    assert recorded["results"]["dense_perplexity"] == pytest.approx(recorded["checks"]["before"]["dense_perplexity"])

    finetune(out, source.parent / f"{train}-again", data=text, steps=1, length=32)
    again = json.loads((source.parent / f"{train}-again" / "recipe.json").read_text())["steps"][-1]
    assert again["checks"]["before"]["kl"] == pytest.approx(recorded["results"]["kl"], rel=1e-3)


def test_a_missing_original_is_said(converted, text, tmp_path, run):
    finetune(converted, tmp_path / "out", data=text, train="lora", steps=2, length=16, keep="last")
    result = run("eval", tmp_path / "out", "--data", text, "--windows", 1, "--json")
    assert "--reference" in result.err
    assert result.json()["reference"] is None


def test_lora_waits_for_the_routers(converted, text, tmp_path):
    options = {"data": text, "steps": 8, "length": 32}
    finetune(converted, tmp_path / "lora", train="lora", routers_first=0.5, backbone_rate=1e-2, **options)
    finetune(converted, tmp_path / "routers", **options)
    ours, theirs = ([row["kl"] for row in history(tmp_path / name)] for name in ("lora", "routers"))
    assert ours[:5] == pytest.approx(theirs[:5], rel=1e-4)
    assert ours[5:] != pytest.approx(theirs[5:], rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_adapter_reloads_to_the_logits_of_the_merged_model(name, text, tmp_path, run):
    source = tiny.save_dense(tmp_path / "dense", name, max_position_embeddings=32)
    convert(source, tmp_path / "base", data=text, tokens=512, budget=0.75)
    options = {"data": text, "train": "lora", "lora_rank": 2, "steps": 8, "backbone_rate": 1e-2, "keep": "last"}
    finetune(tmp_path / "base", tmp_path / "merged", **options)
    finetune(tmp_path / "base", tmp_path / "adapter", adapter=True, **options)
    ids, load = tiny.token_ids(2, 30), AutoModelForCausalLM.from_pretrained
    adapted = PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    for budget in (0.75, 0.55):
        expected = load(tmp_path / "merged")(ids, budget=budget).logits
        assert not torch.allclose(load(tmp_path / "base")(ids, budget=budget).logits, expected, atol=1e-2)
        torch.testing.assert_close(adapted(input_ids=ids, budget=budget).logits, expected, atol=1e-4, rtol=1e-4)
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert "PeftModel" in (tmp_path / "adapter" / "README.md").read_text()
    ours, theirs = (evaluate(tmp_path / folder, text, windows=8) for folder in ("adapter", "merged"))
    assert (ours["kl"], ours["realised_budget"]) == pytest.approx((theirs["kl"], theirs["realised_budget"]), rel=1e-3)
    assert "is an adapter" in run("finetune", tmp_path / "adapter", tmp_path / "more").err


@each_mode
def test_accumulation_and_checkpointing_match_one_large_batch(train, converted, chats, tmp_path):
    """On packed chats, so that the windows have different numbers of tokens and of targets."""
    options = {"data": chats, "train": train, "steps": 6, "lm_weight": 0.3, "length": 64, "keep": "last"}
    finetune(converted, tmp_path / "large", batch_size=4, **options)
    finetune(converted, tmp_path / "split", batch_size=2, accumulate=2, gradient_checkpointing=True, **options)
    same_curve(tmp_path / "large", tmp_path / "split")
    same_result(tmp_path / "large", tmp_path / "split", converted)


def test_the_language_model_loss_learns_the_answers(converted, chats, tmp_path):
    finetune(converted, tmp_path / "out", data=chats, train="all", lm_weight=1, steps=30, backbone_rate=1e-2)
    assert "kl" not in history(tmp_path / "out")[0]
    figures = {
        on: evaluate(tmp_path / "out", chats, packing="apart", loss_on=on, windows=8) for on in ("answers", "all")
    }
    assert figures["answers"]["perplexity"] < 12 < 50 < figures["all"]["perplexity"]


@pytest.fixture(scope="module")
def in_full_precision(converted, text, tmp_path_factory):
    @cache
    def history_of(train):
        finetune(
            converted, out := tmp_path_factory.mktemp("full") / "out", data=text, train=train, steps=4, batch_size=2
        )
        return history(out)

    return history_of


@pytest.mark.parametrize(
    ("train", "options"),
    [
        ("lora", {"mixed_precision": "fp16"}),
        ("lora", {"dtype": "bfloat16"}),
        ("all", {"mixed_precision": "bf16"}),
        ("all", {"dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_half_precision_stays_near_full(train, options, in_full_precision, converted, text, tmp_path):
    finetune(converted, tmp_path / "half", data=text, train=train, steps=4, batch_size=2, keep="last", **options)
    half, full = history(tmp_path / "half"), in_full_precision(train)
    assert half[0]["kl"] != full[0]["kl"]
    assert [row["kl"] for row in half] == pytest.approx([row["kl"] for row in full], rel=0.15)
    norms = [(a["gradient_norm"], b["gradient_norm"]) for a, b in zip(half, full, strict=True) if "gradient_norm" in a]
    assert norms[-1][0] == pytest.approx(norms[-1][1], rel=0.5)
    assert weights(tmp_path / "half")["model.backbone.norm.weight"].dtype == getattr(
        torch, options.get("dtype", "float32") if train == "lora" else "float32"
    )


def test_flags_override_the_recipe_and_the_saved_recipe_repeats_the_run(run, converted, text, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    values = f"data: {text}\r\nsteps: 50\r\nlearning-rate: 1e-3\r\nmixed_precision: no\r\ntrain: lora\r\n"
    recipe.write_text(values, "utf-8-sig")
    flags = "--steps", 4, "--budget-range", 0.6, 0.75, "--hold-budget", "--eval-every", 2, "--log-with", "tensorboard"
    assert run("finetune", converted, tmp_path / "out", "--recipe", recipe, *flags).status == 0
    saved, rows = yaml.safe_load((tmp_path / "out" / "training.yaml").read_text()), history(tmp_path / "out")
    assert (saved["steps"], saved["learning_rate"], saved["length"], saved["lora_rank"]) == (4, 1e-3, 128, 16)
    assert {row["target"] for row in rows} == {0.6, 0.75}
    assert [row["step"] for row in rows if "eval_kl" in row] == [2, 4]
    assert any(b"eval_kl" in file.read_bytes() for file in (tmp_path / "out" / "logs").rglob("events.*"))
    assert evaluate(tmp_path / "out", text, windows=1)["hold_budget"]
    finetune(converted, tmp_path / "again", recipe=tmp_path / "out" / "training.yaml")
    same_curve(tmp_path / "out", tmp_path / "again")


def test_the_recipe_that_ships_runs(converted, text, tmp_path):
    finetune(converted, tmp_path / "out", recipe=CONFIGS / "overnight.yaml", data=text, steps=2, length=32)
    assert [row["tokens"] for row in history(tmp_path / "out")] == [256, 512]


def test_the_rate_warms_up_and_decays_and_a_time_limit_alone_sets_no_step_limit(converted, text, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=count(0, 6).__next__))  # so a minute has ten steps
    finetune(converted, tmp_path / "out", data=text, length=8, max_minutes=1, warm_up=3, learning_rate=1e-3)
    shares = [row["learning_rate"] / 1e-3 for row in history(tmp_path / "out")]
    assert shares == pytest.approx([1 / 3, 0.9 * 2 / 3, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
    assert "steps" not in yaml.safe_load((tmp_path / "out" / "training.yaml").read_text())


@pytest.mark.parametrize("train", ["routers", "all"])
def test_a_named_engine_runs_the_teacher_and_the_evaluations(train, run, converted, text, tmp_path, monkeypatch):
    engine = Witness(monkeypatch)
    for name in ("torch", "cpu"):
        assert not engine.requests
        flags = "--data", text, "--train", train, "--steps", 3, "--length", 16, "--batch-size", 2, "--engine", name
        assert run("finetune", converted, tmp_path / name, *flags).status == 0
    whole = [(r.batch.rows, r.budget) for r in engine.requests if r.stream is None and r.batch.length == 16]
    assert whole.count((2, 1.0)) == 3  # the teacher's
    assert whole.count((1, 0.75)) == whole.count((1, 1.0)) == 8  # four windows, before and after
    same_curve(tmp_path / "cpu", tmp_path / "torch")
    assert "engine" not in (tmp_path / "cpu" / "training.yaml").read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"train": "lora"}, "cannot run LoRA"), ({"mixed_precision": "bf16"}, "it has no kernel")],
    ids=str,
)
def test_a_named_engine_refuses_before_any_text_is_sampled(options, complaint, converted, tmp_path, monkeypatch):
    Witness(monkeypatch, refuses=lambda request: torch.is_autocast_enabled("cpu"))
    monkeypatch.setattr("hf_mod.finetune.texts.synthetic_samples", lambda *_: pytest.fail("The work has started."))
    with pytest.raises(MoDError, match=complaint):
        finetune(converted, tmp_path / "out", engine="cpu", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("recipe", "complaint"),
    [
        ("stpes: 3", 'Did you mean "steps"'),
        ("steps: many", "must be a whole number"),
        ("steps: 3\nsteps: 4", "twice"),
        ("steps: [3\nseed: 1", "line 2"),
        ("- steps", "lines such as"),
        ("train: everything", "routers, lora or all"),
        ("lora_rank: 4", "no effect with --train routers"),
        ("lm_weight: 2", "from 0"),
        ("clip: 0", "above 0"),
        ("budget_range: [0.8, 0.9]", "must include the budget"),
        ("budget_range: [0.01, 0.9]", "lower than this model can reach"),
        ("packing: joined", "without --data"),
        ("log_with: nothing", "not installed"),
        ("train: lora\nadapter: true\nbudget: 0.6", "adapter has no config"),
        (f"learning_rate: {math.nan}", "above 0"),
    ],
)
def test_a_bad_recipe_is_refused(recipe, complaint, run, converted, tmp_path):
    (tmp_path / "recipe.yaml").write_text(recipe)
    result = run("finetune", converted, tmp_path / "out", "--recipe", tmp_path / "recipe.yaml")
    assert result.status == 1
    assert complaint in result.err
    assert [file.name for file in tmp_path.iterdir()] == ["recipe.yaml"]


def test_an_int8_checkpoint_is_refused(text, tmp_path):
    quantized(tiny.routed(), "int8").save_pretrained(tmp_path / "int8")
    with pytest.raises(MoDError, match="Fine-tune the original"):
        finetune(tmp_path / "int8", tmp_path / "out", data=text)


def test_a_flag_can_change_what_a_recipe_trains(converted, text, tmp_path):
    options = {"data": text, "steps": 1, "length": 32, "max_tokens": 200}
    finetune(converted, tmp_path / "out", recipe=CONFIGS / "overnight.yaml", train="all", **options)
    step = json.loads((tmp_path / "out" / "recipe.json").read_text())["steps"][-1]
    assert (step["settings"]["train"], step["results"]["windows"]) == ("all", 1)  # a fifth of 200 tokens


def test_a_perplexity_past_all_bounds_is_an_error(text):
    model = tiny.routed()
    model.model.backbone.norm.weight.data *= 1e4
    with pytest.raises(MoDError, match="not finite"):
        evaluate(model, text, tokenizer=tiny.tokenizer(), windows=1)
