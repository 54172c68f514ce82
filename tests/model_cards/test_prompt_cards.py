"""The card of a checkpoint that routes its prompts."""

import re
import shlex

import pytest
import tiny
from markdown_it import MarkdownIt
from matplotlib.image import imread
from transformers import AutoConfig

from hf_mod.checkpoint.recipe import Step, write_steps
from hf_mod.data.samples import Samples
from hf_mod.evaluation.scoring import measure
from hf_mod.model.flops import Costs
from hf_mod.model_cards import record_evaluation, write_card
from hf_mod.model_cards.picture import capacities

ALONE = {"budget": 1.0, "budgets": [1.0]}


def save(folder, **routing):
    return tiny.save(folder, tiny.routed(prompt_budget=0.6, **routing))


def card(folder):
    return (folder / "README.md").read_text()


def blocks(folder, language):
    return [token.content for token in MarkdownIt().parse(card(folder)) if token.info == language]


@pytest.mark.parametrize(("routing", "budget", "panels"), [(ALONE, "1.0", 1), ({}, "0.75", 2)], ids=["alone", "both"])
def test_it_states_both_budgets_and_its_examples_run(routing, budget, panels, tmp_path, monkeypatch, capsys):
    write_card(folder := save(tmp_path / "routed", **routing))
    assert f"It is {budget} here" in card(folder)
    assert "It is 0.6 here. The checkpoint is calibrated for prompt budgets from 0.4 to 1.0" in card(folder)
    assert "not calibrated" not in card(folder)
    assert imread(folder / "capacity.png").shape[0] == pytest.approx(308 * panels, abs=1)
    config = AutoConfig.from_pretrained(folder)
    shares = capacities(folder, config, prompt=True)
    shown = [shares[unit.kind][unit.layer] for unit in config.routed_units()]
    assert Costs(config).budget(shown) == pytest.approx(0.6, abs=0.01)

    monkeypatch.chdir(tmp_path)
    names = {}
    for example in blocks(folder, "python"):
        exec(example, names)
    assert "prompt_budget=0.6" in example
    assert "Where does the ferry stop?</s>\n<s>assistant" in capsys.readouterr().out
    assert names["model"].config.prompt_budget == 0.8


def test_it_gives_each_recorded_prompt_budget_and_the_command_that_repeats_it(run, text, tmp_path):
    folder = save(tmp_path / "routed", **ALONE)
    recorded = [record_evaluation(folder, text, windows=2, length=64, prompt_budget=each) for each in (None, 0.9)]
    assert re.findall(r"\| Dense \| (.*) \|", card(folder)) == ["Prompt budget 0.6", "Prompt budget 0.9"]
    assert card(folder).count("the last answer of each chat or row, or the last quarter") == 2
    for figures, line in zip(recorded, blocks(folder, "sh")[0].splitlines(), strict=True):
        assert f"| {figures['dense_perplexity']:.2f} | {figures['perplexity']:.2f} |" in card(folder)
        assert f"of the routed prompt | 100% | {figures['realised_prompt_budget']:.1%} |" in card(folder)
        words = [{"MODEL": folder, text.name: text}.get(word, word) for word in shlex.split(line)[1:]]
        assert run(*words, "--json").json()["perplexity"] == figures["perplexity"]


def test_it_gives_the_figures_of_each_kind_of_text(tmp_path):
    folder, kinds = save(tmp_path / "routed", **ALONE), ("prose", "code")
    samples = Samples.join([Samples.plain(tiny.token_ids(1, 64, seed), kind) for seed, kind in enumerate(kinds)])
    figures = measure(tiny.routed(prompt_budget=0.6, **ALONE), samples)
    write_steps(folder, [Step("convert", {}, "docs.txt", results=figures)])
    write_card(folder)
    for name in kinds:
        row = "{scored_tokens} | {perplexity_ratio:.3f} | {kl:.3f} | {realised_prompt_budget:.3f}"
        assert f"\n| {name} | {row.format(**figures['kinds'][name])} |\n" in card(folder)
