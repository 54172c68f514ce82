"""JSON is read as a stream, with the values and the error positions of reading it whole."""

import io
import json
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_mod.data import decode, json_rows, json_scanner
from hf_mod.data.documents import read_documents
from hf_mod.model.errors import MoDError

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]), st.booleans())
def test_items_do_not_depend_on_where_the_buffer_ends(values, block, indent, escaped):
    stream = io.StringIO(json.dumps(values, indent=indent, ensure_ascii=escaped))
    with patch.object(json_scanner, "BLOCK_CHARS", block):
        assert list(json_scanner.Scanner(stream, Path("a.json")).items()) == values


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize("broken", ['{"text" "b"}', '{"text": b}', '{"text": "b"} {}', '{"text": "\\x"}', ",{}"])
@pytest.mark.parametrize("wrapper", ["[%s]", '{"data": [%s]}'])
@pytest.mark.parametrize("gap", [", ", ",\n "])
def test_errors_name_the_line_and_column(tmp_path, monkeypatch, block, broken, wrapper, gap):
    monkeypatch.setattr(json_scanner, "BLOCK_CHARS", block)
    text = wrapper % gap.join(['{"text": "a"}'] * 9 + [broken, '{"text": "a long last row"}'])
    with pytest.raises(json.JSONDecodeError) as whole:
        json.loads(text)
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(MoDError, match=rf"a\.json, line {whole.value.lineno} .* column {whole.value.colno}\)"):
        list(read_documents(tmp_path / "a.json", None))


@pytest.mark.parametrize("end", ["", ","])
def test_a_file_cut_between_rows(tmp_path, end):
    (tmp_path / "a.json").write_text('[\n{"text": "a"}' + end)
    with pytest.raises(MoDError, match=r"a\.json ends at line 2 without its closing \]"):
        list(read_documents(tmp_path / "a.json", None))


def test_values_after_a_wrapper_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(json_scanner, "BLOCK_CHARS", 5)
    (tmp_path / "a.json").write_text(
        '{"data": [{"text": "a"},], "page": 1} ["b"] // a comment of some length\n {"data": ["c"]} {"text": "d"}'
    )
    assert [piece.text for piece in read_documents(tmp_path / "a.json", None)] == ["a", "b", "c", "d"]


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
    for module, size in [(json_scanner, "BLOCK_CHARS"), (json_rows, "LINE_CHARS"), (decode, "BLOCK_BYTES")]:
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
