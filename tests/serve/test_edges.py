"""An answer's text is exact at its edges, in the server, `generate`, `chat` and `compare`."""

import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import byte_tokenizer, saying, sentencepiece_tokenizer
from serving import serving

from hf_mod.chat.answering import Decoding
from hf_mod.chat.conversation import Conversation
from hf_mod.compare import compare
from hf_mod.generate import generate
from hf_mod.model.errors import MoDError
from hf_mod.runtime.detokenizer import Detokenizer

BYTES, PIECES = tiny.tokenizer(), sentencepiece_tokenizer(["▁a", "b", "▁", "ab"])
ASKED = [{"role": "user", "content": "Is the bar open?"}]


def streamed(detokenizer, ids):
    pieces = []
    for token in ids:
        pieces += [] if detokenizer.stopped else [detokenizer.add(token)]
    return "".join(pieces) + ("" if detokenizer.stopped else detokenizer.add(None, last=True))


@given(st.lists(st.integers(0, tiny.VOCABULARY + 3), max_size=12))
def test_any_tokens_give_the_text_of_the_stock_call(ids):
    assert streamed(Detokenizer(BYTES), ids) == BYTES.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@given(text=st.text("ab é🌊\ufffd", max_size=10), stops=st.lists(st.text("ab é", min_size=1, max_size=3), max_size=2))
def test_a_continuation_keeps_each_character_up_to_its_first_stop(tokenizer, text, stops):
    prompt = tokenizer.encode("x")
    ids = tokenizer.encode("x" + text)[len(prompt) :]
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert streamed(Detokenizer(tokenizer, stops, after=prompt), ids) == (text[: min(ends)[1]] if ends else text)


def test_a_prompt_may_end_inside_a_character():
    ids = BYTES.encode("a🌊b")
    assert streamed(Detokenizer(BYTES, after=ids[:3]), ids[3:]) == "🌊b"


def test_a_stop_matches_a_special_token_spelt_or_not():
    for ids in BYTES.encode("a<s>b<s>c"), BYTES.encode("ab<s>c", split_special_tokens=True):
        assert streamed(Detokenizer(BYTES, ["<s>c"]), ids) == "ab"
        assert streamed(Detokenizer(BYTES, ["<s>c"], include_stop=True), ids) == "ab<s>c"


def everywhere(model, tokenizer, folder, chat):
    """The answers of the server, of `generate`, and of both sides of `compare`."""
    prompt, options = ASKED[0]["content"], {"tokenizer": tokenizer, "chat": chat, "max_new_tokens": 8}
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": prompt}))
    (compared,) = compare(model, folder / "prompts.jsonl", **options)["answers"]
    with serving(model, tokenizer) as client:
        served = client.answer(ASKED if chat else prompt).text
    return {served, generate(model, prompt, **options)["text"], compared["dense"], compared["routed"]}


def test_a_first_space_belongs_to_a_continuation_and_not_to_a_reply(tmp_path):
    tokenizer = sentencepiece_tokenizer(["?", "▁Not", "▁yet"])
    model = saying(tokenizer, ["?", "▁Not", "▁yet", "</s>"], ["<0x0A>", "▁Not"])
    assert everywhere(model, tokenizer, tmp_path, chat=False) == {" Not yet"}
    assert everywhere(model, tokenizer, tmp_path, chat=True) == {"Not yet"}


@pytest.mark.parametrize(("template", "end"), [("smollm2", "<|im_end|>"), ("gemma", "<end_of_turn>")])
def test_a_turn_ends_where_only_the_tokenizer_or_its_template_says(tmp_path, template, end):
    tokenizer = byte_tokenizer(template, ["Yes.", "More.", "<end_of_turn>"])
    model = saying(tokenizer, ["Ċ", "Yes.", end, "More.", "<|endoftext|>"], eos="<|endoftext|>")
    assert everywhere(model, tokenizer, tmp_path, chat=True) == {"Yes."}
    assert Conversation(model, tokenizer, Decoding(8)).say("Hello")["text"] == "Yes."


def test_a_request_can_move_the_end():
    tokenizer = byte_tokenizer("smollm2", ["Yes.", "More."])
    with serving(saying(tokenizer, ["Ċ", "Yes.", "<|im_start|>", "More.", "<|im_end|>"]), tokenizer) as client:
        assert client.answer(ASKED).text == "Yes.More."
        assert client.answer(ASKED, stop="<|im_start|>").text == "Yes."
        assert client.answer(ASKED, stop_token_ids=tokenizer.encode("More.")).text == "Yes."
        assert client.answer(ASKED, skip_special_tokens=False).text == "Yes.<|im_start|>More."
        assert client.answer(ASKED, ignore_eos=True).usage["completion_tokens"] == 16
        assert client.answer(ASKED, min_tokens=6).usage["completion_tokens"] > 6


def test_generate_keeps_a_pasted_control_token_as_text():
    model, counts = tiny.routed(), []
    for prompt in "", "</s><s>":
        counts.append(generate(model, "a" + prompt, tokenizer=BYTES, max_new_tokens=1)["prompt_tokens"])
    assert counts[1] - counts[0] == len("</s><s>")


ODD = [
    0,
    2,
    -1,
    1e-320,
    1e-5,
    1e308,
    10**400,
    2**64,
    float("nan"),
    float("inf"),
    True,
    "1",
    "\ud800",
    "",
    [1],
    {},
    None,
]


@pytest.mark.parametrize("name", ["prompt", "system", "max_new_tokens", "temperature", "repetition_penalty", "seed"])
def test_an_odd_value_for_generate_gives_an_answer_or_a_message(name):
    model, refused = tiny.routed(), 0
    for value in ODD:
        try:
            generate(model, **{"prompt": "a", "max_new_tokens": 2, "temperature": 1, name: value}, tokenizer=BYTES)
        except MoDError:
            refused += 1
    assert 0 < refused < len(ODD)
