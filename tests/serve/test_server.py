"""Chat completions and completions, at each request's own budgets and sampling settings."""

import gc
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import openai
import psutil
import pytest
import tiny
import torch
from serving import serving
from transformers.cli.serving.model_manager import ModelLoader

from hf_mod.generate import generate
from hf_mod.runtime.sequence import Sequence

MODEL, TOKENIZER = tiny.routed(prompt_budget=0.6, prompt_tail=4), tiny.tokenizer()
MODEL.generation_config.suppress_tokens = list(range(94, tiny.VOCABULARY))  # it writes ASCII, and never ends
TEXT = "Which of the 3 rivers is the longest?"
ASKED = [{"role": "user", "content": TEXT}]
REALISED = "realised_budget", "realised_prompt_budget", "realised_answer_budget"


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, TOKENIZER) as client:
        yield client


@cache
def expected(text=TEXT, chat=True, new=16, **budgets):
    return generate(MODEL, text, chat=chat, max_new_tokens=new, tokenizer=TOKENIZER, **budgets)


def check(answer, alone):
    counts = answer.usage["prompt_tokens"], answer.usage["completion_tokens"]
    assert (answer.text, *counts) == (alone["text"], alone["prompt_tokens"], alone["tokens"])
    assert [answer.usage[name] for name in REALISED] == pytest.approx([alone[name] for name in REALISED])


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("stream", [True, False])
def test_a_request_gets_what_generate_gives_at_its_budgets(client, chat, stream):
    settings = [{}, {"budget": 1, "prompt_budget": 1}, {"budget": 0.6, "prompt_budget": 0.45}]
    for budgets in settings:
        check(*client.answers(ASKED if chat else TEXT, stream=stream, **budgets), expected(chat=chat, **budgets))
    assert len({expected(chat=chat, **budgets)["text"] for budgets in settings}) == 3


def test_a_stream_has_its_usage_where_the_request_asks(client):
    def usages(**options):
        chunks = client.replies("chat/completions", messages=ASKED, max_tokens=2, stream=True, stream_options=options)
        return [(len(chunk["choices"]), chunk["usage"] and chunk["usage"]["completion_tokens"]) for chunk in chunks]

    assert usages() == [(1, None), (1, None), (1, 2)]
    assert usages(include_usage=False) == [(1, None)] * 3
    assert usages(include_usage=True) == [(1, None)] * 3 + [(0, 2)]
    assert usages(include_usage=True, continuous_usage_stats=True) == [(1, 1), (1, 1), (1, 2), (0, 2)]


def test_the_prefix_cache_is_reported_and_a_salt_keeps_it_apart(client):
    def cached(**fields):
        return client.answers(TEXT[::-1] * 2, **fields)[0].usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 64, 0, 64]


def test_an_answer_ends_before_its_stop_string(client):
    whole = expected()["text"]
    answer, start = client.answer(ASKED, stop=["never said", whole[5:8]]), whole.index(whole[5:8])
    assert (answer.text, answer.finish, answer.usage["completion_tokens"]) == (whole[:start], "stop", start + 3)
    assert client.answer(ASKED, stop=whole[5:8], include_stop_str_in_output=True).text == whole[: start + 3]
    assert client.answer(ASKED, stop=whole[-1] + "\0").text == whole


def test_sampling_belongs_to_the_request(client):
    warm = {"temperature": 1, "seed": 0}
    settings = [{}, warm, warm | {"seed": 1}, warm | {"top_p": 0.3}, warm | {"top_k": 3}, warm | {"min_p": 0.1}]
    settings += [{"frequency_penalty": -2}, {"repetition_penalty": 5}, {"logit_bias": {"32": 100}}]
    apart = [client.answers(ASKED, **fields)[0].text for fields in settings]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda fields: client.answers(ASKED, **fields)[0].text, settings)) == apart
    assert len(set(apart)) == len(settings)
    assert apart[-1] == "A" * 16


@pytest.mark.parametrize(("frequency", "presence"), [(0.4, 0), (0, 0.7), (-0.3, 2)])
def test_the_penalties_are_openais(client, no_grad, frequency, presence):
    ids = TOKENIZER.encode(TEXT)
    for _ in range(16):
        logits = MODEL(torch.tensor([ids]), budget=1.0, prompt_budget=1.0).logits[0, -1, :94]
        counts = torch.tensor([ids[len(TEXT) :].count(token) for token in range(94)])
        ids.append(int((logits - frequency * counts - presence * (counts > 0)).argmax()))
    answer = client.answer(TEXT, budget=1, prompt_budget=1, frequency_penalty=frequency, presence_penalty=presence)
    assert TEXT + answer.text == TOKENIZER.decode(ids)


@pytest.mark.parametrize("stream", [True, False])
def test_each_prompt_gets_n_choices(client, stream):
    texts, warm = [TEXT, "Hi"], {"temperature": 1, "stream": stream}
    alone = [client.answers(text, seed=seed, **warm)[0].text for text in texts for seed in (7, 8)]
    for prompts in texts, TOKENIZER(texts)["input_ids"]:
        answers = client.answers(prompts, n=2, seed=7, **warm)
        assert [answer.text for answer in answers] == alone
        assert (answers[0].usage["prompt_tokens"], answers[0].usage["completion_tokens"]) == (len(TEXT) + 2, 64)
    assert len({answer.text for answer in client.answers(ASKED, n=3, **warm)}) == 3


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("new", [0, 3])
def test_an_echo_has_the_models_log_probabilities_with_no_work_skipped(client, no_grad, stream, new):
    client.answers(prompt := "é " + TEXT, budget=1)  # it fills the prefix cache, at the model's prompt budget
    (answer,) = client.answers(prompt, echo=True, logprobs=2, max_tokens=new, budget=1, stream=stream)
    ids = torch.tensor(TOKENIZER.encode(answer.text))
    right = MODEL(ids[None], budget=1.0, prompt_budget=1.0).logits[0, :-1].log_softmax(-1)
    assert (answer.text[: len(prompt)], answer.usage["completion_tokens"]) == (prompt, new)
    first, *rest = answer.logprobs["token_logprobs"]
    assert (first, rest) == (None, pytest.approx(right.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4))
    best = [max(top.values()) for top in answer.logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(right.amax(1).tolist(), abs=1e-4)
    assert answer.logprobs["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", *answer.text[1:]]
    assert answer.logprobs["text_offset"] == [0, *range(len(answer.text))]


@pytest.mark.parametrize("stream", [True, False])
def test_a_chat_has_log_probabilities(client, stream):
    (answer,) = client.answers(ASKED, logprobs=True, top_logprobs=3, stream=stream)
    (same,) = client.answers(client.send("/tokenize", {"messages": ASKED}).json()["tokens"], logprobs=0)
    tokens = answer.logprobs["content"]
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode() == answer.text
    assert [token["logprob"] for token in tokens] == pytest.approx(same.logprobs["token_logprobs"], abs=1e-4)
    assert {len(token["top_logprobs"]) for token in tokens} == {3}


def test_a_field_that_changes_nothing_is_accepted(client):
    nothing = {"user": "a", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "modalities": ["text"]}
    nothing |= {"n": 1, "top_k": -1, "logprobs": False, "top_logprobs": 0, "tools": [], "tool_choice": "none"}
    nothing |= {"stop": None, "audio": None, "response_format": {"type": "text"}, "parallel_tool_calls": False}
    parts = [{"type": "text", "text": text} for text in (TEXT[:9], TEXT[9:])]
    check(client.answer([{"role": "user", "content": parts, "name": None}], **nothing), expected())
    check(client.answer(TEXT, best_of=1, suffix="", echo=False, logprobs=False, stop=[]), expected(chat=False))


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content, **fields}]}


BAD = [
    ({"budget": 2}, "budget: .*less than or equal to 1"),
    ({"budget": "0.5"}, "budget: .*number"),
    ({"budget": True}, "budget: .*number"),
    ({"budget": 0.01}, "lowest is"),
    ({"prompt_budget": 0.01}, "Prompt budget 0.01"),
    ({"promptbudget": 0.5}, "promptbudget: This server does not take"),
    (asking("long " * 300), "1,024 in all"),
    (asking("long " * 30_000), "characters"),
    (asking([{"type": "image_url"}]), "messages.0.content: .*image_url"),
    (asking("a", role="narrator"), "messages.0.role"),
    (asking("a", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "tool_calls.0.function.arguments"),
    ({"messages": []}, "messages"),
    ({"max_tokens": 1024}, "fewer tokens"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"n": 257}, "n: "),
    ({"temperature": -1}, "temperature"),
    ({"logit_bias": {"259": 1}}, "end at 258"),
    ({"logprobs": True, "top_logprobs": 20, "n": 100}, "logprobs: .*2,000,000"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"best_of": 2}, "best_of"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs.chat_template"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools: .*leaves tools out"),
]


@pytest.mark.parametrize("stream", [True, False])
def test_a_bad_request_gets_a_400_that_names_the_cause(client, stream):
    for fields, cause in BAD:
        assert re.search(cause, client.refusal("chat/completions", **{"messages": ASKED, "stream": stream} | fields))
    for prompt in [], [""], [259], [-1], [1, "a"], [[1], []], [1.5], [True], [10**30]:
        assert "prompt" in client.refusal("completions", prompt=prompt, stream=stream, echo=True)
    check(client.answer(ASKED), expected())


def test_it_serves_its_own_model_and_no_other(client):
    assert [model.id for model in client.openai.models.list()] == [client.openai.models.retrieve("m").id] == ["m"]
    openai.types.Model.model_validate(client.send("/v1/models/m").json(), strict=True)
    assert "gpt2" in client.refusal("completions", 404, model="gpt2", prompt="a")
    assert "/v1/load_model" in client.refusal("load_model", 404, model="m")
    with pytest.raises(openai.NotFoundError, match="org/gpt2"):
        client.openai.models.retrieve("org/gpt2")


def test_tokenize_and_detokenize(client):
    reply = client.send("/tokenize", {"prompt": "é <s>"}).json()
    assert reply == {"tokens": TOKENIZER.encode("é <s>"), "count": 4, "max_model_len": 1024, "token_strs": None}
    assert client.send("/detokenize", {"tokens": reply["tokens"]}).json() == {"prompt": "é <s>"}
    assert client.send("/detokenize", {"tokens": [259]}).status_code == 400


def test_300_mixed_requests_leave_nothing_behind(client):
    texts = [TEXT, TEXT[::-1] * 3, "Hi"]
    settings = [{"budget": budget, "prompt_budget": prompt} for budget in (0.6, 1.0) for prompt in (0.45, 1.0)]
    answers = {(text, at): expected(text, new=4, **own) for text in texts for at, own in enumerate(settings)}

    def one(seed):
        draw = random.Random(seed)
        kind, (text, at) = draw.choice(["bad", "left", *["good"] * 4]), draw.choice(list(answers))
        if kind == "bad":
            client.refusal("chat/completions", **{"messages": ASKED} | draw.choice(BAD)[0])
        elif kind == "left":
            client.openai.chat.completions.create(model="m", messages=ASKED, max_tokens=900, stream=True).close()
        else:
            fields = {"stream": draw.random() < 0.5, "max_tokens": 4, **settings[at]}
            check(*client.answers(asking(text)["messages"], **fields), answers[text, at])
        return kind

    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for seeds in range(100), range(100, 300):
            assert set(pool.map(one, seeds)) == {"bad", "left", "good"}
            assert client.is_idle()
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 20e6
    assert sum(type(each) is Sequence for each in gc.get_objects()) <= 16


def test_a_model_that_drops_keys_is_served():
    model = tiny.routed(preset="paper")
    with serving(model, TOKENIZER) as client, ThreadPoolExecutor(3) as pool:
        for (answer,) in pool.map(lambda _: client.answers(ASKED, budget=0.8), range(3)):
            check(answer, generate(model, TEXT, max_new_tokens=16, budget=0.8, tokenizer=TOKENIZER))


def test_the_command_takes_its_options(routes_prompts, start_server, tmp_path):
    options = "--cache-tokens", 256, "--served-model-name", "own", "--api-key", "secret", "--no-prefix-cache"
    address = start_server(routes_prompts, "--prompt-budget", 0.5, *options)
    with openai.OpenAI(base_url=address, api_key="secret", max_retries=0) as client:
        _, reply = (client.chat.completions.create(model="own", messages=ASKED, max_tokens=8) for _ in range(2))
        with pytest.raises(openai.BadRequestError, match="256 in all"):
            client.chat.completions.create(model="own", messages=ASKED, max_tokens=256)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="guess").models.list()
    alone = generate(routes_prompts, TEXT, max_new_tokens=8, prompt_budget=0.5)
    assert reply.usage.realised_prompt_budget == pytest.approx(alone["realised_prompt_budget"])
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    log = (tmp_path / "server.log").read_text()
    assert (log.count("POST /v1/chat/completions 200"), log.count(reply.id)) == (2, 1)
    assert not re.search("rivers|secret", log)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Cannot listen"),
        (["--api-key", ""], "API key must be"),
        (["--api-key", "a", "--no-api-key"], "contradicts"),
        (["--allow-origin", "example.com"], "--allow-origin takes"),
        (["--max-queue", 0], "--max-queue"),
        (["--shutdown-timeout", "nan"], "--shutdown-timeout"),
    ],
)
def test_bad_options_and_a_port_in_use_are_refused(run, routes_prompts, options, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cause in run("serve", routes_prompts, "--port", taken.getsockname()[1], *options).err


def test_the_stock_servers_loader_opens_a_checkpoint(converted, routes_prompts):
    for folder in converted, routes_prompts:
        model = ModelLoader(device="cpu", trust_remote_code=True).load_model_and_processor(str(folder))[0]
        assert type(model).__name__ == "MoDForCausalLM"
