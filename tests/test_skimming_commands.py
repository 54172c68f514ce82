"""Every command on a checkpoint that has question routing."""

import io
import json
import random
import shutil
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import tiny
import torch
from commands import quick_commands  # noqa: F401
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hf_mod.bench import bench
from hf_mod.chat.answering import Decoding
from hf_mod.chat.conversation import Conversation
from hf_mod.checkpoint.stored import stored_tensors
from hf_mod.compare import compare
from hf_mod.evaluation.intervals import choose_by_answers, paired_loss
from hf_mod.generate import generate
from hf_mod.model import reading
from hf_mod.routes import routes

DOCUMENT = "".join(random.Random(0).choices("abcdefghij klmnop ", k=700)) + "?"


@pytest.fixture(scope="module")
def skims(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("skims") / "model", tiny.skimming())


def questions(file, answers):
    rows = ({"prompt": f"{DOCUMENT} {at}", "answer": answer} for at, answer in enumerate(answers))
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def test_the_cost_line_says_what_became_of_the_prompt(run, skims, tmp_path):
    def said(model, prompt, *more):
        return run("generate", model, prompt, "--max-new-tokens", 2, *more).err

    assert "tokens: skimmed, at a realised prompt budget of 0." in said(skims, DOCUMENT, "--prompt-budget", "auto")
    assert "tokens: skimmed" in said(skims, DOCUMENT, "--quantize", "int8")
    assert "too short to skim; 2 new tokens at a realised budget of 1.00" in said(skims, "Hello")
    assert "skim" not in said(skims, DOCUMENT, "--prompt-budget", 1)
    shut = tiny.save(tmp_path, tiny.skimming(gate=-1))
    assert "fell back at the gate, at a realised prompt budget of 1." in said(shut, DOCUMENT)


def test_auto_below_budget_one_is_refused_or_explained():
    model, options = tiny.routed(prompt_budget="auto"), {"tokenizer": tiny.tokenizer(), "max_new_tokens": 1}
    assert generate(model, DOCUMENT, **options)["skimming"] == "not skimmed below budget 1.0"
    with pytest.raises(ValueError, match="skims only at budget"):
        generate(model, DOCUMENT, prompt_budget="auto", **options)


def test_a_chat_finishes_a_skimmed_text_while_it_waits():
    chat = Conversation(tiny.skimming(), tiny.tokenizer(), Decoding(2))
    first = chat.say(DOCUMENT)
    with chat.waiting():
        deadline = time.monotonic() + 30
        while len(chat.runtime.scheduler.blocks.by_hash) < first["prompt_tokens"] // 16 and time.monotonic() < deadline:
            time.sleep(0.01)
    second = chat.say("And then?")
    assert (first["skimming"], second["skimming"].startswith("not skimmed")) == ("skimmed", True)
    assert second["cached_tokens"] > first["prompt_tokens"] - 16


def test_a_chat_takes_auto_as_a_command(run, skims, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/budget auto\n/prompt-budget auto\n{DOCUMENT}\n"))
    said = run("chat", skims, "--prompt-budget", 1, "--max-new-tokens", 2).err
    assert all(each in said for each in ("/budget takes one number,", "budget is auto from", "tokens: skimmed"))


def test_a_request_may_ask_for_auto(start_server, skims):
    url = start_server(skims, "--prompt-budget", 1)

    def post(**fields):
        body = {"prompt": DOCUMENT, "max_tokens": 2, "temperature": 0, "cache_salt": repr(fields), **fields}
        request = Request(f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request, timeout=60) as reply:
            return json.load(reply)

    one, two, four = (post(prompt_budget="auto", n=n)["usage"] for n in (1, 2, 4))
    assert post()["usage"]["realised_prompt_budget"] is None
    assert one["prompt_tokens_details"]["cached_tokens"] == 0
    assert two["realised_prompt_budget"] < 0.8
    assert one["realised_prompt_budget"] < four["realised_prompt_budget"] < 1  # two of its choices run dense
    with pytest.raises(HTTPError) as refusal:
        post(prompt_budget="half")
    with refusal.value as reply:
        assert json.load(reply)["error"]["param"] == "prompt_budget"


def test_compare_skims_every_question_on_one_document(run, skims, tmp_path):
    file = questions(tmp_path / "q.jsonl", "xxxx")
    assert compare(skims, file, max_new_tokens=2)["skimming"] == {"skimmed": 4}
    said = run("compare", skims, "--data", file, "--max-new-tokens", 2, "--limit", 1).out
    assert "prompt budget auto (realised 0." in said
    assert "1 skimmed" in said


def test_bench_times_look_ups_and_says_whether_they_were_skimmed(run, skims):
    options = {"tokenizer": tiny.tokenizer(), "runs": 1, "new_tokens": 2, "stock": False, "batch_size": 2}
    figures = bench(tiny.skimming(), **options)
    assert (figures["skimming"], figures["prompt_tokens"]) == ({"skimmed": 2}, 768)
    assert figures["prefill"]["realised_prompt_budget"] < 0.8
    assert bench(tiny.skimming(gate=-1), **options)["skimming"] == {"skimmed": 0, "fell back at the gate": 2}
    said = run("bench", skims, "--runs", 1, "--prompt-tokens", 64, "--new-tokens", 2).out
    assert "0 skimmed, 1 too short to skim" in said
    assert "not those of skimming" in said


def test_export_leaves_question_routing_out(run, skims, tmp_path):
    assert run("export", skims, tmp_path / "dense").status == 0
    assert {name for name, _ in stored_tensors(str(tmp_path / "dense"))} <= tiny.dense().state_dict().keys()


def test_the_harness_scores_a_continuation_as_generate_would(monkeypatch):
    harness = pytest.importorskip("hf_mod.harness")
    monkeypatch.setattr(reading, "MOST_PLACES", 9)
    model, requests, expected = tiny.skimming(), [], []
    for length in 300, 250, 20:
        ids = tiny.token_ids(1, length, length)
        output = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        new = output.sequences[0, length:]
        requests.append((("a", "b"), ids[0].tolist(), new.tolist()))
        expected.append(float(torch.cat(output.logits).log_softmax(-1).gather(1, new[:, None]).sum()))
    scores = harness.RoutedLM(model, tokenizer=tiny.tokenizer(), batch_size=3)._loglikelihood_tokens(requests)
    assert [score for score, _ in scores] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("more", [(), ("--sweep",), ("--prompt-budget", "auto")])
def test_perplexity_does_not_judge_auto(run, skims, text, more):
    result = run("eval", skims, "--data", text, *more)
    assert (result.status, "--sweep --by answers" in result.err) == (1, True)


def test_a_sweep_by_answers_chooses_and_sets_the_default(run, tmp_path, monkeypatch):
    model = tiny.skimming()
    model.set_prompt_budget(None)
    folder, file = tiny.save(tmp_path / "model", model), questions(tmp_path / "q.jsonl", "yyyyyyyyynn")
    monkeypatch.setattr("hf_mod.compare.is_right", lambda text, reference, choices: reference == "y")
    command = "eval", folder, "--data", file, "--sweep", "--by", "answers", "--max-new-tokens", 1, "--set-default"
    assert "too few to tell whether prompt budget auto" in run(*command, "--max-loss", 0.02).out
    assert json.loads((folder / "config.json").read_text())["prompt_budget"] is None
    result = run(*command, "--max-loss", 0.5, "--json").json()
    (row,) = result["settings"]
    assert (result["dense_right"], row["right"], row["skimming"]) == (9, 9, {"skimmed": 11})
    assert AutoModelForCausalLM.from_pretrained(folder).config.prompt_budget == "auto"
    assert "--windows has no effect" in run(*command, "--windows", 3).err


def test_a_sweep_by_answers_turns_off_a_default_that_loses_them(run, skims, tmp_path, monkeypatch):
    folder, file = shutil.copytree(skims, tmp_path / "model"), questions(tmp_path / "q.jsonl", "y" * 8)
    marks = iter([True] * 8 + [False] * 8)  # dense answers first
    monkeypatch.setattr("hf_mod.answer_sweep.marked", lambda prompt, text: next(marks))
    options = "--max-new-tokens", 1, "--max-loss", 0.1, "--set-default"
    assert "dense is chosen" in run("eval", folder, "--data", file, "--sweep", "--by", "answers", *options).out
    assert AutoModelForCausalLM.from_pretrained(folder).config.prompt_budget is None


def test_the_paired_interval_and_the_choice():
    assert paired_loss(12, 4, 50, 98) == pytest.approx({"value": 0.16, "low": -0.0033, "high": 0.3169}, abs=1e-3)

    def row(prompt_budget, realised, lost):
        return {"prompt_budget": prompt_budget, "realised_budget": realised, "loss": paired_loss(lost, 0, 900, 1000)}

    rows = [row("auto", 0.4, 200), row(0.9, 0.9, 0), row(0.7, 0.7, 200), row(0.5, 0.5, 0)]
    assert choose_by_answers(rows, 0.02, 900)[0] is rows[1]
    assert choose_by_answers([row("auto", 1.0, 0)], 0.02, 900)[0] is None
    assert choose_by_answers(rows, 0.02, 3)[0] is None


def test_routes_shows_what_was_skimmed(run, skims, browser, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "quoted_at", lambda prompt, answer: torch.arange(90, 200, 30).numpy())
    monkeypatch.setattr("hf_mod.routes.SKIMMED_ANSWER", 3)
    text = DOCUMENT[:300] + "<script>x</script> [bold]" + "日本語" * 15 + "\x1b[2J" + DOCUMENT[300:]
    assert run("routes", skims, "--text", text, "--out", tmp_path / "page.html").status == 0
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    assert text[:370] in page.text_content("#prompt")
    assert all(page.locator(f"#prompt .{kind}").count() for kind in ("skimmed", "once", "demand", "full"))
    said = run("routes", skims, "--text", text).out
    assert all(each in said for each in ("[Deepened on demand]", "realised prompt budget is 0.", "Answer:"))
    assert "\x1b" not in said
    assert "Leave out --answer" in run("routes", skims, "--text", text, "--answer", "x").err


@pytest.mark.parametrize(("text", "reason"), [(DOCUMENT, "the gate did not pass it"), ("Hello", "too short to skim")])
def test_routes_says_why_a_prompt_ran_dense(text, reason, capsys):
    routes(tiny.skimming(gate=-1), text, tokenizer=tiny.tokenizer())
    said = capsys.readouterr().out
    assert reason in said
    assert "Skimmed" not in said


def test_an_adapter_turns_skimming_off(run, skims, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(skims)
    tiny.save(tmp_path, get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)))
    said = run("generate", tmp_path, DOCUMENT, "--max-new-tokens", 1).err
    assert "no prompt is skimmed" in said
    assert "not skimmed, because its gate is shut" in " ".join(said.split())
