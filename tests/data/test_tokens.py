"""Tokenising, joining and windowing."""

import errno
import json
import tempfile
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf_mod.data import Tokens, load_tokens, pieces
from hf_mod.data.shares import equal_shares
from hf_mod.model.errors import MoDError

BOS, EOS, A, B, C, USER, ASSISTANT = range(7)
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
TURNS = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"


def words(*, prepend=False, bos="<s>", eos="</s>", template=None):
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", "a", "b", "c", "user", "assistant", "?"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if prepend:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, vocabulary[bos])])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos, chat_template=template)


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def lists(windows):
    return [window.tolist() for window in windows]


def test_eos_goes_between_documents_and_sources(jsonl, tmp_path):
    (tmp_path / "more.txt").write_text("c\n\nc\n")
    tokens = load_tokens([jsonl("a b", "", "a"), tmp_path / "more.txt"], words())
    assert tokens.ids.tolist() == [A, B, EOS, A, EOS, C, C]


@pytest.mark.parametrize(("limit", "truncated"), [(1, True), (2, True), (3, True), (4, False), (5, False)])
def test_limit(jsonl, limit, truncated):
    tokens = load_tokens(jsonl("a b", "c"), words(), limit=limit)
    assert (tokens.ids.tolist(), tokens.truncated) == ([A, B, EOS, C][:limit], truncated)


@pytest.mark.parametrize(
    ("sizes", "limit", "expected"),
    [
        ((20, 20), 8, "aaa.bbbb"),
        ((20, 2), 8, "aaaaa.bb"),
        ((1, 20), 8, "a.bbbbbb"),
        ((20, 1, 20), 11, "aaaa.b.cccc"),
        ((3, 4), 8, "aaa.bbbb"),
        ((20, 20, 20), 2, "ab"),
    ],
)
def test_sources_share_the_limit(tmp_path, sizes, limit, expected):
    for word, size in zip("abc", sizes, strict=False):
        (tmp_path / word).write_text(f"{word} " * size)
    tokens = load_tokens(sorted(tmp_path.iterdir()), words(), limit=limit)
    assert "".join("?.abc"[token] for token in tokens.ids) == expected
    assert tokens.truncated == (sum(sizes) + len(sizes) - 1 > limit)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 100))
def test_shares_fill_the_limit_evenly_and_never_grow(sizes, limit):
    shares = equal_shares(sizes, limit)
    assert sum(shares) == min(limit, sum(sizes))
    for index, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        assert share == size or max(shares) - 1 <= share < size
        assert share <= equal_shares([*sizes[:index], limit], limit)[-1]


def test_an_answer_cut_by_the_limit_is_not_taught_to_end(jsonl):
    path = jsonl({"prompt": "a", "completion": "b " * 9})
    (example,) = load_tokens([path, path], words(), limit=8).packed(10)
    assert example.ids[example.real].tolist() == [A, B, B, EOS, A, B, B, B]
    assert example.ids[example.targets].tolist() == [B] * 5


def test_a_full_disk_is_named(jsonl, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(MoDError, match=r"No space left.*TMPDIR"):
        load_tokens(jsonl("a b"), words())


def test_reading_stops_at_the_limit(jsonl):
    assert len(load_tokens(jsonl(*["a"] * 3000, 404), words(), limit=10)) == 10


def test_ids_are_mapped_from_a_file_without_a_name(jsonl, tmp_path, monkeypatch):
    (tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spill"))
    tokens = load_tokens(jsonl("a b"), words())
    assert isinstance(tokens.ids, np.memmap)
    assert isinstance(tokens.marks, np.memmap)
    assert list((tmp_path / "spill").iterdir()) == []


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "text", ["The cat sat,  on the mat.\n\nIt's 1999!\n" * 40, "猫が座った。\n犬も座った。\n" * 60]
)
def test_cutting_a_long_file_changes_no_id(tmp_path, monkeypatch, kind, text):
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split("▁", "merged_with_next"), pre_tokenizers.Split("\n", "isolated")]
        )
    core.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    path = tmp_path / "long.txt"
    path.write_text(text, encoding="utf-8")
    expected = tokenizer(text, add_special_tokens=False).input_ids
    assert load_tokens(path, tokenizer).ids.tolist() == expected
    monkeypatch.setattr(pieces, "WHOLE_CHARS", 120)
    monkeypatch.setattr(pieces, "PIECE_CHARS", 50)
    assert load_tokens(path, tokenizer).ids.tolist() == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS, [USER, A, ASSISTANT, B, EOS, USER, A, ASSISTANT, B]),
        (TURNS + "</s>\n\n", [USER, A, ASSISTANT, B, EOS, USER, A, ASSISTANT, B, EOS]),
    ],
)
def test_chats_get_one_eos(jsonl, template, expected):
    assert load_tokens(jsonl(CHAT, CHAT), words(template=template)).ids.tolist() == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "line 1 holds chat messages.*no chat template"), ("{{ raise_exception('No.') }}", r"line 1 .*\(No.\)")],
)
def test_chats_need_a_template_that_takes_them(jsonl, template, message):
    with pytest.raises(MoDError, match=message):
        load_tokens(jsonl(CHAT), words(template=template))


def test_windows_start_with_bos_only_if_the_tokenizer_prepends_it(jsonl):
    path = jsonl("a b c a b c a")
    assert lists(load_tokens(path, words()).windows(3)) == [[A, B, C], [A, B, C]]
    assert lists(load_tokens(path, words(prepend=True)).windows(3)) == [[BOS, A, B], [BOS, C, A], [BOS, B, C]]


def test_bos_is_never_doubled(jsonl):
    chat = load_tokens(jsonl(CHAT), words(prepend=True, template="<s>" + TURNS))
    assert lists(chat.windows(5)) == [[BOS, USER, A, ASSISTANT, B]]
    same_as_eos = load_tokens(jsonl("a b", "c a"), words(prepend=True, bos="</s>"))
    assert lists(same_as_eos.windows(3)) == [[EOS, A, B], [EOS, C, A]]


def test_short_text_gives_one_shorter_window():
    windows = Tokens.from_ids([5, 6, 7]).windows(8)
    assert lists(windows) == [[5, 6, 7]]
    assert windows[-1].dtype == torch.long
    with pytest.raises(MoDError, match="too little text"):
        Tokens.from_ids([5]).windows(8)


@pytest.mark.parametrize("count", [1, 3, 4, 10, 11])
def test_evenly(count):
    every = torch.arange(40).view(10, 4)
    assert torch.equal(Tokens.from_ids(range(43)).windows(4).evenly(count), every[:: max(1, 10 // count)][:count])
