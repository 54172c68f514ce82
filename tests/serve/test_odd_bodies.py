"""No body gets a 500, or changes the answer to a request that runs beside it."""

import copy
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from scripted import byte_tokenizer, saying
from serving import serving

from hf_mod.serve.protocol import ChatRequest, CompletionRequest
from hf_mod.serve.responses_protocol import ResponsesRequest

BODIES = 400
FUNCTION = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "integer", "maximum": 3}}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": [CALL]}]
CHAT.append({"role": "tool", "tool_call_id": "c", "content": "b"})
SAMPLED = {"max_tokens": 2, "temperature": 1, "seed": 0, "stop": ["ab"], "logit_bias": {"0": 1}, "stream": True}
SCHEMA = {"name": "s", "schema": {"type": "string", "pattern": "a+", "maxLength": 3}}
ITEMS = [CHAT[0], {"type": "function_call", "call_id": "c", "name": "f"}, {"type": "function_call_output"}]
GOOD = [
    ("/v1/chat/completions", SAMPLED | {"messages": CHAT, "logprobs": True, "chat_template_kwargs": {"a": 1}}),
    ("/v1/chat/completions", {"messages": CHAT[:1], "tools": [{"function": FUNCTION}], "tool_choice": "required"}),
    ("/v1/completions", SAMPLED | {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "n": 2}),
    ("/v1/completions", {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
    ("/v1/responses", {"input": ITEMS, "tools": [{"type": "function", **FUNCTION}], "stream": True}),
    ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema", **SCHEMA}}, "reasoning": {}}),
    ("/tokenize", {"messages": CHAT, "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 2]}),
]
NAMES = sorted({name for kind in (ChatRequest, CompletionRequest, ResponsesRequest) for name in kind.model_fields})
NAMES += ["type", "name", "content", "role", "$ref", "enum", "self", "\ud800"]
LEAVES = [None, True, False, 0, 1, 2, -1, 0.5, 5e-324, 1e308, 2**63, 2**64 - 1, -(2**63), 10**400, float("inf")]
LEAVES += ["", "a", "#", "none", "function", "<|im_end|>", "\0", "\ufdd0", "\udc00", "{{", "é" * 300, [], {}]


def any_value(draw, depth=2):
    kind, size = draw.random() * bool(depth), draw.randrange(1, 3)
    if kind < 0.75:
        return copy.copy(draw.choice(LEAVES))
    values = [any_value(draw, depth - 1) for _ in range(size)]
    return values if kind < 0.88 else dict(zip(draw.sample(NAMES, size), values, strict=True))


def mutated(draw, value):
    """A copy with one place changed or added, so that many bodies get past the checks."""
    if isinstance(value, str | int) and draw.random() < 0.7:
        return draw.choice([leaf for leaf in LEAVES if type(leaf) is type(value)])
    if not (isinstance(value, dict | list) and value) or draw.random() < 0.05:
        return any_value(draw)
    value = copy.copy(value)
    if isinstance(value, dict) and draw.random() < 0.3:
        return value | {draw.choice(NAMES): any_value(draw)}
    place = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[place] = mutated(draw, value[place])
    return value


def test_no_body_gets_a_500_or_harms_another_request(capfd, monkeypatch):
    def one(seed):
        draw = random.Random(seed)
        path, body = draw.choice(GOOD)
        reply = client.send(path, json.dumps(body := mutated(draw, body)))
        assert reply.status_code in (200, 400, 404), (path, body, reply.text)
        assert "The server failed" not in reply.text, (path, body, reply.text)
        return reply.status_code

    def bystander():
        texts = []
        while not done.wait(0.1):
            texts.append(client.answers("Hello", temperature=1, seed=0)[0].text)
        return texts

    monkeypatch.setattr("hf_mod.serve.service.NEW_TOKENS", 2)
    tokenizer, done = byte_tokenizer(), threading.Event()
    with serving(saying(tokenizer), tokenizer) as client, ThreadPoolExecutor(3) as pool:
        assert {client.send(path, body).status_code for path, body in GOOD} == {200}
        alone, beside = client.answers("Hello", temperature=1, seed=0)[0].text, pool.submit(bystander)
        try:
            statuses = list(pool.map(one, range(BODIES)))
        finally:
            done.set()
        assert set(beside.result()) == {alone}
        assert client.is_idle()
    assert statuses.count(200) > 50 < statuses.count(400)
    assert "Traceback" not in capfd.readouterr().err


def test_a_response_takes_prompt_budget_auto_without_a_warning(recwarn):
    chat = ResponsesRequest.of({"input": "a", "prompt_budget": "auto"}).chat()
    assert (chat.prompt_budget, list(recwarn)) == ("auto", [])
