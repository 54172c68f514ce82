"""`eval`: its figures, and with a prompt budget what is the prompt and what is scored."""

import json
import math
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.data.samples import Samples
from hf_mod.evaluate import evaluate
from hf_mod.evaluation.scoring import measure
from hf_mod.quantize import quantized

TOKENIZER = tiny.tokenizer()
pytestmark = pytest.mark.usefixtures("no_grad")


def test_eval_matches_a_plain_computation(run, converted, source, text):
    figures = run("eval", converted, "--data", text, "--windows", 5, "--json").json()
    ids = tiny.tokenizer()(text.read_text("utf-8"), return_tensors="pt").input_ids[0]
    windows = ids[: len(ids) // 128 * 128].view(-1, 128)
    windows = windows[:: len(windows) // 5][:5]
    with torch.no_grad():
        routed = AutoModelForCausalLM.from_pretrained(converted)(windows, labels=windows, output_routing=True)
        dense = AutoModelForCausalLM.from_pretrained(source)(windows, labels=windows)
    ours, theirs = (output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (routed, dense))
    expected = {
        "perplexity": math.exp(routed.loss),
        "dense_perplexity": math.exp(dense.loss),
        "kl": float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean")),
        "top1_agreement": float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()),
        "realised_budget": routed.routing.budget,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert figures["realised_budget"] < figures["model_flop_share"] < 1
    assert figures["cache_bytes"] == figures["dense_cache_bytes"]
    table = run("eval", converted, "--data", text, "--windows", 5).out
    assert f"{expected['perplexity']:.2f}" in table


def test_eval_compares_with_the_reference_that_it_is_given(converted, source, text, tmp_path):
    own = evaluate(converted, text, windows=2)
    assert evaluate(converted, text, windows=2, reference=source)["kl"] == pytest.approx(own["kl"], rel=1e-4)
    other = tiny.save_dense(tmp_path / "other", seed=1)
    assert evaluate(converted, text, windows=2, reference=other)["kl"] > 2 * own["kl"]


def test_eval_is_causal_and_leaves_a_model_in_memory_as_it_was(text):
    model, options = tiny.routed(preset="paper").train(), {"tokenizer": tiny.tokenizer(), "windows": 2}
    figures = evaluate(model, text, **options)
    assert figures["cache_bytes"] < 0.9 * figures["dense_cache_bytes"]
    assert evaluate(model, text, budget=1.0, **options)["kl"] == pytest.approx(0, abs=1e-6)
    assert (model.training, model.config.budget) == (True, None)
    assert figures == evaluate(model.eval(), text, **options)


def test_a_half_precision_checkpoint_stays_so_and_loses_little(run, converted, text, tmp_path):
    tiny.save(tmp_path, AutoModelForCausalLM.from_pretrained(converted, dtype="bfloat16"))
    default, ours, plain = (
        run("eval", tmp_path, "--data", text, "--windows", 2, "--json", *options).json()
        for options in ([], ["--kv-dtype", "float32"], ["--engine", "torch"])
    )
    assert (ours["dtype"], plain["dtype"]) == ("bfloat16", "float32")
    assert default["cache_bytes"] == ours["cache_bytes"] / 2 == pytest.approx(default["dense_cache_bytes"], rel=0.15)
    assert default["perplexity"] == pytest.approx(plain["perplexity"], rel=0.01)
    for name in ("perplexity", "dense_perplexity", "kl", "realised_budget"):
        assert ours[name] == pytest.approx(plain[name], rel=0.02 if name == "kl" else 3e-3)  # a threshold can flip


def test_a_saved_int8_checkpoint_is_compared_with_the_original(run, converted, source, text):
    small = source.parent / "int8"
    tiny.save(small, quantized(AutoModelForCausalLM.from_pretrained(converted)))
    saved, made = evaluate(small, text, windows=2), evaluate(converted, text, windows=2, quantize="int8")
    assert saved["kl"] == pytest.approx(made["kl"], rel=1e-4)
    assert "original checkpoint with --quantize int8" in run("bench", small).err


def by_hand(model, documents):
    """For (ids, the prompt's length, the answer's length), by one plain pass each."""
    losses, dense_losses, flops = [], [], torch.zeros(2)
    for ids, prompt, answer in documents:
        output = model(ids[None], prompt_length=prompt, output_routing=True, engine="torch")
        for kept, logits in ((losses, output.logits), (dense_losses, tiny.dense()(ids[None]).logits)):
            kept += (-logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]))[prompt - 1 :][:answer].flatten().tolist()
        flops += torch.stack(
            [output.routing.flops[0, : prompt - 16].sum(), output.routing.dense_flops[0, : prompt - 16].sum()]
        )
    perplexity, dense = (math.exp(sum(values) / len(values)) for values in (losses, dense_losses))
    figures = {"perplexity": perplexity, "dense_perplexity": dense, "scored_tokens": len(losses)}
    return figures | {"realised_prompt_budget": float(flops[0] / flops[1])}


def assert_has(figures, expected):
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_the_last_quarter_of_plain_text_is_scored(run, text, tmp_path):
    model = tiny.prompts_alone()
    model.save_pretrained(tmp_path / "routed")
    TOKENIZER.save_pretrained(tmp_path / "routed")
    ids = TOKENIZER(text.read_text("utf-8"), return_tensors="pt").input_ids[0]
    windows = ids[: len(ids) // 128 * 128].view(-1, 128)
    command = "eval", tmp_path / "routed", "--data", text, "--windows", 3, "--length", 128
    figures = run(*command, "--prompt-budget", 0.8, "--json").json()
    model.set_prompt_budget(0.8)
    assert_has(figures, by_hand(model, [(window, 96, 32) for window in windows[:: len(windows) // 3][:3]]))
    assert figures["prompt_budget"] == 0.8
    reference = tiny.save_dense(tmp_path / "dense")
    assert_has(run(*command, "--prompt-budget", 0.8, "--json", "--reference", reference).json(), {"kl": figures["kl"]})
    table = run(*command).out
    assert "Answers at prompt budget 0.6" in table
    assert "Realised prompt budget" in table


def test_a_chat_is_scored_on_its_last_answer_unless_it_is_joined(tmp_path):
    turns = "What is in the box on the top shelf?", "Nails.", "And in the one beside it?", "Screws, mostly."
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    ids, model = torch.tensor(TOKENIZER.apply_chat_template(messages)["input_ids"]), tiny.prompts_alone()
    figures = evaluate(model, tmp_path / "chat.jsonl", tokenizer=TOKENIZER)
    assert_has(figures, by_hand(model, [(ids, len(ids) - len(turns[-1]) - 2, len(turns[-1]) + 1)]))
    joined = evaluate(model, tmp_path / "chat.jsonl", tokenizer=TOKENIZER, packing="joined")
    assert_has(joined, by_hand(model, [(ids, 3 * len(ids) // 4, len(ids))]))


def test_a_budget_alone_is_measured_on_every_token_and_the_model_is_left_as_it_was(text):
    model, options = tiny.prompts_alone(budget=0.75, budgets=None), {"tokenizer": TOKENIZER, "windows": 2, "length": 64}
    alone, both = evaluate(model, text, budget=0.5, **options), evaluate(model, text, prompt_budget=0.9, **options)
    assert (alone["prompt_budget"], alone["realised_prompt_budget"], alone["scored_tokens"]) == (None, None, 126)
    assert (both["budget"], both["prompt_budget"], both["scored_tokens"]) == (0.75, 0.9, 32)
    assert (model.config.budget, model.config.prompt_budget) == (0.75, 0.6)


def test_each_kind_has_its_own_figures_and_only_answers_reach_the_head(monkeypatch):
    model, rows = tiny.prompts_alone(), []
    parts = {kind: Samples.plain(tiny.token_ids(2, 40, seed), kind) for seed, kind in enumerate(("code", "maths"))}
    head = model.head
    monkeypatch.setattr(model, "head", lambda hidden: rows.append(len(hidden)) or head(hidden))
    kinds = measure(model, Samples.join(list(parts.values())))["kinds"]
    assert rows == [10] * 8
    for kind, samples in parts.items():
        assert_has(measure(model, samples), kinds[kind])


def test_what_cannot_be_measured_is_said(text, capsys):
    options = {"tokenizer": TOKENIZER, "windows": 1}
    with pytest.raises(MoDError, match="no routers for prompts"):
        evaluate(tiny.routed(), text, prompt_budget=0.6, **options)
    with pytest.raises(MoDError, match="only answers can be scored"):
        evaluate(tiny.prompts_alone(), text, loss_on="all", **options)
    assert evaluate(tiny.prompts_alone(), text, length=16, **options)["realised_prompt_budget"] is None
    assert "none was routed" in capsys.readouterr().err


def test_a_row_longer_than_the_default_window_is_scored_whole(tmp_path, capsys):
    rows = [{"prompt": "P" * size, "completion": "abc"} for size in (40, 700, 40)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    measure = partial(evaluate, tiny.prompts_alone(), tmp_path / "a.json", tokenizer=tiny.tokenizer())
    whole, roomy = measure(), measure(length=1000)
    assert (whole["scored_tokens"], whole["perplexity"]) == (3 * 4, pytest.approx(roomy["perplexity"]))
    assert "lack its beginning" not in capsys.readouterr().err
    measure(length=512)
    assert "1 windows start inside a document that has over 512 tokens" in capsys.readouterr().err


def test_an_int8_cache_is_judged_against_a_dense_side_without_it(run, converted, text):
    options = "eval", converted, "--data", text, "--budget", 1, "--windows", 2, "--json"
    own, narrow = run(*options).json(), run(*options, "--kv-dtype", "int8").json()
    assert narrow["cache_bytes"] < narrow["dense_cache_bytes"] == own["dense_cache_bytes"]
