"""Large rows are refused at a stated limit, and below it the work grows with their size. A sample costs less."""

import gzip
import json
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_answers import MESSAGES, chatml, letters
from transformers import ByT5Tokenizer

from hf_mod.data import check_data, limits, load_tokens, pieces, shares, turns
from hf_mod.model.errors import MoDError

BODY = "{{ m.content }}{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}END"
# Reasoning models write the turns after the last question unlike the earlier ones.
THINKING = "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}?{% endif %}"
TAGGED = "{% if m.role == 'assistant' %}{% generation %}BODY{% endgeneration %}{% else %}BODY{% endif %}"


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def long_chat(rounds):
    call = {"role": "assistant", "tool_calls": [{"name": "look"}]}
    turn = [
        {"role": "user", "content": "ok"},
        call,
        {"role": "tool", "content": "ok"},
        MESSAGES[-1] | {"content": "ok"},
    ]
    return {"messages": MESSAGES[:1] + turn * rounds}


def watched(tokenizer, monkeypatch):
    """The sizes of what the tokenizer is given to tokenise, and to render."""
    sizes, kind = [], type(tokenizer)
    for name, size in [("__call__", lambda texts: list(map(len, texts))), ("apply_chat_template", lambda x: [len(x)])]:

        def method(self, given, *, size=size, original=getattr(kind, name), **options):  # noqa: B008
            sizes.extend(size(given))
            return original(self, given, **options)

        monkeypatch.setattr(kind, name, method)
    return sizes


def same(one, other):
    return (one.ids.tolist(), one.marks.tolist()) == (other.ids.tolist(), other.marks.tolist())


@pytest.mark.parametrize(
    ("name", "opening", "filling"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', "word "),
        ("a.jsonl", '{"text": "', "word, "),
        ("a.csv", "text\n", "word "),
        ("a.csv", 'text\n"', "word\n"),
    ],
)
def test_a_huge_row_is_refused_before_its_end(tmp_path, monkeypatch, name, opening, filling):
    monkeypatch.setattr(limits, "ROW_CHARS", 10_000)
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress((opening + filling * 1_000_000).encode(), 1)[:-9])  # reaching the end is an error
    with pytest.raises(MoDError, match=r"line \d+ has a row of over 10,000 characters"):
        check_data(path)


def test_a_huge_json_array_is_refused_before_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_CHARS", 1_000_000)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[\n" + b'"word",\n' * 1_000_000, 1)[:-9])
    with pytest.raises(MoDError, match="JSON of over 1,000,000 characters"):
        check_data(tmp_path / "a.json.gz")


@pytest.mark.parametrize("size", [2_000, 20_000])
def test_a_huge_row_in_parquet(tmp_path, monkeypatch, size):
    monkeypatch.setattr(limits, "ROW_CHARS", 1_000)
    pq.write_table(pa.table({"text": ["a" * size]}), tmp_path / "a.parquet")
    with pytest.raises(MoDError, match="has a row of over 1,000 characters"):
        check_data(tmp_path / "a.parquet")


@pytest.mark.parametrize("wrapper", ['{"text": "a"}\n%s\n', '[{"text": "a"},\n%s]'])
def test_nesting_and_digits(tmp_path, wrapper):
    def check(value):
        (tmp_path / "a.json").write_text(wrapper % f'{{"text": "b", "more": {value}}}')
        check_data(tmp_path / "a.json")

    check("[" * 99 + "]" * 99)
    for depth in (100, 50_000):
        with pytest.raises(MoDError, match=r"a\.json.* is nested more than 100 levels deep"):
            check("[" * depth + "]" * depth)
    with pytest.raises(MoDError, match="has a number with too many digits"):
        check(f"[{'7' * 5000}]")


def test_nesting_inside_a_string(tmp_path):
    with pytest.raises(MoDError, match='line 1: "tools" is nested more than 100 levels deep'):
        check_data(write(tmp_path / "a.jsonl", {"messages": MESSAGES, "tools": "[" * 5000}))


def test_too_many_messages(tmp_path):
    with pytest.raises(MoDError, match="more than 20,000 messages"):
        check_data(write(tmp_path / "a.jsonl", {"messages": MESSAGES[:1] * 20_001}))


def test_a_long_message_is_tokenised_in_pieces(tmp_path, monkeypatch):
    messages = [message | {"content": "some words " * 100} for message in MESSAGES]
    path, tokenizer = write(tmp_path / "a.jsonl", *[{"messages": messages}] * 2), letters(chatml(BODY))
    whole = load_tokens(path, tokenizer)
    monkeypatch.setattr(pieces, "WHOLE_CHARS", 200)
    monkeypatch.setattr(pieces, "PIECE_CHARS", 100)
    sizes = watched(tokenizer, monkeypatch)
    assert same(load_tokens(path, tokenizer), whole)
    assert max(sizes) <= 100 + pieces.CONTEXT_CHARS


@pytest.mark.parametrize("body", [BODY, THINKING + BODY, TAGGED.replace("BODY", BODY)])
def test_a_long_chat_has_the_answers_that_rendering_it_whole_gives(tmp_path, monkeypatch, body):
    path, tokenizer = write(tmp_path / "a.jsonl", long_chat(9)), letters(chatml(body))
    by_excerpts = load_tokens(path, tokenizer)
    monkeypatch.setattr(turns, "WHOLE_MESSAGES", 1000)
    assert same(by_excerpts, load_tokens(path, tokenizer))


@pytest.mark.parametrize("make", [letters, lambda template: ByT5Tokenizer(chat_template=template)])
def test_twice_the_messages_are_twice_the_work(tmp_path, monkeypatch, make):
    tokenizer, work = make(chatml(BODY)), []
    sizes = watched(tokenizer, monkeypatch)
    for rounds in (40, 80):
        sizes.clear()
        (example,) = load_tokens(write(tmp_path / "a.jsonl", long_chat(rounds)), tokenizer).packed(20_000)
        assert tokenizer.decode(example.ids[example.targets]) == "look()<|end|>ok<|end|>" * rounds
        work.append(sum(sizes))
    assert work[1] < 2.3 * work[0]


@pytest.fixture
def small_stretches(monkeypatch):
    monkeypatch.setattr(shares, "STRETCH_CHARS", 100)


@pytest.mark.usefixtures("small_stretches")
@pytest.mark.parametrize("kind", ["text", "rows", "chat"])
def test_a_sample_is_spread_over_the_data_and_the_rest_is_not_tokenised(tmp_path, monkeypatch, capsys, kind):
    quarters = [f"{digit * 9} " * 2000 for digit in "1234"]
    path, tokenizer = tmp_path / "a.jsonl", letters(chatml(BODY))
    if kind == "text":
        (path := tmp_path / "a.txt").write_text("".join(quarters))
    elif kind == "rows":
        write(path, *({"text": word} for quarter in quarters for word in quarter.split()))
    else:
        write(path, {"messages": [{"role": "user", "content": quarter} for quarter in quarters]})
    sizes = watched(tokenizer, monkeypatch)
    tokens = load_tokens(path, tokenizer, sample=100)
    counts = Counter(tokenizer.decode(tokens.ids))
    assert all(600 < counts[digit] < 850 for digit in "1234")
    assert sum(sizes) < 4000
    assert f"Using a sample of {len(tokens):,} tokens, spread evenly over the data." in capsys.readouterr().err


@pytest.mark.usefixtures("small_stretches")
def test_a_sample_has_every_source_and_says_where_it_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shares, "SCANNED_STRETCHES", 300)
    for name, words in zip("abc", (50_000, 20, 5_000), strict=True):
        (tmp_path / name).write_text(f"{name} " * words)
    text = letters().decode(load_tokens(sorted(tmp_path.iterdir()), letters(), sample=100).ids)
    assert text.count("b") == 20
    assert 700 < text.count("c") <= text.count("a") < 850
    assert re.search(r"over the first \d\d,\d{3} characters of the data", capsys.readouterr().err)


@pytest.mark.usefixtures("small_stretches")
def test_a_sample_of_small_data_is_all_of_it(tmp_path, capsys):
    path, tokenizer = write(tmp_path / "a.jsonl", {"text": "a word " * 90}, long_chat(9)), letters(chatml(BODY))
    assert same(load_tokens(path, tokenizer, sample=100), load_tokens(path, tokenizer))
    assert "Using" not in capsys.readouterr().err


def test_the_fingerprint_is_that_of_release_0_1(tmp_path):
    alpaca = {"system": "S", "instruction": "Add.", "input": "1, 2", "output": "3"}
    paths = [write(tmp_path / "a.jsonl", alpaca), write(tmp_path / "b.jsonl", long_chat(9), {"messages": MESSAGES})]
    assert load_tokens(paths, letters(chatml(BODY))).packed(64).fingerprint().startswith("2a7020693abafdb8")
