"""Which tokens are answers, in prompts with completions and in chats."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from hf_mod.data import load_tokens, pieces

SPECIAL = ["<|start|>", "<|end|>"]
CHATML = "{% for m in messages %}<|start|>{{ m.role }}\nBODY\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
# The first answer also occurs in the question and in its own header.
TURNS = [("system", "Be brief"), ("user", "Say a"), ("assistant", "a"), ("user", "More"), ("assistant", " Très bon ")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def letters(template=None, eos="<|end|>"):
    core = Tokenizer(
        models.BPE({char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=template)


def chatml(body):
    return CHATML.replace("BODY", body.replace("END", "{{ '<|end|>' }}")) + PROMPT


@pytest.fixture
def targets(tmp_path):
    def targets(row, tokenizer, column=None):
        path = tmp_path / "rows.jsonl"
        path.write_text(json.dumps(row))
        (example,) = load_tokens(path, tokenizer, column=column).packed(400)
        return tokenizer.decode(example.ids[example.targets])

    return targets


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"question": "Où?", "answer": "Là"}, None, "Là<|end|>"),
        ({"Completion": "C", "Prompt": "P"}, None, "C<|end|>"),
        ({"system": "S", "instruction": "I", "input": "N", "output": "O"}, None, "O<|end|>"),
        ({"instruction": "I", "input": "", "output": "O"}, None, "O<|end|>"),
        ({"prompt": None, "completion": "xy"}, None, "y<|end|>"),
        ({"prompt": "P", "chosen": "C", "rejected": "R"}, "prompt,chosen", "C<|end|>"),
        ({"q": "Q", "answer": "A", "why": "W"}, "q,answer,why", "A\nW<|end|>"),
        ({"title": "xy", "review": "R"}, "title,review", "y\nR"),
        ({"question": "Q", "answer": "xy"}, "answer", "y"),
    ],
)
def test_completions(targets, row, column, expected):
    assert targets(row, letters(), column) == expected


@pytest.mark.parametrize("words", [1, 9, 10, 11, 30])
def test_a_completion_is_found_in_a_document_that_is_cut(targets, monkeypatch, words):
    monkeypatch.setattr(pieces, "WHOLE_CHARS", 60)
    monkeypatch.setattr(pieces, "PIECE_CHARS", 50)
    row = {"prompt": " ".join(["abcd"] * words), "completion": " ".join(["wxyz"] * 25)}
    assert targets(row, letters()) == row["completion"] + "<|end|>"


@pytest.mark.parametrize("eos", ["<|end|>", "<eos>"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}END", "a<|end|> Très bon <|end|>"),
        ("{{ m.content | trim }}END", "a<|end|>Très bon<|end|>"),
        ("{% if loop.last %}<think></think>{% endif %}{{ m.content }}END", "a<|end|> Très bon <|end|>"),
        ("{% if loop.last %}{% generation %}{{ m.content }}END{% endgeneration %}{% endif %}", " Très bon <|end|>"),
        ("{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}END{% endif %}", " Très bon <|end|>"),
    ],
)
def test_assistant_turns_with_their_ends(targets, body, expected, eos):
    tokenizer = letters(chatml(body), eos)
    # Jinja drops the newline after a block, and then the reader's EOS directly follows the answer.
    assert targets({"messages": MESSAGES}, tokenizer).removesuffix("<eos>") == expected


def test_eos_ends_a_turn_that_the_template_leaves_open(targets):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert targets({"messages": MESSAGES}, letters(template)) == "a Très bon <|end|>"


def test_tool_calls_are_answers_and_their_results_are_not(targets):
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": [{"name": "clock"}]},
        {"role": "tool", "content": "12"},
        {"role": "assistant", "content": "Noon"},
    ]
    body = "{{ m.content }}{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}END"
    assert targets({"messages": messages}, letters(chatml(body))) == "clock()<|end|>Noon<|end|>"


def test_tokenizers_without_offsets(targets):
    tokenizer = ByT5Tokenizer(chat_template=chatml("{{ m.content }}END"))
    assert targets({"question": "Où?", "answer": "Là"}, tokenizer) == "Là</s>"
    assert targets({"messages": MESSAGES}, tokenizer) == "a<|end|> Très bon <|end|>"


def test_tokens_do_not_depend_on_the_date(targets):
    tokenizer = letters("{{ strftime_now('-%Y') }}{% generation %}{{ strftime_now('%Y-%m-%d') }}{% endgeneration %}")
    assert targets({"messages": MESSAGES}, tokenizer) == "2024-07-26<|end|>"
