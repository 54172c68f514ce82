"""`finetune --from-scratch`, and what `eval` says of causal prediction."""

import json
import math
import re
import shlex
import shutil
from pydoc_data.topics import topics

import pytest
import tiny
import torch
from runs import history, same_curve, weights
from transformers import AutoModelForCausalLM

from hf_mod import MoDConfig, MoDError
from hf_mod.data import load_tokens
from hf_mod.evaluate import evaluate
from hf_mod.finetune import finetune, training
from hf_mod.generate import generate

SHORT = {"from_scratch": True, "steps": 4, "length": 32}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """No weights."""
    return tiny.save(tmp_path_factory.mktemp("scratch") / "start", tiny.backbone_config(max_position_embeddings=64))


@pytest.fixture(scope="module")
def prose(start):
    (file := start.parent / "prose.txt").write_text("\n".join(topics.values())[:60_000], "utf-8")
    return file


@pytest.fixture(scope="module")
def trained(start, prose):
    finetune(start, start.parent / "out", from_scratch=True, data=prose, steps=200, batch_size=4, capacity=[0.25, 0.5])
    return start.parent / "out"


def test_a_fresh_model_learns_the_text_and_keeps_its_capacities(trained, prose):
    rows, figures = history(trained), evaluate(trained, prose)
    assert rows[0]["lm_loss"] == pytest.approx(math.log(tiny.VOCABULARY), abs=0.1)
    assert figures["loss"] < 3.1
    assert figures["causal_prediction"]["realised_capacity"] == pytest.approx(0.375, abs=0.03)
    assert figures["causal_prediction"]["f1"] > 0.8
    assert figures["dense_perplexity"] is figures["kl"] is None
    config = AutoModelForCausalLM.from_pretrained(trained).config
    assert (config.preset, config.capacity, config.from_scratch, config.source) == ("paper", [0.25, 0.5], True, None)


def test_the_prediction_figures_are_those_of_the_models_own_passes(trained, prose):
    figures = evaluate(trained, prose, windows=8, capacity=0.25)["causal_prediction"]
    model = AutoModelForCausalLM.from_pretrained(trained, capacity=0.25)
    ids = load_tokens(prose, tiny.tokenizer()).windows(64).evenly(8)
    causal, ahead = (model(ids, labels=ids, routing=kind, output_routing=True) for kind in ("causal", "topk"))
    thresholds = torch.tensor([setting.threshold for setting in model.model.budget_table(model.config, None)])
    said, truth = causal.routing.decisions[..., 1:], ahead.routing.decisions[..., 1:]
    on_same_input = (ahead.routing.scores > thresholds[:, None, None])[..., 1:]
    precision, recall = truth[said].double().mean(), said[truth].double().mean()
    expected = {
        "accuracy": (said == truth).double().mean(),
        "always_skip_accuracy": torch.tensor(48 / 63),
        "precision": precision,
        "recall": recall,
        "f1": 2 / (1 / precision + 1 / recall),
        "same_input_accuracy": (on_same_input == truth).double().mean(),
        "capacity": torch.tensor(0.25),
        "realised_capacity": causal.routing.decisions.double().mean(),
        "causal_loss": causal.loss,
        "non_causal_topk_loss": ahead.loss,
        "loss_cost": causal.loss / ahead.loss - 1,
    }
    assert figures.pop("method") == "router"
    assert figures == pytest.approx({name: value.item() for name, value in expected.items()}, abs=2e-3)


def test_the_predictor_is_what_is_measured(start, prose, tmp_path):
    finetune(
        start, tmp_path / "out", data=prose, routing={"causal": "predictor"}, eval_windows=4, **SHORT | {"steps": 100}
    )
    figures = evaluate(tmp_path / "out", prose, length=32)["causal_prediction"]
    assert figures["method"] == "predictor"
    assert figures["f1"] > 0.4  # chance is 0.1
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for route in model.model.routes.values():
        torch.nn.init.constant_(route.predictor.output.bias, -1e3)
    silent = evaluate(model, prose, length=32)["causal_prediction"]
    assert (silent["accuracy"], silent["precision"], silent["f1"]) == (silent["always_skip_accuracy"], None, 0)


def test_the_commands_take_the_result(trained, prose, run, tmp_path):
    table = run("eval", trained, "--data", prose, "--capacity", "0.5,0.125", "--windows", 2).out
    assert re.search(r"Capacity +0\.312", table)
    assert "top-k (non-causal)" in table
    assert "dense" not in table
    low, high = (generate(trained, "The", chat=False, max_new_tokens=40, capacity=share) for share in (0.1, 0.9))
    assert run("generate", trained, "The", "--capacity", 0.5, "--max-new-tokens", 2).status == 0
    assert low["realised_budget"] < high["realised_budget"] - 0.2
    assert run("bench", trained, "--runs", 1, "--capacity", 0.9, "--json").json()["budget"] > 0.9
    assert run("routes", trained, "--text", "Some words.", "--out", tmp_path / "routes.html").status == 0
    card = (trained / "README.md").read_text()
    assert "trained from scratch" in card
    assert "Dense" not in card


def test_the_cards_command_repeats_the_run(start, prose, run, tmp_path, monkeypatch):
    flags = "--capacity", "0.5,0.25", "--routing", "gate=raw", "--anneal", 0.5, "--max-flops", 5e7, "--length", 32
    result = run("finetune", start, tmp_path / "out", "--from-scratch", "--data", prose, *flags)
    assert "Trained from scratch" in result.out
    monkeypatch.chdir(shutil.copytree(start, tmp_path / "again" / "start").parent)
    shutil.copy(prose, ".")
    command = re.search(r"^hf-mod (finetune .*)", (tmp_path / "out" / "README.md").read_text(), re.MULTILINE)[1]
    assert run(*shlex.split(command)).status == 0
    same_curve(tmp_path / "out", tmp_path / "again" / "step-1")
    finetune(start, tmp_path / "recipe", recipe=tmp_path / "out" / "training.yaml")
    same_curve(tmp_path / "out", tmp_path / "recipe")


def test_annealing_falls_from_dense_and_is_paid_for(start, prose, tmp_path):
    options = SHORT | {"data": prose, "steps": None, "max_flops": 2e8, "length": 64}
    for name, anneal in (("plain", None), ("annealed", 0.5)):
        finetune(start, tmp_path / name, anneal=anneal, **options)
    plain, annealed = history(tmp_path / "plain"), history(tmp_path / "annealed")
    budgets = [row["budget"] for row in annealed]
    assert budgets == sorted(budgets, reverse=True)
    assert budgets[0] > 0.95
    assert [row["budget"] == plain[0]["budget"] for row in annealed if row["flops"] > 1.3e8].count(False) == 0
    assert len(annealed) < len(plain)
    assert all(rows[-2]["flops"] < 2e8 <= rows[-1]["flops"] for rows in (plain, annealed))


def test_the_configs_dropout_applies(prose, tmp_path):
    for name, dropout in (("without", 0.0), ("with", 0.5)):
        start = tiny.save(tmp_path / f"{name}-config", tiny.backbone_config("gpt2", resid_pdrop=dropout))
        finetune(start, tmp_path / name, data=prose, **SHORT)
    assert history(tmp_path / "with")[0]["lm_loss"] != history(tmp_path / "without")[0]["lm_loss"]


def test_a_stopped_run_goes_on_as_it_would_have(prose, tmp_path, monkeypatch):
    start = tiny.save(tmp_path / "start", tiny.backbone_config(attention_dropout=0.3))

    def keep_first(self, loop, original=training.Run.save):
        original(self, loop)
        if loop.step == 2:
            shutil.copytree(self.folder.path, tmp_path / "two.training")

    monkeypatch.setattr(training.Run, "save", keep_first)
    options = {"steps": None, "max_flops": 8e7, "anneal": 0.8, "save_every": 2, "routing": {"random_routing": True}}
    finetune(start, tmp_path / "one", data=prose, **SHORT | options)
    with pytest.raises(MoDError, match="started with --capacity"):
        finetune(start, tmp_path / "two", resume=True, capacity=0.5)
    finetune(start, tmp_path / "two", resume=True)
    same_curve(tmp_path / "one", tmp_path / "two", rel=1e-5)
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))


def test_the_weights_and_dtype_of_the_model_are_not_used(prose, tmp_path):
    for folder, seed in (("a", 0), ("b", 1)):
        tiny.save_dense(tmp_path / folder, "gpt2", seed=seed, dtype=torch.bfloat16 if seed else torch.float32)
        finetune(tmp_path / folder, tmp_path / f"{folder}-out", data=prose, **SHORT)
    finetune(tmp_path / "a", tmp_path / "other", data=prose, seed=1, **SHORT)
    torch.testing.assert_close(weights(tmp_path / "a-out"), weights(tmp_path / "b-out"))
    assert history(tmp_path / "a-out") != history(tmp_path / "other")


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "phi3", "qwen3_moe"])
def test_other_families_train_in_float32_and_load_again(name, prose, tmp_path):
    finetune(tiny.save_dense(tmp_path / "start", name, dtype=torch.bfloat16), tmp_path / "out", data=prose, **SHORT)
    assert {tensor.dtype for tensor in weights(tmp_path / "out").values()} == {torch.float32}
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


def test_a_routed_config_gives_the_routing_unless_a_preset_is_named(prose, tmp_path):
    config = MoDConfig(text_config=tiny.backbone_config(), preset="paper", routed_layers=[2], capacity=0.3, gate="raw")
    start = tiny.save(tmp_path / "start", config)
    finetune(start, tmp_path / "own", data=prose, routing={"keep_kv": True}, **SHORT)
    finetune(start, tmp_path / "named", data=prose, preset="retrofit", **SHORT)
    own, named = (MoDConfig.from_pretrained(tmp_path / name) for name in ("own", "named"))
    assert (own.routed_layers, own.capacity, own.gate, own.keep_kv) == ([2], 0.3, "raw", True)
    assert (named.routed_layers, named.budget, named.gate) == ([0, 1, 2, 3], 0.75, "none")


def test_new_settings_replace_a_routed_configs_defaults(prose, tmp_path):
    start = tiny.save(tmp_path / "start", MoDConfig(text_config=tiny.backbone_config("olmoe"), preset="paper"))
    finetune(start, tmp_path / "out", data=prose, routing={"units": "experts"}, **SHORT)
    assert MoDConfig.from_pretrained(tmp_path / "out").gate == "softmax"


def test_masked_training_is_counted_as_dense(start, prose, tmp_path):
    finetune(start, tmp_path / "dense", data=prose, budget=1.0, **SHORT)
    finetune(start, tmp_path / "masked", data=prose, preset="retrofit", budget=0.5, **SHORT)
    assert history(tmp_path / "masked")[-1]["flops"] == history(tmp_path / "dense")[-1]["flops"]


def test_the_realised_capacity_rises_with_the_one_asked_for(trained, prose):
    asked = [0.1, 0.5, 0.9, 0.97, 1.0]
    realised = [
        evaluate(trained, prose, capacity=c, windows=8)["causal_prediction"]["realised_capacity"] for c in asked
    ]
    assert realised == sorted(realised)
    assert realised[-2] > 0.85
    assert realised[-1] == 1


def test_budget_one_trains_the_dense_baseline(start, prose, trained, tmp_path):
    finetune(start, tmp_path / "dense", data=prose, budget=1.0, **SHORT)
    assert {row["budget"] for row in history(tmp_path / "dense")} == {1.0}
    assert evaluate(tmp_path / "dense", prose, windows=1)["causal_prediction"] is None
    assert evaluate(trained, prose, reference=tmp_path / "dense", windows=4)["perplexity_ratio"] < 1
    finetune(tmp_path / "dense", tmp_path / "routed", data=prose, steps=2)
    assert "kl" in history(tmp_path / "routed")[0]


def test_more_training_learns_from_the_text_and_not_from_routing_off(trained, prose, tmp_path):
    finetune(trained, tmp_path / "out", data=prose, steps=2, train="all", capacity=0.75)
    assert "kl" not in history(tmp_path / "out")[0]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["capacity"] == 0.75
    with pytest.raises(MoDError, match="no dense original"):
        finetune(trained, tmp_path / "other", data=prose, lm_weight=0.5)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"data": None}, "--from-scratch needs --data"),
        ({"train": "lora"}, "Leave out --train lora"),
        ({"lm_weight": 0.5}, "no dense original"),
        ({"from_scratch": False, "preset": "paper"}, "Add --from-scratch"),
        ({"routing": {"gates": "raw"}}, '"gates" is not a routing setting'),
        ({"routing": "gate=raw"}, "must map names to values"),
        ({"capacity": [0.1, 0.2, 0.3]}, "one for each of the routed layers"),
        ({"capacity": 0.5, "budget": 0.8}, "not both"),
        ({"anneal": 1.0}, "share of the run"),
        ({"anneal": 0.5, "preset": "retrofit"}, "This run has none"),
        ({"budget": 1.0, "learning_rate": 1e-3}, "Use --backbone-rate"),
        ({"max_flops": 0}, "must be above 0"),
    ],
)
def test_bad_requests_are_refused_before_any_work(start, prose, options, complaint, tmp_path):
    with pytest.raises(MoDError, match=complaint):
        finetune(start, tmp_path / "out", **SHORT | {"data": prose} | options)
    assert not any(tmp_path.iterdir())
