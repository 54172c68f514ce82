"""`hf-mod chat`, and the system prompt of `generate`."""

import io
import re

import pytest
import tiny
import torch

from hf_mod.chat.answering import Decoding
from hf_mod.chat.conversation import Conversation
from hf_mod.generate import generate

TURNS = "The first question is a fairly long one, about 3 rivers.", "And the second?", "Why?"
DECODING, TOKENIZER = Decoding(10), tiny.tokenizer()


def afresh(model, messages):
    ids = torch.tensor([DECODING.encode(messages, TOKENIZER, model.config)])
    return TOKENIZER.decode(model.generate(ids, max_new_tokens=10)[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture
def chat(run, routes_prompts, monkeypatch):
    def chat(*lines, options=()):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        return run("chat", routes_prompts, "--max-new-tokens", 10, *options)

    return chat


@pytest.mark.parametrize(
    "routing", [{"prompt_budget": 0.6, "prompt_tail": 8}, {"hold_budget": True}, {"preset": "paper"}]
)
def test_a_kept_cache_changes_no_answer(routing):
    model = tiny.routed(**routing)
    conversation, cached = Conversation(model, TOKENIZER, DECODING, "Be brief."), []
    for turn in TURNS:
        result = conversation.say(turn)
        assert result["text"] == afresh(model, conversation.messages[:-1])
        cached.append(result["cached_tokens"])
    assert conversation.messages[0] == {"role": "system", "content": "Be brief."}
    assert cached[0] == 0 < len(TURNS[0]) < cached[1] < cached[2]


def test_each_turn_has_its_cost_at_the_budget_of_its_time(chat):
    result = chat(TURNS[0], "/prompt-budget 0.45", TURNS[1], TURNS[2], "/clear", TURNS[0], "/quit", "unread")
    costs = re.findall(r"prompt's (\d+) tokens at a realised prompt budget of ([\d.]+).*?(\d+) tokens from", result.err)
    tokens, budgets, cached = zip(*((int(n), float(b), int(c)) for n, b, c in costs), strict=True)
    assert (result.status, [count > 0 for count in cached]) == (0, [False, False, True, False])
    assert tokens[3] == tokens[0] < tokens[1] < tokens[2]
    assert budgets[3] < budgets[0]


def test_a_mistake_is_named_and_the_conversation_goes_on(chat):
    result = chat("/budget 0.5", "/prompt-budget low", "/nothing\x1b[2J", "long " * 300, TURNS[0])
    for cause in "prompts alone", "takes one number", r"no command /nothing\x1b", "/clear starts":
        assert cause in result.err
    assert result.out == chat(TURNS[0]).out
    assert not re.search(r"[\x00-\x08\x0b-\x1f]", result.out + result.err)


def test_input_in_another_encoding_is_named(run, routes_prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("café".encode("latin-1") + b"\n"), "utf-8"))
    assert "not valid utf-8" in run("chat", routes_prompts).err


def test_both_commands_take_a_system_prompt(run, chat, routes_prompts):
    system = "Answer in the manner of a tide table."
    expected = generate(routes_prompts, "Hi", system=system, max_new_tokens=10)
    assert expected["prompt_tokens"] == generate(routes_prompts, "Hi")["prompt_tokens"] + len(system) + 10
    assert (
        run("generate", routes_prompts, "Hi", "--system", system, "--max-new-tokens", 10).out == expected["text"] + "\n"
    )
    assert f"prompt's {expected['prompt_tokens']} tokens" in chat("Hi", options=["--system", system]).err
    assert "needs a chat template" in run("generate", routes_prompts, "Hi", "--system", system, "--no-chat").err
