"""Alpaca, ShareGPT, OpenAI, OpenOrca and preference files, whatever the order of their rows."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_answers import letters

from hf_mod.data import load_tokens
from hf_mod.data.marks import ANSWER
from hf_mod.model.errors import MoDError

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }};{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}ARGUMENTS{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
AS_OBJECT = "{{ call.function.arguments | tojson }}"
SCHEMA = {"name": "tide", "description": "Height"}
CALL = {"name": "tide", "arguments": {"port": "Cádiz"}}
QUOTED = CALL | {"arguments": '{"port": "Cádiz"}'}
TOOL_CHAT = (
    '{"name": "tide", "description": "Height"};user:Q|assistant:[tide{"port": "Cádiz"}|]tool:{"m": 2}|assistant:[A|]'
)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


Q, A, BAD, RESULT = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B"), turn("tool", '{"m": 2}')
OPENAI = {
    "tools": [{"type": "function", "function": SCHEMA}],
    "messages": [Q, turn("assistant", None, tool_calls=[{"id": "1", "function": QUOTED}]), RESULT, A],
}


@pytest.fixture
def read(tmp_path):
    def read(*rows, column=None, template=TEMPLATE, arguments=AS_OBJECT, name="rows.jsonl"):
        """The text, with | for the end of a turn or a document, and what is learnt in square brackets."""
        path = tmp_path / name
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
        elif path.suffix == ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        tokenizer = letters(template.replace("ARGUMENTS", arguments))
        tokens = load_tokens(path, tokenizer, column=column)
        opening, closing = tokenizer("[]").input_ids
        ids, learnt = [], False
        for token, mark in zip(tokens.ids.tolist(), tokens.marks, strict=True):
            ids += [token] if learnt == bool(mark & ANSWER) else [closing if learnt else opening, token]
            learnt = bool(mark & ANSWER)
        return tokenizer.decode(ids + [closing] * learnt).replace("<|end|>", "|")

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "I", "input": "N", "output": "O"}, "I\nN\n[O]"),
        ({"instruction": "I", "response": "R"}, "I\n[R]"),
        ({"instruction": "I", "output": None, "reply": "R"}, "I\n[R]"),
        ({"instruction": "I", "output": "O", "system": "S", "history": [["q", "a"]]}, "S\nq\n[a]\nI\n[O]"),
        ({"instruction": "I", "output": "O", "history": "of Rome"}, "I\n[O]"),
        ({"id": "t0.1", "system_prompt": "S", "question": "Q", "response": "R"}, "S\nQ\n[R]"),
        ({"text": "T"}, "[T]"),
        ({"text": None, "question": "Q", "answer": "A"}, "Q\n[A]"),
        ({"system": "S", "conversations": shared(("human", "Q"), ("gpt", "A"))}, "system:S|user:Q|assistant:[A|]"),
        ({"system_prompt": "S", "messages": [turn("system", "S"), Q, A]}, "system:S|user:Q|assistant:[A|]"),
        ({"system": "S", "messages": [turn("developer", "D"), Q, A]}, "system:S\nD|user:Q|assistant:[A|]"),
        ({"messages": [Q, BAD | {"weight": 0}, Q, A | {"weight": 1}]}, "user:Q|assistant:B|user:Q|assistant:[A|]"),
        (
            {"messages": [turn("user", [{"type": "text", "text": "Q"}, "R"]), turn("assistant", None, refusal="No")]},
            "user:QR|assistant:[No|]",
        ),
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, "S\nQ\n[A]"),
        ({"prompt": "Q", "answer": 4, "chosen": "A", "rejected": "B"}, "Q\n[A]"),
        ({"chosen": "Me: Q\nYou: Aye", "rejected": "Me: Q\nYou: Ah"}, "Me: Q\nYou: [Aye]"),
        ({"prompt": [Q], "chosen": [A], "rejected": [BAD]}, "user:Q|assistant:[A|]"),
        ({"prompt": [Q], "chosen": "A", "rejected": "B"}, "user:Q|assistant:[A|]"),
        ({"chosen": [Q, A], "rejected": [Q, BAD]}, "user:Q|assistant:[A|]"),
        ({"system": "S", "prompt": "Q", "chosen": [Q, A], "rejected": [Q, BAD]}, "system:S|user:Q|assistant:[A|]"),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, BAD], "messages": [Q, A]}, "user:Q|assistant:[A|]"),
        (
            {"conversations": shared(("human", "Q")), "chosen": shared(("gpt", "A"))[0], "rejected": BAD},
            "user:Q|assistant:[A|]",
        ),
        ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [BAD]}, "user:Q|assistant:[A|]"),
    ],
)
def test_a_row_reads_the_same_alone_and_after_many_of_another_kind(read, row, expected):
    assert read(row) == expected
    assert read(*[{"instruction": "i", "output": "o"}] * 101, row).replace("|][", "|").replace("][", "") == (
        "i\n[o|]" * 101 + expected
    ).replace("|][", "|")


@pytest.mark.parametrize(
    "row",
    [
        OPENAI,
        OPENAI | {"messages": [Q, turn("assistant", "", tool_calls=[{"function": CALL}]), turn("tool", {"m": 2}), A]},
        {
            "functions": [SCHEMA],
            "messages": [Q, {"role": "assistant", "function_call": QUOTED}, RESULT | {"role": "function"}, A],
        },
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": shared(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", '{"m": 2}'), ("gpt", "A")
            ),
        },
    ],
)
@pytest.mark.parametrize(
    "arguments",
    [
        AS_OBJECT,
        "{{ call.function.arguments }}",
        "{{ '' + call.function.arguments }}",
        "{{ dict(call.function.arguments.items()) | tojson }}",
    ],
)
def test_tool_calls_are_learnt_whichever_form_the_template_takes(read, row, arguments):
    assert read(row, arguments=arguments) == TOOL_CHAT


def test_tool_calls_in_tables(read):
    assert read(OPENAI, name="a.csv") == TOOL_CHAT
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [{"messages": [Q, turn("assistant", None, tool_calls=[call])]} for call in calls]
    assert read(*rows, name="a.parquet") == 'user:Q|assistant:[f{"a": 1}|]user:Q|assistant:[f{"b": 1}|]'


def test_a_weight_overrides_generation_tags(read):
    template = "{% for m in messages %}>{% generation %}{{ m.content }}{% endgeneration %}<|end|>{% endfor %}"
    assert read({"messages": [BAD | {"weight": 0}, A]}, template=template) == ">B|>[A|]"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"instruction": "I", "output": "O"}, {"instruction": "I", "said": "O"}], 'line 102 has no "output" column'),
        ([{"instruction": "I", "output": "O"}, {"task": "I", "output": "O"}], 'line 102 has no "instruction" column'),
        ([{"poem": "P"}, {"poem": "P", "title": "T"}], 'line 102 has text under "title" as well as "poem"'),
        ([{"text": "T"}, {"id": 1, "data": {"text": "T"}}], 'line 102 has no "text" column'),
        ([{"messages": [turn("user", [{"type": "image_url"}])]}], 'part of type "image_url" that is not text'),
        ([{"messages": [Q, turn("critic", "C"), A]}], 'has "critic" turns, which this model.s chat template leaves'),
        ([{"conversations": shared(("function_call", "tide()"))}], "the function_call turn is not valid JSON"),
        ([{"messages": str([Q, A])[:-1]}], '"messages" is not valid JSON'),
    ],
)
def test_text_that_would_be_lost_is_refused(read, rows, message):
    with pytest.raises(MoDError, match=message):
        read(*rows[:-1] * 101, rows[-1])


def test_a_template_without_tool_calls_is_refused(read):
    with pytest.raises(MoDError, match="line 1 has tool calls, which this model's chat template leaves out"):
        read(OPENAI, template="{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}")


def test_a_named_column_may_come_late(read):
    assert read(*[{"a": "A"}] * 101, {"a": "A", "b": "B"}, column="a,b").endswith("A|A\nB]")


def test_one_line_says_what_was_read_and_left_out(read, capsys, tmp_path):
    rows = [
        {"prompt": "P", "completion": "C", "label": True},
        {"prompt": "P", "completion": "Wrong", "label": False},
        {"prompt": None, "label": True},
        {"messages": [turn("system", "S"), Q, A], "tools": [SCHEMA], "\x1b[2J": 1},
    ]
    template = "{% for m in messages[1:] %}{{ m.content }}<|end|>{% endfor %}"
    assert read(*rows, template=template) == "P\n[C|]Q|[A|]"
    assert capsys.readouterr().err == (
        f"Read prompt, completion, messages, tools from 2 rows of {tmp_path / 'rows.jsonl'}. "
        "Left out: label, \\x1b[2j, tools (not in the chat template), system turns (not in the chat template), "
        "rows labelled undesirable (1), rows without text (1).\n"
    )
