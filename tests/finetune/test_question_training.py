"""`finetune` on a checkpoint with question routing."""

import json
import math
import random
import shutil

import pytest
import tiny
import torch
from peft import PeftModel
from runs import fork, same_curve, weights
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.calibration import question_check
from hf_mod.calibration.synthetic import long_prompts
from hf_mod.calibration.synthetic.long_prompts import Prompt
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.recipe import read_steps
from hf_mod.cli import main
from hf_mod.finetune import (
    finetune,
    loop,
    question_evaluation,
    question_objective,
    question_routing,
    question_run,
    training,
)
from hf_mod.finetune.best_checkpoint import Weights
from hf_mod.finetune.question_data import QuestionData
from hf_mod.finetune.question_documents import Document, Documents
from hf_mod.finetune.question_teacher import _most_quoted, teach
from hf_mod.finetune.settings import resolve
from hf_mod.finetune.student import Student
from hf_mod.model import reading

SHORT = {"length": 224, "eval_windows": 1, "engine": "torch"}
FLAGS = "--length", 224, "--eval-windows", 1, "--engine", "torch"
PARTS = "estimator", "router", "gate.probe"


def shorten(patch):
    """Few prompts, and a check that a model with random weights can pass."""
    for name in "ASKED", "UNANSWERED", "OTHERS":
        patch.setattr(long_prompts, name, 2)
    patch.setattr(long_prompts, "PASSAGE_TOKENS", 24)
    patch.setattr(question_check, "ANSWER_TOKENS", 2)
    for module in question_routing, question_run:
        patch.setattr(module, "default_tokens", lambda config: 1)
    for name in "FEWEST_RIGHT", "LEAST_SKIMMED", "LEAST_KEPT":
        patch.setattr(question_check, name, 0)
    patch.setattr(question_evaluation, "GATE_SLACK", 1)
    patch.setattr(question_evaluation, "BUDGET_SLACK", 1)


def short_main(command):
    shorten(pytest.MonkeyPatch())
    main(command)


@pytest.fixture(autouse=True)
def short(monkeypatch):
    shorten(monkeypatch)


@pytest.fixture(scope="module")
def skims(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("skims") / "model", tiny.skimming(gate=0))


def changed(one, other, part):
    ours, theirs = weights(one), weights(other)
    return any(not torch.equal(ours[name], theirs[name]) for name in theirs if part in name)


def figures(out):
    return read_steps(out)[-1].checks["question_training"].values()


def rows(file, records):
    file.write_text("\n".join(map(json.dumps, records)))
    return str(file)


def passage(seed, size=260):
    return "".join(random.Random(seed).choices("abcdefghij klmnop ", k=size))


def test_by_default_it_teaches_question_routing_and_leaves_the_backbone(run, skims, tmp_path):
    result = run("finetune", skims, out := tmp_path / "out", *FLAGS, "--steps", 4, "--learning-rate", 0.005)
    assert result.status == 0, result.err
    before, after = figures(out)
    assert after["kl"] < before["kl"]
    assert all(changed(out, skims, f"question_router.{part}.") for part in PARTS)
    assert not changed(out, skims, "backbone")
    assert all(words in result.out for words in (f"{after['kl']:.3f}", "Right answers", "identical to the source's"))
    assert "--prompt-budget auto" in (out / "README.md").read_text().split("hf-mod finetune")[-1]


def test_a_run_that_does_harm_hands_back_the_starting_weights(run, skims, text, tmp_path, monkeypatch):
    monkeypatch.setattr(question_evaluation, "BUDGET_SLACK", 0.02)  # a ruined router has prompts run dense, at no KL
    result = run(
        "finetune",
        skims,
        out := tmp_path / "out",
        *FLAGS,
        "--data",
        text,
        "--mix",
        0,
        "--steps",
        1,
        "--learning-rate",
        9,
    )
    assert "Nothing was gained" in result.out, result.err
    before, after = figures(out)
    assert before == after
    assert not changed(out, skims, "")


@pytest.mark.parametrize(
    ("worse", "reason"),
    [
        ({"check": {"unsafe": "it loses too many right answers"}}, "loses too many"),
        ({"look_ups_skimmed": 40}, "skim 40 look-ups"),
        ({"realised_prompt_budget": 0.5}, "spend 0.500"),
        ({"own_kl": 0.3}, "on your prompts"),
        ({"dense_kl": 0.2}, "KL of 0.300"),
    ],
)
def test_a_lower_kl_does_not_make_up_for_another_figure(monkeypatch, worse, reason):
    monkeypatch.undo()
    before = {"kl": 0.2, "look_ups": 60, "look_ups_skimmed": 50, "realised_prompt_budget": 0.4, "own_kl": 0.2}
    judge, better = question_evaluation.QuestionJudge(before, False), before | {"kl": 0.1}
    assert judge.score(better) < judge.score(before) < judge.score(better | worse)
    assert reason in judge.verdict(Weights(0, before), Weights(5, better | worse))[0]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_the_training_pass_is_the_one_that_answers(name, monkeypatch):
    """For two questions that share a document, with the answer in a chunk that is always deepened."""
    monkeypatch.setattr(reading, "MOST_PLACES", 0)
    model, ids = tiny.skimming(name, engine="torch"), tiny.token_ids(2, 300).tolist()
    student = Student(model, None, resolve({"prompt_budget": "auto"}))
    last = reading.Reading(model.model, 0, ids[0]).tail
    prompts = [
        Prompt(ids[0][:280] + each[280:], True, range(last - 2, last), each[:5], "", range(280, 290)) for each in ids
    ]
    losses = [
        question_objective.QuestionObjective(student, (), again)([Document(prompts)], 1) for again in (False, True)
    ]
    served = question_evaluation.HeldOut(student, [Document(prompts)], ()).answers(show=False)
    assert float(losses[0].kl) == pytest.approx(served["kl"], rel=0.01, abs=1e-7)
    estimator = list(model.model.question_router.estimator.parameters())
    kept, recomputed = (torch.autograd.grad(each.total, estimator) for each in losses)
    assert any(each.any() for each in kept)
    torch.testing.assert_close(kept, recomputed)


def test_a_prompt_without_an_answer_gets_the_dense_models(no_grad):
    ids = tiny.token_ids(1, 300)
    model = tiny.skimming(engine="torch")
    greedy = tiny.dense().generate(ids, max_new_tokens=24, do_sample=False, eos_token_id=None)[0, 300:].tolist()
    (whole,), (ended,) = (teach(model, [Prompt(ids[0].tolist(), False)], ends) for ends in ((), greedy[:1]))
    assert (whole.prompt.answer, ended.prompt.answer) == (greedy, greedy[:1])


def test_the_place_of_an_answer_is_the_chunk_that_it_quotes():
    ids = tiny.token_ids(1, 300)[0].tolist()
    own = reading.Reading(tiny.skimming().model, 0, ids)
    assert (_most_quoted(own, ids[130:140]), _most_quoted(own, [-1]).start) == (range(128, 144), own.tail)


def test_files_of_prompts_are_told_from_files_of_text(tmp_path, capsys):
    model, long = tiny.skimming(), passage(0)
    chat = [{"role": "user", "content": f"{long} Why?"}, {"role": "assistant", "content": "ZZZ"}]
    rows(tmp_path / "chats.jsonl", [{"messages": chat}, {"messages": [{"role": "user", "content": "Hello"}]}])
    squad = rows(tmp_path / "rows.jsonl", [{"question": "Who?", "context": long, "answer": "ZZZ"}])
    rows(tmp_path / "notes.jsonl", [{"text": passage(1, 600)}])

    def read(source, column=None):
        (data := QuestionData([str(source)], column)).read(tiny.tokenizer(), model.config, 10**6)
        return data.text and len(data.text), [tiny.tokenizer().decode(list(ids)) for ids in data.prompts]

    tokens, prompts = read(tmp_path)
    assert 600 <= tokens < 610
    assert [f"{long} Why?" in prompts[0], f"{long}\n\nWho?" in prompts[1], len(prompts)] == [True, True, 2]
    assert "ZZZ" not in "".join(prompts)
    assert "long system prompt (1)" in " ".join(capsys.readouterr().err.split())
    assert read(squad, "context,question,answer") == (None, prompts[1:])
    assert read(squad, "context")[1] == []
    with pytest.raises(MoDError, match=r"only prompts with under 160 tokens.*--column context"):
        read(rows(tmp_path / "short.jsonl", [{"question": "Who?", "context": "Ada."}]))


def test_no_held_out_document_is_trained_on(tmp_path):
    records = [{"context": passage(seed), "question": f"{number}?"} for seed in range(10) for number in range(2)]
    data = QuestionData([rows(tmp_path / "rows.jsonl", records)], None)
    data.read(tokenizer := tiny.tokenizer(), config := tiny.skimming().config, 10**6)
    written = [f"Passage {letter * 9} is here, and it has a few more words." for letter in "WXYZ"]
    documents = Documents(tokenizer, config, data, written, resolve({"mix": 0.2, "length": 224, "eval_windows": 2}))
    trained = [documents.at(place) for place in range(10)]
    assert (sum(each.own for each in trained), sum(each.own for each in documents.checked)) == (8, 2)
    seen, held = (" ".join(tokenizer.decode(d.prompts[0].ids) for d in own) for own in (trained, documents.checked))
    assert all((mark in seen) != (mark in held) for mark in ("Z" * 9, "W" * 9, *map(passage, range(10))))


def test_two_processes_and_a_resumed_run_give_what_one_does(skims, text, tmp_path, monkeypatch):
    asked = rows(tmp_path / "rows.jsonl", [{"context": passage(seed), "question": "Who?"} for seed in range(5)])
    options = SHORT | {"data": [text, asked], "steps": 2, "keep": "last", "train": "lora", "accumulate": 2}

    def keep_first(self, loop, original=training.Run.save):
        original(self, loop)
        if loop.step == 1:
            shutil.copytree(self.folder.path, tmp_path / "two.training")

    monkeypatch.setattr(training.Run, "save", keep_first)
    finetune(skims, one := tmp_path / "one", **options, save_every=1)
    monkeypatch.setattr("runs.main", short_main)
    fork(skims, two := tmp_path / "two", "--resume", "--accumulate", 1, "--engine", "torch")
    same_curve(one, two)
    torch.testing.assert_close(weights(one), weights(two), atol=1e-4, rtol=1e-3)
    assert all(changed(two, skims, part) for part in ("backbone", "estimator"))
    assert {"own_kl", "dense_kl"} <= next(iter(figures(two))).keys()


@pytest.mark.parametrize("more", [{}, {"prompt_budget": 0.6}], ids=["auto", "other routers"])
def test_an_adapter_brings_its_question_routing(text, tmp_path, more):
    model = (
        tiny.routed(prompt_budget=0.6, prompt_tail=16, skim_layers=1, shortest_skim=160)
        if more
        else tiny.skimming(gate=0)
    )
    base, out = tiny.save(tmp_path / "base", model), tmp_path / "out"
    finetune(base, out, **SHORT | more, data=text, mix=0, steps=2, keep="last", train="lora", adapter=True)
    ours, theirs = load_model(out, "cpu", "auto").model.question_router, model.model.question_router
    assert ours.gate.radius > 0
    assert not torch.equal(*(next(each.estimator.parameters()) for each in (ours, theirs)))
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out).merge_and_unload()
    reloaded = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "merged", merged))
    assert reloaded.model.question_router.gate.radius > 0


@pytest.mark.parametrize(
    ("more", "prompt_budget"), [({"prompt_budget": 0.7}, 0.7), ({"budget": 0.8, "train": "all"}, "auto")]
)
def test_beside_other_routers_it_is_fitted_again_if_the_backbone_changes(skims, text, tmp_path, more, prompt_budget):
    finetune(skims, out := tmp_path / "out", **SHORT | more, data=text, mix=0, steps=2, keep="last")
    assert (
        changed(out, skims, "question_router")
        == ("question_routing" in read_steps(out)[-1].checks)
        == ("train" in more)
    )
    config = AutoModelForCausalLM.from_pretrained(out).config
    assert (config.budget, config.prompt_budget) == (more.get("budget", 1), prompt_budget)


@pytest.mark.parametrize("safe", [True, False])
def test_a_shut_gate_opens_again_only_if_the_check_passes(text, tmp_path, monkeypatch, safe):
    monkeypatch.setattr(question_check, "FEWEST_RIGHT", 0 if safe else math.inf)
    model = tiny.skimming()
    model.model.question_router.gate.shut()
    model.set_prompt_budget(None)
    shut, out = tiny.save(tmp_path / "shut", model), tmp_path / "out"
    finetune(shut, out, **SHORT, data=text, mix=0, steps=1, deepened_share=0.3)
    result = AutoModelForCausalLM.from_pretrained(out)
    assert (bool(result.model.question_router.gate.radius), result.config.prompt_budget == "auto") == (safe, safe)
    assert result.config.deepened_share == 0.3


def test_what_cannot_work_is_refused_before_the_work(skims, converted, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "__init__", lambda *_: pytest.fail("The work has started."))
    for model, options, words in [
        (converted, {"prompt_budget": "auto"}, "has no question routing"),
        (converted, {"deepened_share": 0.1}, "no effect unless question routing"),
        (skims, {"prompt_budget": "auto", "budget": 0.8}, "trained by itself"),
        (skims, {"lm_weight": 1}, "--lm-weight has no effect"),
        (skims, {"deepened_share": 0}, "above 0"),
        (skims, {"deepened_share": 0.1, "train": "lora", "adapter": True}, "An adapter has no config"),
    ]:
        with pytest.raises(MoDError, match=words):
            finetune(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_setting_the_gate_again_does_not_tighten_it(text, tmp_path):
    model = tiny.save(tmp_path / "model", tiny.skimming())
    for name in "once", "twice":
        options = {"data": text, "mix": 0, "steps": 1, "learning_rate": 1e-12, "keep": "last"}
        finetune(model, model := tmp_path / name, **SHORT, **options)
        before, after = figures(model)
        assert before["look_ups_skimmed"] == after["look_ups_skimmed"]
    once, twice = (weights(tmp_path / name)["model.question_router.gate.probe.bias"] for name in ("once", "twice"))
    torch.testing.assert_close(once, twice, atol=1e-3, rtol=0)
