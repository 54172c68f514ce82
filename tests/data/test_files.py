"""Formats, encodings and columns: untidy files give the documents of tidy ones, or say what is wrong."""

import gzip
import json
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pieces import read_documents

from hf_mod.model.errors import MoDError

TEXTS = ["Café, très bon; oui.", "NA", "007", 'She said "hi"\nand left.']
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
BODY = '1,"Café, très bon; oui."\n2,NA\n3,007\n4,"She said ""hi""\nand left."\n'
ONE_COLUMN = re.sub(r"(?m)^\d,", "", BODY)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def separated(delimiter):
    return re.sub(r"(?m)^(\d|id),", rf"\1{delimiter}", "id,text\n" + BODY)


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [piece[0] for piece in read_documents(path, column)]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_newlines_and_gzip(read, encoding, newline):
    plain = "  Café – 5 €\n\nend \n"
    for name, text, expected in [
        ("a [1].txt", plain, [plain]),
        ("a.csv", separated(","), TEXTS),
        ("a.jsonl", JSONL, TEXTS),
    ]:
        content = text.replace("\n", newline).encode(encoding)
        assert read(name, content) == read(name.upper() + ".gz", gzip.compress(content)) == expected


@pytest.mark.parametrize("text", ["a" * 47 + "é", "é\né\n", "\x1b[31mred\x1b[0m\n" * 4, "∀x∈ℝ: x²≥0 ⇒ √x", "£5 ½ ±2°"])
def test_utf_8_that_looks_odd_is_still_utf_8(read, text):
    assert read("a.txt", text) == [text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", separated(";")),
        ("a.csv", separated(", ")),
        ("a.csv", separated("\t")),
        ("a.tsv", separated("\t")),
        ("a.csv", "ID, TEXT \n" + BODY),
        ("a.csv", "id,review\n" + BODY),
        ("a.csv", separated(";").replace("id;", "Name, first name;")),
        ("a.csv", separated("|")),
        ("a.csv", ",review\n" + BODY),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(TEXTS, indent=1)),
        ("a.json", json.dumps({"version": "one", "tags": ["x"], "data": ROWS}, indent=1)),
        ("a.json", JSONL),
        ("a.json", json.dumps({"id": [1, 2, 3, 4], "text": TEXTS})),
        ("a.json", json.dumps({"text": TEXTS})),
        ("a.json", json.dumps([row | {"score": float("nan"), "hash": 2**64} for row in ROWS], indent=1)),
        ("a.csv", "\nid,text\n\n,\n9,\n\ufeffid,text\n" + BODY + "\n\n"),
        ("a.csv", "Text\n" + ONE_COLUMN),
        ("a.csv", "review\n" + ONE_COLUMN),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.jsonl", '\n{"id": 9, "text": null}\n{"id": 8}\n{"text": NaN}\n{}\nnull\n' + JSONL),
        ("a.jsonl", JSONL.replace('"text"', '" Text"').replace("\\n", "\\r\\n")),
        ("a.jsonl", JSONL.replace('"text"', '"spans": [{"label": "x"}], "note"')),
    ],
)
def test_same_documents(read, name, content):
    assert read(name, content) == TEXTS


def test_parquet(read, tmp_path):
    pq.write_table(pa.Table.from_pylist([*ROWS, {"id": 9, "text": None}]), tmp_path / "source")
    content = (tmp_path / "source").read_bytes()
    assert read("a [1].parquet", content) == read("a.parquet.gz", gzip.compress(content)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("script.py", "x = 1\n", ["x = 1\n"]),
        ("notes", "An export left one NUL\0 in this text.", ["An export left one NUL\0 in this text."]),
        ("a.csv", "text\nYes, no\nMaybe\n", ["Yes, no", "Maybe"]),
        ("a.csv", "text\n" + "long " * 50_000, ["long " * 50_000]),
        ("a.json", '{"text": "cut \\ud83d", "spans": [{"a": 1}]}', ["cut \ufffd"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_but_valid(read, name, content, expected):
    assert read(name, content) == expected


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"title": "T", "content": "C"}, None, "C"),
        ({"id": "x1", "poem": "P"}, None, "P"),
        ({"completion": "C", "prompt": "P"}, None, "P\nC"),
        ({"question": "Q", "answer": 0}, None, "Q\n0"),
        ({"instruction": "I", "input": "N", "output": "O"}, None, "I\nN\nO"),
        ({"instruction": "I", "input": "", "output": "O"}, None, "I\nO"),
        ({"prompt": "P", "completion": "C", "text": "T"}, None, "T"),
        ({"text": "T", "My Title": "M"}, "my title", "M"),
        ({"a": "A", "b": ["B", "C"]}, "b, a", "B\nC\nA"),
        ({"a,b": "X", "a": "A", "b": "B"}, "a,b", "X"),
        ({"prompt": "P", "messages": MESSAGES}, None, MESSAGES),
        ({"id": "x1", "dialogue": MESSAGES}, None, MESSAGES),
        ({"messages": json.dumps(MESSAGES)}, None, MESSAGES),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, None, MESSAGES),
        ({"messages": [{"role": "user", "content": [{"text": "Hi"}], "name": None}]}, None, MESSAGES[:1]),
        (MESSAGES, None, MESSAGES),
    ],
)
def test_columns(read, row, column, expected):
    assert read("a.jsonl", json.dumps(row), column) == [expected]


@pytest.mark.parametrize(
    "role", ["Assistant", " assistant: ", "assistant.", "ａｓｓｉｓｔａｎｔ", "model", "Bot", "AI"]
)
def test_names_for_the_assistant(read, role):
    assert read("a.json", json.dumps([MESSAGES[0], {"role": role, "content": "Hello"}])) == [MESSAGES]


def test_sharegpt(read):
    (chat,) = read("a.json", '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}')
    assert [(message["role"], message["content"]) for message in chat] == [("user", "Hi"), ("assistant", "Yo")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", " has no text"),
        ("a.csv", "id,text\n", " has no text"),
        ("a.json", "[]", " has no text"),
        ("a.jsonl", '{"text": null}', " has no text"),
        ("a.bin", bytes(range(256)), " is a binary file"),
        ("a.docx", b"PK", " is a .docx file, which cannot be read as text. Export it as plain text."),
        ("a.xlsx", b"PK", " is a .xlsx file, which cannot be read as text. Export it as CSV."),
        ("a.txt", "Привет, мир".encode("utf-16-le"), " is a binary file, or UTF-16 that is damaged or has no BOM"),
        ("a.txt", "The café.".encode("cp1252"), ' is not valid UTF-8: it has the byte 0xe9 after "The caf"'),
        ("a.csv", "text\nŁódź\n".encode("cp1250"), " is not valid UTF-8"),
        ("a.txt", "é\n".encode() * 9000 + b"\xff", " is not valid UTF-8: it has the byte 0xff"),
        ("a.csv", "It was good.\nIt was bad.\n", ', line 1 ("It was good.") may be a title or data'),
        ("a.csv", "1,good\n2,bad\n", ', line 1 ("1, good") may be a title or data'),
        ("a.csv", "Export\n" + separated(";"), ', line 1 ("Export") may be a title or data'),
        ("a.csv", "Export,\n" + separated(","), ', line 1 ("Export") may be a title or data'),
        ("a.csv", "Posts,,Votes\nid,text,up\n1,a,2\n", ', line 1 ("Posts, Votes") may be a title or data'),
        ("a.csv", "sep=;\n" + separated(";"), ', line 1 ("sep=") may be a title or data'),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n', ", line 2 has a stray or unclosed quote"),
        ("a.json", "// note\n[]", ", line 1 is not valid JSON (Expecting value at column 1, before '// note')"),
        ("a.json", '[\n{"text": "a"},', ", line 2 is not valid JSON (Expecting value at its end)"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', ' has no "text" column. It has: train, test'),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', ", item 1 holds whole columns"),
        ("a.txt.gz", gzip.compress(b"some text")[:-6], " is a damaged or incomplete gzip file"),
        ("a.parquet", "text", " is not valid Parquet"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', ", line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}\n', ", line 1 is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', ", line 3 is not valid JSON"),
        ("a.json", '["a", 2]', ", item 2 is neither an object nor a string"),
        ("a.jsonl", '{"a": "x", "b": "y"}', ' has no "text" column. It has: a, b. Choose with --column.'),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', ', line 2 has no "text" column. It has: txt.'),
        ("a.jsonl", '{"text": {"en": "a"}}', ', line 1: "text" holds a dict'),
        ("a.jsonl", '{"messages": [{"role": "user", "txt": "a"}]}', ", line 1 has a message without"),
        ("a.csv", "count\n1\n2\n", ' has no "text" column. It has: count.'),
        ("a.csv", "text,text\na,b\n", ', line 2 has more than one "text" column'),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', ", line 4 has 3 cells where the header has 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', ", line 3 has a stray or unclosed quote"),
        ("a.csv", 'text\na\n"b\nc\n', ", line 3 has a stray or unclosed quote"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(MoDError, match=re.escape(name + message)) as caught:
        read(name, content)
    assert "\n" not in str(caught.value)


def test_missing_chosen_column(read):
    with pytest.raises(MoDError, match=r'no "body" column\. It has: id, text\.'):
        read("a.csv", separated(";"), "text,body")


def test_one_column_of_any_name_can_be_chosen(read):
    assert read("a.csv", "My review\n" + ONE_COLUMN, "my review") == TEXTS


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("a.json", "", '{"text": "%s"}\n'), ("a.jsonl", "", '{"text": "%s"}\n'), ("a.csv", "id,text\n", "1,%s\n")],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, header, row):
    path = tmp_path / name
    path.write_text(header + row % ("word " * 400) * 2000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_documents(path, None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 3
