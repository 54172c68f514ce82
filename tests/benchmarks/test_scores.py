"""benchmarks/scores.py on a tiny model."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from scripts import run_script

from hf_mod.evaluate import evaluate

OPTIONS = "--prose text.txt --maths maths.jsonl --windows 3 --length 128 --out out"


def save(name, seed=0):
    model = tiny.routed(prompt_budget=0.6)
    with torch.no_grad():
        model.model.prompt_routes["mlp_1"].router.bias += seed
    tiny.save(name, model)


def score(name):
    return json.loads(Path(f"out/score.{name}.json").read_text())


def test_the_figures_are_those_of_eval_and_are_computed_once(data, capsys):
    save("one")
    command = f"scores.py one --prompt-budget 0.6 --budget 0.75 --cut 0.5 {OPTIONS}"
    run_script(command)
    first = capsys.readouterr()
    assert first.err.count("Dense 3/3") == 4
    for name, setting in {"prompt.0.6": {"budget": 1.0, "prompt_budget": 0.6}, "every.0.75": {"budget": 0.75}}.items():
        expected = evaluate("one", "text.txt", windows=3, length=128, **setting)
        for key in ("perplexity_ratio", "kl", "realised_budget"):
            assert score(f"one.{name}.prose")[key] == pytest.approx(expected[key], rel=1e-3)
    cut = score("one.cut.0.5.quote")
    assert cut["realised"] == pytest.approx(0.5, abs=0.01)
    assert cut["dense_perplexity"] == pytest.approx(score("one.prompt.0.6.quote")["dense_perplexity"])
    assert cut["kl"] > 1e-3
    assert cut["scored_tokens"] == score("one.every.0.75.quote")["scored_tokens"] == 3 * 32
    capsys.readouterr()
    run_script(command)
    assert capsys.readouterr() == (first.out, "")

    save("one", seed=5)
    before = score("one.prompt.0.6.prose")["kl"]
    run_script(f"scores.py one --prompt-budget 0.6 --texts prose {OPTIONS}")
    assert score("one.prompt.0.6.prose")["kl"] != before
    assert "Dense" not in capsys.readouterr().err


def test_settings_are_chosen_on_other_text(data):
    for choose in ("", "--choose"):
        run_script(f"scores.py {OPTIONS} {choose}")
    parts = [Path("out", name).read_bytes() for name in ("train.txt", "choose-prose.txt")]
    assert b"".join(parts) == Path("text.txt").read_bytes()
    final, chosen = (Path(f"out/{prefix}python-library.txt").read_text("utf-8") for prefix in ("", "choose-"))
    assert final[:2000] not in chosen
