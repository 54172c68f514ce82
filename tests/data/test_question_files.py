"""Question files give the same prompts and references in every format."""

import json

import datasets
import pandas as pd
import pytest

from hf_mod import MoDError
from hf_mod.data.literals import literal
from hf_mod.data.prompts import read_prompts


def read(tmp_path, name, content, column=None, reference_column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_prompts(tmp_path / name, column, reference_column)
    return [([f"{m['role'][0]}:{m['content']}" for m in each.messages], each.references) for each in found]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "One?\r\nTwo?\r\n".encode("utf-16"), [(["u:One?"], []), (["u:Two?"], [])]),
        ("a.txt", "One\nline more\n \nTwo?", [(["u:One\nline more"], []), (["u:Two?"], [])]),
        ("a.csv", "\ufeffQuestion;Answer\nSum?;4\nWhy?;\n", [(["u:Sum?"], ["4"]), (["u:Why?"], [])]),
        (
            "a.json",
            '[{"question": "Q", "context": "C", "answers": {"text": ["a", "b"]}}]',
            [(["u:C\n\nQ"], ["a", "b"])],
        ),
        ("a.jsonl", '{"system": "S", "instruction": "I", "input": "X", "output": 0}', [(["s:S", "u:I\n\nX"], ["0"])]),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}',
            [(["u:Q"], ["A"])],
        ),
    ],
)
def test_prompts_are_read_as_people_save_them(name, content, expected, tmp_path):
    assert read(tmp_path, name, content) == expected


def test_other_columns_have_to_be_named(tmp_path):
    row = '{"mail": "M", "task": "T"}'
    with pytest.raises(MoDError, match="It has: mail, task"):
        read(tmp_path, "a.jsonl", row)
    assert read(tmp_path, "a.jsonl", row, "task,mail") == [(["u:T\n\nM"], [])]


ASKED = {"question": "Q"}
ANIMALS = 'u:Q\n\nA. cat\nB. it\'s a "dog"'
PETS = ["cat", 'it\'s a "dog"']
QAS = [{"question": "Q", "answers": [{"text": "a", "answer_start": 0}] * 2}, {"question": "R", "answers": []}]
LAYOUTS = [
    (
        [ASKED | {"contexts": ["C", "D"], "answer": 4}, ASKED | {"answer": None}],
        [("u:C\n\nD\n\nQ", ["4"]), ("u:Q", [])],
    ),
    ([ASKED | {"ctxs": [{"title": "T", "text": "C"}], "answers": ["a", "b"]}], [("u:T\nC\n\nQ", ["a", "b"])]),
    (
        [ASKED | {"context": {"title": ["T", "U"], "sentences": [["C.", " D."], ["E."]]}, "answer": True}],
        [("u:T\nC. D.\n\nU\nE.\n\nQ", ["True"])],
    ),
    ([ASKED | {"answers": {"text": ["a", "b"], "answer_start": [0, 1]}}], [("u:Q", ["a", "b"])]),
    ([ASKED | {"answer": {"value": "a", "aliases": ["b"]}}], [("u:Q", ["a", "b"])]),
    ([{"question": "['x']", "answer": "[1, 2]"}], [("u:['x']", ["[1, 2]"])]),
    ([{"title": "T", "paragraphs": [{"context": "C", "qas": QAS}]}], [("u:C\n\nQ", ["a"]), ("u:C\n\nR", [])]),
    ([ASKED | {"choices": PETS, "answer": at} for at in (1, 0)], [(ANIMALS, PETS[1:]), (ANIMALS, PETS[:1])]),
    ([ASKED | {"options": PETS, "label": at} for at in (1, 2)], [(ANIMALS, PETS[:1]), (ANIMALS, PETS[1:])]),
    ([ASKED | {"choices": {"text": PETS, "label": ["A", "B"]}, "answerKey": "B"}], [(ANIMALS, PETS[1:])]),
    ([ASKED | {"A": PETS[0], "B": PETS[1], "answer": "a"}], [(ANIMALS, PETS[:1])]),
    ([ASKED | {"choices": [1, 5], "answer": at} for at in (1, 0)], [("u:Q\n\nA. 1\nB. 5", [n]) for n in "51"]),
    ([{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}], [("u:Q", ["A"])]),
]


@pytest.mark.parametrize(("rows", "expected"), LAYOUTS)
def test_every_format_gives_the_same_prompts(rows, expected, tmp_path):
    table = datasets.Dataset.from_list(rows)
    table.to_csv(tmp_path / "numpy.csv")
    table.to_parquet(tmp_path / "a.parquet")
    cells = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows]
    files = {
        "a.json": json.dumps({"version": "1.1", "data": rows}),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "python.csv": pd.DataFrame(rows).to_csv(index=False),
        "json.csv": pd.DataFrame(cells).to_csv(index=False),
        **{name: (tmp_path / name).read_bytes() for name in ("numpy.csv", "a.parquet")},
    }
    for name, content in files.items():
        assert read(tmp_path, name, content) == [([prompt], right) for prompt, right in expected], name


@pytest.mark.parametrize("text", ["[1] and [2]", "[citation needed]", "{x}", "[[1]", r"['\p']", "[" * 500 + "]" * 500])
def test_a_cell_that_only_looks_like_a_list_stays_text(text):
    assert literal(text) == text


def test_text_in_a_list_is_named_when_it_is_left_out(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ASKED | {"hints": [{"text": "H"}], "scores": [1, 2]}))
    assert [prompt.unread for prompt in read_prompts(tmp_path / "a.json", None)] == [("hints",)]


@pytest.mark.parametrize(
    ("row", "reference_column", "message"),
    [
        (ASKED | {"choices": ["x", "y", "z"], "answer": 1}, None, "whether the choices count from 0 or from 1"),
        (ASKED | {"choices": [2, 3, 4], "answer": 2}, None, "whether that is a choice's text"),
        (ASKED | {"choices": ["x", "y"], "answer": -1}, None, "not one of its choices"),
        (ASKED | {"choices": [["x"], ["y"]]}, None, '"choices" is nested'),
        (ASKED | {"answer": {"span": 1}}, None, '"answer" is nested'),
        ({"story": {"asked": [ASKED]}}, None, 'flatten what is nested in "story"'),
        (ASKED, "gold", 'has no "gold". It has: question. Choose with --reference-column'),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(row, reference_column, message, tmp_path):
    with pytest.raises(MoDError, match=message):
        read(tmp_path, "a.json", json.dumps([row]), None, reference_column)
