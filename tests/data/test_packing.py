"""Packing, positions and targets."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_tokens import BOS, EOS, A, B, C, words

from hf_mod.data import Tokens, load_tokens, packing
from hf_mod.data.marks import ANSWER, SEPARATOR, START
from hf_mod.model.errors import MoDError

PAIR = {"question": "a a", "answer": "b"}


@pytest.fixture
def load(tmp_path):
    def load(*rows, name="rows.jsonl", **options):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load_tokens(path, words(**options))

    return load


def field(packed, name):
    return [getattr(example, name).int().tolist() for example in packed]


def test_documents_share_a_window_or_move_to_the_next(load):
    packed = load("a b", "c", "a b c").packed(6)
    assert field(packed, "ids") == [[A, B, EOS, C, EOS, 0], [A, B, C, 0, 0, 0]]
    assert field(packed, "positions") == [[0, 1, 2, 0, 1, 0], [0, 1, 2, 0, 0, 0]]
    assert field(packed, "real") == [[1, 1, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0]]
    assert field(packed, "targets") == [[0, 1, 1, 0, 1, 0], [0, 1, 1, 0, 0, 0]]
    assert [each.dtype for each in packed[-1]] == [torch.long, torch.long, torch.bool, torch.bool]


def test_every_document_gets_bos_and_every_answer_its_eos(load):
    tokens = load(PAIR, PAIR, prepend=True)
    assert tokens.ids.tolist() == [A, A, B, EOS, A, A, B]
    assert field(tokens.packed(10), "ids") == [[BOS, A, A, B, EOS] * 2]
    assert field(tokens.packed(10), "targets") == [[0, 0, 0, 1, 1] * 2]
    assert field(tokens.packed(10, answers_only=False), "targets") == [[0, 1, 1, 1, 1] * 2]


def test_bos_is_never_doubled(load):
    assert field(load("<s> a", "<s> b", prepend=True).packed(5), "ids") == [[BOS, A, EOS, BOS, B]]
    assert field(load("a", "b", prepend=True, bos="</s>").packed(5), "positions") == [[0, 1, 2, 0, 1]]


def test_long_text_fills_the_window_but_a_long_prompt_starts_its_own(load):
    packed = load("a", "b b b b b b b").packed(5)
    assert field(packed, "ids") == [[A, EOS, B, B, B], [B, B, B, B, 0]]
    assert field(packed, "positions") == [[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]]
    packed = load(PAIR, {"question": "a a a", "answer": "c c c c"}).packed(6)
    assert field(packed, "ids") == [[A, A, B, EOS, 0, 0], [A, A, A, C, C, C], [C, EOS, 0, 0, 0, 0]]


def test_a_separator_never_opens_a_window(load):
    assert field(load(PAIR, PAIR, prepend=True).packed(4), "ids") == [[BOS, A, A, B]] * 2


def test_windows_without_a_target_are_left_out(load):
    tokens = load({"prompt": "a a a a a", "completion": "b"})
    assert field(tokens.packed(4), "ids") == [[A, B, EOS, 0]]
    assert len(tokens.packed(4, answers_only=False)) == 2


@pytest.mark.parametrize("prepend", [False, True])
@pytest.mark.parametrize("length", [2, 3, 5, 7])
def test_one_text_gives_its_windows(load, prepend, length):
    tokens = load("a b c " * 5, prepend=prepend)
    windows, packed = tokens.windows(length), tokens.packed(length)
    assert len(packed) - len(windows) in (0, 1)
    assert field(packed, "ids")[: len(windows)] == [window.tolist() for window in windows]


@pytest.mark.parametrize("options", [{}, {"prepend": True}, {"prepend": True, "bos": "</s>"}])
@pytest.mark.parametrize("length", [2, 3, 4, 50])
def test_joined_gives_the_windows_with_every_token_but_the_first_as_target(load, options, length):
    tokens = load(*[PAIR] * 4, **options)
    for example, window in zip(
        tokens.packed(length, apart=False, answers_only=False), tokens.windows(length), strict=True
    ):
        assert torch.equal(example.ids, window)
        assert torch.equal(example.positions, torch.arange(len(window)))
        assert torch.equal(example.targets, example.positions > 0)
        assert example.real.all()


def test_joined_windows_mask_prompts(load):
    assert field(load(PAIR, PAIR).packed(7, apart=False), "targets") == [[0, 0, 1, 1, 0, 0, 1]]


@given(st.lists(st.integers(2, 30), min_size=1, max_size=12), st.integers(2, 12), st.sampled_from([None, BOS]))
def test_no_token_is_lost_and_no_document_sees_another(sizes, length, bos):
    documents = [list(range(100 * number, 100 * number + size)) for number, size in enumerate(sizes, 1)]
    ids = [token for document in documents for token in (*document, EOS)]
    marks = [ANSWER | START * (token % 100 == 0) | SEPARATOR * (token == EOS) for token in ids]
    parts = []
    for example in Tokens(np.array(ids), bos, marks=np.array(marks, dtype=np.uint8)).packed(length):
        assert len(example.ids) == length
        assert torch.equal(example.targets, example.real & (example.positions > 0))
        starts = (example.positions[example.real] == 0).nonzero().flatten()[1:]
        for part in example.ids[example.real].tensor_split(starts):
            assert (part[0] == BOS) == (bos is not None)
            parts.append([token for token in part.tolist() if token >= 100])
    for document in documents:
        own = [part for part in parts if part[0] in document]
        assert [token for part in own for token in part] == document
        assert len(own) == 1 or len(document) + (bos is not None) > length


def test_the_block_size_changes_nothing(load, monkeypatch):
    tokens = load(*[PAIR] * 9)
    expected = tokens.packed(9).fingerprint()
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 3)
    assert tokens.packed(9).fingerprint() == expected


def test_fingerprints_follow_the_content_and_the_packing(load):
    tokens = load(PAIR, PAIR)
    assert tokens.packed(8).fingerprint() == load(PAIR, PAIR, name="other.json").packed(8).fingerprint()
    others = [
        tokens.packed(8),
        tokens.packed(9),
        tokens.packed(8, apart=False),
        tokens.packed(8, answers_only=False),
        load(PAIR, PAIR, prepend=True).packed(8),
        load(PAIR, {"question": "a c", "answer": "b"}).packed(8),
        load(PAIR, {"question": "a", "answer": "a b"}).packed(8),
    ]
    assert len({each.fingerprint() for each in others}) == len(others)


def test_bare_ids_are_one_document():
    assert field(Tokens.from_ids([5, 6, 7, 8, 9]).packed(3), "targets") == [[0, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize("apart", [True, False])
def test_nothing_to_predict(load, apart):
    with pytest.raises(MoDError, match=r"no answers.*--loss-on all"):
        load({"prompt": "a b", "completion": None}).packed(4, apart=apart)
    with pytest.raises(MoDError, match="too little text"):
        load("a").packed(4, apart=apart)
