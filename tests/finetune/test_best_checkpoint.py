"""A run hands back its best weights by the held-out text, or says that it did not."""

import json
import math
import re
from itertools import pairwise

import pytest
import tiny
import torch
from runs import history, weights
from transformers import AutoModelForCausalLM

from hf_mod.finetune import finetune, loop
from hf_mod.finetune.best_checkpoint import BestCheckpoint, Judge, Weights
from hf_mod.finetune.settings import resolve

HARMFUL = {"steps": 6, "length": 64, "learning_rate": 0.3, "mix": 0, "eval_windows": 24}
BEFORE = {"kl": 0.2, "perplexity": 12.0, "dense_perplexity": 10.0, "budget": 0.75, "realised_budget": 0.75}


def last_step(folder):
    return json.loads((folder / "recipe.json").read_text())["steps"][-1]


@pytest.mark.parametrize("train", ["routers", "lora", "all"])
def test_a_harmful_run_hands_back_the_starting_weights_and_says_so(train, run, converted, text, tmp_path):
    flags = [word for name, value in HARMFUL.items() for word in (f"--{name.replace('_', '-')}", value)]
    result = run("finetune", converted, tmp_path / "out", "--data", text, "--train", train, *flags)
    assert result.status == 0
    assert "Nothing was gained" in result.out
    assert "identical to the source's" in result.out
    before, after = weights(converted), weights(tmp_path / "out")
    assert all(torch.equal(before[name], after[name]) for name in before if "table" not in name)
    assert not AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.backbone_trained
    step = last_step(tmp_path / "out")
    assert step["checks"]["kept_step"] == 0
    end, start = (each["kl"] / (1 - each["realised_budget"]) for each in (step["results"], step["checks"]["before"]))
    assert end == pytest.approx(start, rel=0.1)  # for each FLOP saved: new thresholds move what is spent


def test_the_last_weights_can_be_had_with_a_warning(converted, text, tmp_path, capsys):
    finetune(converted, tmp_path / "out", data=text, keep="last", **HARMFUL)
    step = last_step(tmp_path / "out")
    assert step["results"]["kl"] > 1.5 * step["checks"]["before"]["kl"]
    assert re.search("Nothing was gained.*worse than the start", capsys.readouterr().err, re.DOTALL)


def test_a_run_that_goes_wrong_late_keeps_its_best_step_through_a_resume(text, tmp_path, monkeypatch):
    tiny.save(tmp_path / "fresh", tiny.wrap(tiny.dense(max_position_embeddings=64)))

    def rates(self):
        if self.step == 14 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        return (5e-3 if self.step < 12 else 0.5), 0.0

    monkeypatch.setattr(loop.Loop, "_rates", rates)
    with pytest.raises(KeyboardInterrupt):
        finetune(tmp_path / "fresh", tmp_path / "out", data=text, mix=0, steps=18, eval_every=12, save_every=14)
    finetune(tmp_path / "fresh", tmp_path / "out", resume=True)
    step = last_step(tmp_path / "out")
    assert step["checks"]["kept_step"] == 12
    assert step["checks"]["remarks"] == ["The result has the weights of step 12, which did best on the held-out text."]
    assert step["results"]["kl"] < step["checks"]["before"]["kl"]


def test_a_lucky_score_in_mid_run_does_not_displace_better_last_weights(text, tmp_path, monkeypatch):
    tiny.save(tmp_path / "fresh", tiny.wrap(tiny.dense(max_position_embeddings=64)))
    options = {"data": text, "mix": 0, "steps": 9, "eval_every": 1, "learning_rate": 5e-3}
    finetune(tmp_path / "fresh", tmp_path / "last", keep="last", **options)
    note = BestCheckpoint.note
    monkeypatch.setattr(BestCheckpoint, "note", lambda self, seen: self.loop.step > 1 or note(self, seen | {"kl": 0}))
    finetune(tmp_path / "fresh", tmp_path / "best", **options)
    assert last_step(tmp_path / "best")["checks"]["kept_step"] == 9
    torch.testing.assert_close(weights(tmp_path / "best"), weights(tmp_path / "last"))


def test_only_a_short_run_holds_out_few_windows():
    runs = {}, {"max_minutes": 5}, {"steps": 24}, {"steps": 2}, {"steps": 2, "eval_windows": 30}
    assert [resolve(run).eval_windows for run in runs] == [16, 16, 12, 4, 30]


def test_a_step_that_scores_few_tokens_moves_the_weights_less(converted, tmp_path):
    """The first step of Adam moves each weight by the rate, whatever the gradient's size."""
    moved = {}
    for name, (asked, answered) in {"short": (120, 1), "long": (5, 116)}.items():
        rows = ({"prompt": f"{row:05d}".ljust(asked, "x"), "completion": "y" * answered} for row in range(10))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        finetune(converted, tmp_path / name, data=tmp_path / f"{name}.jsonl", steps=1, mix=0, keep="last")
        before, after = weights(converted), weights(tmp_path / name)
        moved[name] = sum((after[key] - before[key]).abs().sum() for key in before if key.endswith("router.weight"))
    assert moved["short"] < 0.25 * moved["long"]


def test_overspending_and_a_lower_kl_alone_win_nothing():
    judge = Judge(BEFORE, 0.0, (False,))
    start = judge.score(BEFORE)
    assert judge.score(BEFORE | {"kl": 0.15}) < start
    assert judge.score(BEFORE | {"kl": 0.15, "realised_budget": 0.82}) > start
    assert judge.score(BEFORE | {"kl": 0.15, "perplexity": 29.6}) == math.inf
    thrifty = Weights(5, BEFORE | {"kl": 0.25, "perplexity": 12.5, "realised_budget": 0.68})
    assert judge.score(thrifty.figures) < start
    assert re.fullmatch(r"The result is worse .* spends less, 0.680 against 0.750.", *judge.verdict(thrifty, thrifty))


def test_progress_follows_the_main_budget_alone(converted, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hf_mod.terminal.progress.LOG_EVERY", -1)
    finetune(converted, tmp_path / "out", data=text, steps=8, length=32, eval_every=4, mix=0)
    said = capsys.readouterr().err
    lines = re.findall(r"Training \d/8 KL (\S+), budget \S+ of (\S+), held out ([^,\n]*)", said)
    assert re.search(r"Training 7/8 .* \d\d:\d\d left", said)
    rows = history(tmp_path / "out")
    assert {target for _, target, _ in lines} == {"0.75"} != {str(row["target"]) for row in rows}
    for (earlier, later), row in zip(pairwise(lines), rows[1:], strict=True):
        assert row["target"] == 0.75 or earlier[0] == later[0]
    assert lines[-1][2] == f"{last_step(tmp_path / 'out')['checks']['before']['kl']:.3f} to {rows[-1]['eval_kl']:.3f}"
