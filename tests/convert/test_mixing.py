"""The text to learn from: the user's, mixed with synthetic text."""

import json
import re
from collections import Counter
from itertools import islice
from random import Random

import pytest
import tiny
import torch

from hf_mod import MoDError
from hf_mod.calibration.mixing import UserSamples, bypass_samples, mixed_samples, synthetic_samples
from hf_mod.calibration.synthetic import facts, library, passages, windows
from hf_mod.calibration.synthetic.author import KINDS
from hf_mod.calibration.synthetic.passages import LONGEST_REPEAT, Opening, continuations
from hf_mod.calibration.synthetic.problems import problem
from hf_mod.data import Tokens, load_tokens

TOKENIZER = tiny.tokenizer()
TEXT = Tokens.from_ids(tiny.token_ids(1, 64 * 100))


def small(name="llama", **changes):
    model = tiny.wrap(tiny.dense(name, num_hidden_layers=1, **changes))
    model.set_engine("torch")
    return model


def rows(samples):
    return {tuple(row) for row in samples.ids.tolist()}


@pytest.mark.parametrize(("name", "length"), [("llama", 300), ("gpt2", 16), ("gpt2", 2)])
@pytest.mark.parametrize("tokenizer", ["chat", "base", None])
def test_every_document_has_a_prompt_and_then_an_answer(name, length, tokenizer):
    chosen = tokenizer and tiny.tokenizer()
    if tokenizer == "base":
        chosen.chat_template = None
    samples = synthetic_samples(small(name, max_position_embeddings=length), chosen, 16, length, 0)
    assert samples.ids.shape == (16, length)
    assert set(samples.kinds) == (set(KINDS) if tokenizer else {"prose", "quotes"})
    assert samples.tokens > 0.9 * 16 * length
    for document in samples.documents():
        prompt = int(document.prompt.sum())
        assert 0 < prompt < document.length
        assert document.prompt[0, :prompt].all()
        assert torch.equal(document.scored, ~document.prompt)


@pytest.mark.parametrize(
    ("windows", "mix", "more"), [(100, 0.6, 24), (100, 0.9, 6), (15, 0.6, 3), (8, 0.6, 0), (100, 0, 0), (100, 1, 0)]
)
def test_a_bypass_gets_more_of_the_users_windows_and_none_that_is_held_out(windows, mix, more):
    text = Tokens.from_ids(tiny.token_ids(1, 16 * windows))
    learnt, held_out = mixed_samples(small(), TOKENIZER, text, 16 * 20, 16, 0, mix)
    further = bypass_samples(text, learnt, mix) or learnt[:0]
    openings = [{row[:12] for row in rows(samples)} for samples in (further, learnt, held_out)]
    assert len(openings[0] - openings[1] - openings[2]) == len(further) == more


def test_the_mixture_is_even_seeded_and_apart_from_what_is_held_out():
    model = small()
    samples, held_out = mixed_samples(model, TOKENIZER, TEXT, 64 * 50, 64, 0, mix=0.6)
    own = [TEXT.ids.tobytes().find(row[:48].numpy().tobytes()) >= 0 for row in samples.ids]
    assert [sum(own[start : start + 10]) for start in range(0, 50, 10)] == [4] * 5
    assert Counter(kind for kind, mine in zip(samples.kinds, own, strict=True) if mine) == {"text": 15, "quotes": 5}
    assert len(held_out) == 10
    assert set(held_out.kinds) >= {"text", "questions", "code", "maths", "quotes", "chat", "languages"}
    assert not rows(samples) & rows(held_out)
    again, other = (mixed_samples(model, TOKENIZER, TEXT, 64 * 50, 64, seed, mix=0.6)[0] for seed in (0, 1))
    assert rows(again) == rows(samples) != rows(other)


def test_mix_zero_leaves_the_text_as_it_is_and_runs_no_model():
    samples, held_out = mixed_samples(None, TOKENIZER, TEXT, 64 * 20, 64, 0, mix=0)
    assert (len(samples), len(held_out)) == (20, 10)
    assert rows(samples) | rows(held_out) <= {tuple(window.tolist()) for window in TEXT.windows(64)}


def test_synthetic_text_makes_up_for_a_short_text():
    samples, held_out = mixed_samples(small(), TOKENIZER, Tokens.from_ids(range(40)), 64 * 8, 64, 0)
    assert (len(samples), samples.kinds.count("text"), held_out.kinds.count("text")) == (8, 1, 0)
    assert samples[samples.kinds.index("text")].tokens == 40


@pytest.mark.parametrize("mix", [-0.1, 1.5, float("nan"), "half"])
def test_a_bad_share_is_refused(mix):
    with pytest.raises(MoDError, match="--mix is the share"):
        mixed_samples(None, TOKENIZER, TEXT, 640, 64, 0, mix)


def test_a_quote_comes_from_the_windows_own_prompt():
    windows = UserSamples(Tokens.from_ids(range(64 * 8)), 64, 0)
    quoting = [bool(torch.isin(windows[i].ids[0, -8:], windows[i].ids[0, :48]).all()) for i in range(8)]
    assert quoting == [False, False, False, True] * 2


def test_the_users_replies_keep_their_boundary_and_are_packed(tmp_path):
    lines = (json.dumps({"prompt": f"Say {n:03}.", "completion": f"{n:03}"}) for n in range(200))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    samples, _ = mixed_samples(small(), TOKENIZER, load_tokens(tmp_path / "rows.jsonl", TOKENIZER), 64 * 16, 64, 0)
    documents = [each for each in samples.documents() if each.kinds == ("text",)]
    assert len(documents) >= 4 * samples.kinds.count("text") > 0
    for each in documents:
        prompt, answer = (TOKENIZER.decode(each.ids[mask]) for mask in (each.prompt, each.scored))
        assert answer == f"{prompt[4:7]}</s>"


def test_the_model_writes_at_most_a_third(monkeypatch):
    asked = []
    monkeypatch.setattr(
        windows, "continuations", lambda _, openings, *__: asked.extend(openings) or [[65] * o.limit for o in openings]
    )
    samples, _ = mixed_samples(small(), TOKENIZER, None, 512 * 60, 512, 0, held_out=0)
    assert 0.15 < sum(opening.limit for opening in asked) / samples.tokens <= 1 / 3


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_passages_in_a_batch_are_those_of_each_alone(name, monkeypatch):
    monkeypatch.setattr(passages, "TEMPERATURE", 1e-6)
    model, openings = small(name), [Opening([1, 2, 3, 4, 5], 4), Opening([6], 7), Opening([7, 8], 6)]
    stock = tiny.dense(name, num_hidden_layers=1)
    for opening, new in zip(openings, continuations(model, openings, 0), strict=True):
        logits = stock(torch.tensor([opening.ids + new])).logits[0, len(opening.ids) - 1 : -1]
        assert (len(new), new) == (opening.limit, logits.argmax(-1).tolist())


def test_a_model_that_would_loop_does_not(monkeypatch):
    monkeypatch.setattr(passages, "TEMPERATURE", 1e-6)
    (new,) = continuations(small(), [Opening([1], 120)], 0, vocabulary=16)
    stretches = [tuple(new[at : at + LONGEST_REPEAT + 1]) for at in range(len(new) - LONGEST_REPEAT)]
    assert len(set(stretches)) == len(stretches)


@pytest.mark.parametrize("source", [facts.statements, facts.rows])
def test_an_answers_names_and_numbers_are_in_its_document(source):
    for seed in range(40):
        for fact in islice(source(Random(seed)), 10):
            rare = re.findall(r"(?<= )[A-Z]\w+|\d+", fact.answer)
            assert all(word in fact.text for word in rare), fact


def test_the_sums_in_worked_solutions_are_right():
    rng, checked = Random(0), 0
    for _ in range(300):
        for left, right in re.findall(r"\b(\d+(?: ?[-+*/x] ?\d+)+) ?= ?\$?(\d+(?:\.\d+)?)", problem(rng)[1]):
            assert eval(left.replace("x", "*")) == pytest.approx(float(right))
            checked += 1
    assert checked > 50


def test_code_for_measuring_is_never_learnt_from():
    learnt, kept = library.source_files(), library.source_files("[p-z]")
    assert {"argparse.py", "decoder.py"} <= {file.name for file in learnt}
    assert "zipapp.py" in {file.name for file in kept}
    assert not learnt.keys() & kept.keys()


def test_an_absurd_amount_of_synthetic_text_is_refused_before_any_is_written():
    with pytest.raises(MoDError, match="limit is 10,000,000"):
        mixed_samples(small(), TOKENIZER, TEXT, 10**12, 64, 0)
