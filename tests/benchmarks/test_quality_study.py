"""benchmarks/quality.py from end to end, on tiny models."""

import json
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tiny

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_controls_spend_the_budget_and_a_second_start_repeats_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BENCHMARKS)
    tiny.save_dense(Path("dense"), max_position_embeddings=128)
    Path("text.txt").write_text("\n".join(topics.values())[:8000], "utf-8")
    Path("maths.jsonl").write_text("".join(f'{{"question": "{n}+{n}", "answer": "{2 * n}"}}\n' for n in range(400)))
    options = "--train text.txt --test text.txt --maths maths.jsonl --model dense --scale 0.01 --windows 8 --out out"
    parts = ["ours", "random", "blocks", "units", "paper", "prompts_tuned", "top", "cut"]
    monkeypatch.setattr(sys, "argv", ["quality.py", *parts, *options.split()])
    runpy.run_path(str(BENCHMARKS / "quality.py"), run_name="__main__")
    first = capsys.readouterr()
    for run, setting, slack in [
        *((run, "every.0.75", 0.04) for run in ("ours", "paper")),
        *((run, "own.0.75", 0.1 if run == "units" else 0.02) for run in ("random", "blocks", "units")),
        *((run, "prompt.0.5", 0.2 if run == "top-tuned" else 0.04) for run in ("prompts-tuned", "top-tuned")),
    ]:
        figures = json.loads(Path(f"out/score.{run}.{setting}.prose.json").read_text())
        assert figures["realised"] == pytest.approx(figures["setting"], abs=slack), run
    assert Path("out/quality.png").exists()
    assert Path("out/prompts.png").exists()
    runpy.run_path(str(BENCHMARKS / "quality.py"), run_name="__main__")
    second = capsys.readouterr()
    assert "Training" in first.err
    assert (second.out, second.err) == (first.out, "")
