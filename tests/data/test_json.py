"""JSON is read as a stream, with the values of reading it whole, and its errors name their line."""

import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_mod.data import decode, json_rows, json_values
from hf_mod.data.documents import read_documents
from hf_mod.model.errors import MoDError

# Strings full of what is mended outside them.
PARTS = ['a": NaN,', ",\n]", "\n# b", "\n```", "\\ud83d", "\\", '"', ",", "😀", "é", 'a":' + "9" * 30, "\u2028", "x"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=6).map(lambda parts: "a" + "".join(parts))


def texts(path):
    return [piece.text for piece in read_documents(path, None)]


@given(st.lists(TEXTS, min_size=1, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]), st.booleans())
def test_rows_do_not_depend_on_where_a_block_ends(tmp_path_factory, values, block, indent, escaped):
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    rows = [{"score": float("nan"), "hash": 2**64 - 1, "text": text + "\0", "cut": "x"} for text in values]
    path.write_text(json.dumps(rows, indent=indent, ensure_ascii=escaped).replace('"x"', '"\\ude00"'), "utf-8")
    with patch.object(json_values, "BLOCK_CHARS", block):
        assert texts(path) == [row["text"] for row in rows]


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize("broken", ['{"text" "é"}', '{"text": b}', '{"text": "b"} {}', '{"text": "\\x"}', ",{}"])
@pytest.mark.parametrize("wrapper", ["[%s]", '// note\n\n{"data": [%s]}'])
def test_errors_name_the_line(tmp_path, monkeypatch, block, broken, wrapper):
    monkeypatch.setattr(json_values, "BLOCK_CHARS", block)
    text = wrapper % ",\n ".join(['{"text": "a"}'] * 9 + [broken, '{"text": "a long last row"}'])
    (tmp_path / "a.json").write_text(text, "utf-8")
    line = 10 + wrapper.count("\n")
    with pytest.raises(MoDError, match=rf"a\.json, line {line} is not valid JSON \([^\n]{{10,80}}\)\. Fix"):
        texts(tmp_path / "a.json")


@pytest.mark.parametrize("end", ["", ",", ', {"text": "b'])
def test_a_file_that_is_cut_short(tmp_path, end):
    (tmp_path / "a.json").write_text('[\n{"text": "a"}' + end)
    with pytest.raises(MoDError, match=r"a\.json ends in the middle of a value"):
        texts(tmp_path / "a.json")


@pytest.mark.parametrize("whole", [1, 1000])
def test_values_after_a_wrapper_are_read(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(json_rows, "WHOLE_CHARS", whole)
    (tmp_path / "a.json").write_text(
        '{\n"data": [{"text": "a"},\n], "page": 1} ["b"] // a comment\n {"data": ["c"]} {"text": "d"}'
    )
    assert texts(tmp_path / "a.json") == ["a", "b", "c", "d"]


@pytest.mark.parametrize("whole", [1, 1000])
def test_two_lists_of_rows_are_refused(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(json_rows, "WHOLE_CHARS", whole)
    (tmp_path / "a.json").write_text(json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}))
    with pytest.raises(MoDError, match="train"):
        texts(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "wrapper", "row", "gap"),
    [
        ("a.json", "[%s]", '{"text": "%s"}', ","),
        ("a.json", "[\n%s\n]", '{\n"text": "%s"\n}', ",\n"),
        ("a.json", '{"version": 1, "data": [%s], "next": null}', '{"text": "%s"}', ","),
        ("a.json", "%s", '{\n"text": "%s"\n}', "\n"),
        ("a.jsonl", "%s", '{"text": "%s"}', "\n"),
        ("a.csv", "id,text\n%s", "1,%s", "\n"),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name, wrapper, row, gap):
    for module, size in [(json_values, "BLOCK_CHARS"), (json_rows, "WHOLE_CHARS"), (decode, "BLOCK_BYTES")]:
        monkeypatch.setattr(module, size, 10_000)
    path = tmp_path / name
    path.write_text(wrapper % gap.join([row % ("word " * 400)] * 2000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_documents(path, None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 3
