"""benchmarks/answers.py on a tiny model."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import torch
from scripts import run_script

from hf_mod.model.trace import Trace

TOKENIZER = tiny.tokenizer()


@pytest.fixture
def answers(data):
    rows = (
        {"title": f"T{n}", "context": f"Door {n} is red. " * 3, "question": f"{asked} {n}?", "answer": "red"}
        for n in range(8)
        for asked in ("Colour of door", "What about", "And")
    )
    Path("xquad.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return import_module("answers")


def test_sharing_a_passage_changes_no_answer_and_no_budget(answers):
    model = tiny.routed(prompt_budget=0.6, budget=1.0, budgets=[1.0])
    model.generation_config.eos_token_id = None
    prompts = [tiny.token_ids(1, 50)[0].tolist() + tiny.token_ids(1, size, size)[0].tolist() for size in (3, 25, 18)]
    together, trace = answers.answer_together(model, prompts, 6, rows=2), Trace()
    alone = [model.generate(torch.tensor([ids]), max_new_tokens=6, trace=trace)[0, len(ids) :] for ids in prompts]
    assert together["new"] == [ids.tolist() for ids in alone]
    dense_flops = sum(float(report.dense_flops[report.prompt].sum()) for report in trace.reports())
    flops = sum(float(report.flops[report.prompt].sum()) for report in trace.reports())
    assert together["flops"] / together["dense_flops"] == pytest.approx(flops / dense_flops, abs=0.005)


def test_the_passage_lies_where_it_is_asked_to_in_a_prompt_of_the_given_length(answers):
    examiner = answers.Examiner(answers.Results(Path("out")), Path("xquad.jsonl"), tokens=400)
    shares = []
    for place in ("start", "middle", "end"):
        ids = examiner._prompts(2, place, TOKENIZER)[0]
        assert len(ids) == pytest.approx(400, abs=3)
        shares.append(TOKENIZER.decode(ids).index("Door 2") / len(ids))
    assert shares == pytest.approx([0.15, 0.45, 0.75], abs=0.07)


def test_an_answer_is_right_if_it_has_the_references_words(answers):
    assert answers.is_right("It was Kawann  SHORT, a tackle.", "the Kawann Short")
    assert not answers.is_right("They had 124.", "24")


def test_the_dense_answers_are_made_once_and_more_questions_add_to_them(answers, capsys):
    tiny.routed(prompt_budget=0.6).save_pretrained("one")
    TOKENIZER.save_pretrained("one")
    command = "answers.py one --data xquad.jsonl --new-tokens 3 --out out --prompt-budget 0.6 1"
    run_script(f"{command} --questions 6")
    assert capsys.readouterr().err.count("Answering (dense") == 1
    run_script(command)
    assert "alone) 6/6" in capsys.readouterr().err
    routed, dense = (json.loads(Path(f"out/answers.one.{budget}.alone.json").read_text()) for budget in (0.6, 1))
    assert routed["identical"] < dense["identical"] == dense["questions"] == 24
    assert routed["realised"] < 0.8
