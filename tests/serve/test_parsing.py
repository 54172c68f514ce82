"""Reasoning and tool calls in an answer's text, in each model's own format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import byte_tokenizer, published

from hf_mod.chat.call_formats import HERMES, call_format
from hf_mod.chat.parsing import AnswerParser, DeclaredParser

THINK = "<think>", "</think>"
SCHEMAS = {"tide": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}}


def parsed(parser, pieces):
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True)
    texts = ("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "content"))
    return *texts, [(part.name, json.loads(part.text)) for part in parts if part.kind == "call"]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_7b_v0_3", "mistral_medium_3_5"]
)
def test_a_call_is_read_as_the_models_template_writes_it(name):
    tokenizer, asked = byte_tokenizer(name), [{"role": "user", "content": "a"}]
    calls = [("tide", {"port": "7", "days": 7}), ("tide", {"port": 'é"}'})][: 1 if "llama" in name else 2]
    written = [{"id": "abcdefghi", "function": {"name": each[0], "arguments": each[1]}} for each in calls]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(
        [*asked, {"role": "assistant", "content": "", "tool_calls": written}], tokenize=False
    )
    answer = whole.removeprefix(prompt).rstrip().removesuffix("<|im_end|>").removesuffix("<|eot_id|>")
    parser = AnswerParser(THINK, False, call_format(published(name), "llama"), SCHEMAS)
    assert parsed(parser, answer) == ("", "", calls)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Plain <b> text \n", ("", "  Plain <b> text \n", [])),
        ("<think>\nLow.\n</think>\n\nAt six <think>", ("Low.", "At six <think>", [])),
        ("<think>Cut off </thi", ("Cut off </thi", "", [])),
        ('Wait.\n<tool_call>{"name": "tide"}</tool_call>', ("", "Wait.", [("tide", {})])),
        (
            '<tool_call>{"name": "a", "arguments": {"b": "</tool_call>"}}</tool_call>',
            ("", "", [("a", {"b": "</tool_call>"})]),
        ),
        ('So <tool_call>{"name": 3}</tool_call> no', ("", 'So <tool_call>{"name": 3}</tool_call> no', [])),
        ('<tool_call>{"name": "ti', ("", '<tool_call>{"name": "ti', [])),
    ],
)
def test_no_text_is_lost(text, expected):
    assert parsed(AnswerParser(THINK, False, HERMES, SCHEMAS), [text]) == expected


def test_json_that_names_no_tool_is_content_where_no_tag_marks_a_call():
    text = '{"name": "Brest", "parameters": {}}'
    assert parsed(AnswerParser(None, False, call_format(published("llama3_1"), "llama"), SCHEMAS), text)[1] == text


PIECES = [*THINK, *HERMES.tags, '{"name": "tide"}', " ", "\n", "a", "<", "</", "{"]


@given(st.lists(st.sampled_from(PIECES), max_size=12), st.booleans())
def test_the_parts_do_not_depend_on_how_the_text_is_cut(pieces, reasoning):
    text = "".join(pieces)
    whole, *others = (parsed(AnswerParser(THINK, reasoning, HERMES, SCHEMAS), cut) for cut in ([text], pieces, text))
    assert others == [whole, whole]


def test_a_tokenizer_may_declare_a_format_of_its_own():
    tokenizer, call = byte_tokenizer(), {"type": "function", "function": "{content}"}
    fields = {"reasoning_content": {"open": "((", "close": "))", "content": "text"}, "content": {"content": "text"}}
    fields["tool_calls"] = {"open": "@@", "close": "$$", "repeats": True, "content": "json", "transform": call}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    prompt, text = tokenizer.encode("assistant\n"), '((Low.))Wait.@@{"name": "tide", "arguments": {}}$$'
    assert parsed(DeclaredParser(tokenizer, prompt, []), text) == ("Low.", "Wait.", [("tide", {})])
    assert parsed(DeclaredParser(tokenizer, prompt, []), "a@@no$$b")[1] == "a@@no$$b"
