"""benchmarks/long_prompts.py on a tiny model."""

import json
from pathlib import Path

import tiny
from scripts import run_script


def test_every_kind_of_task_is_measured_beside_dense(data, capsys):
    model = tiny.wrap(tiny.dense(max_position_embeddings=4096), prompt_budget="auto", budget=1.0, budgets=[1.0])
    model.model.question_router.load_state_dict(tiny.skimming().model.question_router.state_dict())
    tiny.save("model", model)
    Path("prose.txt").write_text("\n".join(f"Paragraph {n} says " + "a few words , " * 15 for n in range(9)))
    rows = ({"context": f"Room {n} is " + "very " * 30, "question": "Is it?", "answer": "very"} for n in range(9))
    Path("asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sizes = "--length 750 --documents 1 --each-place 1"
    run_script(f"long_prompts.py model --data prose.txt --questions asked.jsonl --retrieval {sizes}")
    rows = [
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "question routing" in line
    ]
    assert len(rows) == 3 + 6 + 1 + 13
    assert all(int(row[-2]) == int(row[2]) and float(row[-1]) != 1 for row in rows)
