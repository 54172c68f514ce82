"""Where a sample's prompt ends, and what is scored."""

import json

import tiny
import torch

from hf_mod.data import load_tokens
from hf_mod.data.samples import Samples

TOKENIZER = tiny.tokenizer()


def read(samples, mask):
    return [TOKENIZER.decode(each.ids[getattr(each, mask)]) for each in samples.documents()]


def test_plain_text_is_three_quarters_prompt():
    samples = Samples.plain(tiny.token_ids(3, 512))
    assert samples.prompt[:, :384].all()
    assert torch.equal(samples.scored, ~samples.prompt)
    assert samples.scored.sum(1).tolist() == [128] * 3


def test_a_chats_prompt_ends_before_its_last_answer(tmp_path):
    def chat(*turns):
        return {"messages": [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]}

    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, [chat("a", "b", "c", "d"), chat("e", "f")])))
    samples = Samples.from_examples(load_tokens(tmp_path / "chats.jsonl", TOKENIZER).packed(100))
    assert len(samples) == 1
    assert read(samples, "scored") == ["d</s>", "f</s>"]
    assert read(samples, "prompt") == [
        "<s>user\na</s>\n<s>assistant\nb</s>\n<s>user\nc</s>\n<s>assistant\n",
        "<s>user\ne</s>\n<s>assistant\n",
    ]
    assert int(samples.without_prompts().scored.sum()) == samples.tokens - 2


def test_samples_are_joined_and_indexed_with_their_kinds():
    long, short = tiny.token_ids(2, 8), tiny.token_ids(1, 4)
    samples = Samples.join([Samples.plain(long, "code"), Samples.plain(short, "maths")])
    assert (samples.tokens, samples.length) == (20, 8)
    assert [samples[index].kinds for index in (-1, slice(1), [2, 0])] == [("maths",), ("code",), ("maths", "code")]
    assert samples[2].inputs()["attention_mask"].tolist() == [[1] * 4 + [0] * 4]
    assert [each.ids.tolist() for each in samples[1:].documents()] == [long[1:].tolist(), short.tolist()]
