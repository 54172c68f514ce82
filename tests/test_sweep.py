"""`hf-mod eval --sweep`, and the choice that it makes."""

import shutil

import numpy as np
import pytest
import tiny
from transformers import AutoModelForCausalLM

from hf_mod.evaluate import evaluate
from hf_mod.evaluation.intervals import choose, mean_interval
from hf_mod.evaluation.scoring import dense_pass
from hf_mod.sweep import sweep

SMALL = {"windows": 8, "length": 64, "tokenizer": tiny.tokenizer()}


def row(budget, low, high, prompts=True):
    setting = {"budget": 1.0, "prompt_budget": budget} if prompts else {"budget": budget, "prompt_budget": None}
    return setting | {"realised_budget": budget, "perplexity_ratio": {"low": low, "high": high}}


def test_the_figures_are_those_of_eval_from_one_dense_pass(text, monkeypatch):
    model, passes = tiny.routed(prompt_budget=0.6, prompt_tail=4), []
    monkeypatch.setattr(
        "hf_mod.sweep.dense_pass", lambda *args, **options: passes.append(1) or dense_pass(*args, **options)
    )
    result = sweep(model, text, runs=1, **SMALL)
    prompts = [each for each in result["settings"] if each["prompt_budget"]]
    assert len(passes) == 8
    assert [each["prompt_budget"] for each in prompts] == model.config.prompt_budgets[-2::-1]
    assert [each["budget"] for each in result["settings"][len(prompts) :]] == model.config.budgets[-2::-1]
    alone = evaluate(model, text, budget=1.0, prompt_budget=prompts[-1]["prompt_budget"], **SMALL)
    for name in "perplexity_ratio", "kl", "top1_agreement":
        figure = prompts[-1][name]
        assert figure["low"] < figure["value"] == pytest.approx(alone[name]) != figure["high"]
    assert {each["scored_tokens"] for each in result["settings"]} == {alone["scored_tokens"]} == {8 * 16}
    assert [each["decode"] is None for each in result["settings"]] == [each in prompts for each in result["settings"]]


def test_an_interval_covers_the_truth_19_times_in_20():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        counts = rng.integers(60, 128, 10)
        _, low, high = mean_interval(counts * rng.normal(0.02, 0.03, 10), counts)
        covered += low < 0.02 < high
    assert 925 < covered < 975


@pytest.mark.parametrize(
    ("rows", "windows", "chosen", "said"),
    [
        ([row(0.8, 1.0, 1.01), row(0.6, 1.0, 1.02), row(0.5, 1.03, 1.1)], 8, 1, "is prompt budget 0.6."),
        ([row(0.8, 1.0, 1.01), row(0.6, 1.0, 1.03)], 8, 0, "too little to tell whether prompt budget 0.6"),
        ([row(0.8, 1.0, 1.03), row(0.6, 1.0, 1.01)], 8, None, "too little to tell whether prompt budget 0.8"),
        ([row(0.8, 1.0, 1.01), row(0.7, 1.0, 1.01, prompts=False)], 8, 1, "is budget 0.7."),
        ([row(0.8, 1.03, 1.05)], 8, None, "No setting"),
        ([row(0.8, 1.0, 1.01)], 7, None, "too little to tell: 7 windows"),
    ],
)
def test_the_choice_needs_confidence(rows, windows, chosen, said):
    best, verdict = choose(rows, 0.02, windows)
    assert best is (None if chosen is None else rows[chosen])
    assert said in verdict


def test_the_command_plots_and_sets_the_default(run, routes_prompts, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(routes_prompts, "model")
    words = "eval", "model", "--data", text, "--sweep", "--length", 64, "--runs", 1, "--max-loss", 0.9, "--set-default"
    unsure = run(*words, "--windows", 1)
    assert ("too little to tell" in unsure.out, "keeps its default" in unsure.err) == (True, True)
    assert AutoModelForCausalLM.from_pretrained("model").config.prompt_budget == 0.6
    result = run(*words, "--windows", 8, "--json", "--plot", "new/plot.svg").json()
    lowest = result["settings"][-1]["prompt_budget"]
    assert result["chosen"] == {"budget": 1.0, "prompt_budget": lowest}
    assert AutoModelForCausalLM.from_pretrained("model").config.prompt_budget == lowest != 0.6
    assert f"It is {lowest:g} here" in (tmp_path / "model/README.md").read_text()
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "new/plot.svg").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--max-loss 0.02", "needs --sweep"),
        ("--sweep --budget 0.5", "for one setting"),
        ("--sweep --max-loss 2", "such as 0.02"),
        ("--sweep --set-default", "needs --max-loss"),
        ("--sweep --plot a.txt", "must end in"),
        ("--sweep --max-loss 0.1 --set-default --quantize int8", "saves neither"),
    ],
)
def test_options_that_cannot_work_are_refused(words, cause, run, converted, text):
    assert cause in run("eval", converted, "--data", text, *words.split()).err


def test_a_table_says_how_it_packed_and_what_it_scored(run, converted, chats):
    joined, apart = (
        run("eval", converted, "--data", chats, "--windows", 2, *more).out
        for more in ([], ["--packing", "apart", "--loss-on", "answers"])
    )
    assert "documents in it joined. 254 tokens are scored: all but" in joined
    assert ("kept apart" in apart, "the answers alone" in apart) == (True, True)
