"""`hf-mod serve`, through the `openai` client, on a loopback port of its own."""

import gc
import json
import random
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import openai
import psutil
import pytest
import tiny
import uvicorn
from transformers.cli.serving.model_manager import ModelLoader

from hf_mod.batching.job import Job
from hf_mod.checkpoint.views import view_of
from hf_mod.generate import generate
from hf_mod.serve.app import build_app

MODEL = tiny.routed(prompt_budget=0.6, prompt_tail=4)
MODEL.generation_config.suppress_tokens = list(range(94, tiny.VOCABULARY))  # it writes ASCII, and never ends
TEXT = "Which of the 3 rivers is the longest?"
ASKED = [{"role": "user", "content": TEXT}]
REALISED = "realised_budget", "realised_prompt_budget", "realised_answer_budget"


@contextmanager
def serving(model):
    with socket.create_server(("127.0.0.1", 0)) as listener, build_app("m", view_of(model), tiny.tokenizer()) as app:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=200) as client:
                client.runner = app.state.runner
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client():
    with serving(MODEL) as client:
        yield client


def ask(client, text=TEXT, chat=True, stream=False, max_tokens=16, **fields):
    """The text, the reason for its end, and the usage."""
    options = {"model": "m", "max_tokens": max_tokens, "extra_body": fields}
    options |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    if chat:
        reply = client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)
    else:
        reply = client.completions.create(prompt=text, **options)
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    said = ((choice.delta if stream else choice.message).content if chat else choice.text for choice in choices)
    return "".join(filter(None, said)), choices[-1].finish_reason, parts[-1].usage


@cache
def expected(text=TEXT, chat=True, new=16, **budgets):
    return generate(MODEL, text, chat=chat, max_new_tokens=new, tokenizer=tiny.tokenizer(), **budgets)


def check(answer, alone):
    text, _, usage = answer
    assert (text, usage.prompt_tokens, usage.completion_tokens) == (
        alone["text"],
        alone["prompt_tokens"],
        alone["tokens"],
    )
    assert [getattr(usage, name, None) for name in REALISED] == pytest.approx([alone[name] for name in REALISED])


def idle(client):
    scheduler, deadline = client.runner.manager.batch_processor.scheduler, time.monotonic() + 60
    while (scheduler.has_pending_requests() or client.runner.active_requests) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not scheduler.has_pending_requests()


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("stream", [True, False])
def test_a_request_gets_what_generate_gives_at_its_budgets(client, chat, stream):
    settings = [{}, {"budget": 1, "prompt_budget": 1}, {"budget": 0.6, "prompt_budget": 0.45}]
    for budgets in settings:
        check(ask(client, chat=chat, stream=stream, **budgets), expected(chat=chat, **budgets))
    assert len({expected(chat=chat, **budgets)["text"] for budgets in settings}) == 3


@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_ends_before_its_stop_string(client, stream):
    whole = expected()["text"]
    text, reason, usage = ask(client, stream=stream, stop=["never said", whole[5:8]])
    assert (text, reason) == (whole[: whole.index(whole[5:8])], "stop")
    assert usage.completion_tokens <= 9
    assert ask(client, stream=stream, stop="never said")[:2] == (whole, "length")


def test_sampling_belongs_to_the_request(client):
    settings = [{"temperature": 1, "seed": 0}, {"temperature": 1, "seed": 1}, {"frequency_penalty": 2}, {}]
    settings += [{"temperature": 1, "seed": 0, "top_p": 0.3}, {"logit_bias": {"32": 100}}]
    apart = [ask(client, **fields)[0] for fields in settings]
    with ThreadPoolExecutor(6) as pool:
        assert [answer[0] for answer in pool.map(lambda fields: ask(client, **fields), settings)] == apart
    assert len(set(apart)) == len(settings)
    assert apart[-1] == "A" * 16


BAD = [
    ({"budget": 2}, "budget: .*less than or equal to 1"),
    ({"budget": "0.5"}, "budget: .*number"),
    ({"budget": True}, "budget: .*number"),
    ({"budget": 0.01}, "lowest is"),
    ({"prompt_budget": 0.01}, "Prompt budget 0.01"),
    ({"promptbudget": 0.5}, "promptbudget: This server does not take"),
    ({"text": "long " * 300}, "takes 1,024 in all"),
    ({"text": "long " * 30_000}, "characters"),
    ({"max_tokens": 1024}, "lower max_tokens"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"model": "gpt2"}, "pinned to 'm'"),
    ({"n": 2}, "n: "),
    ({"temperature": -1}, "temperature"),
    ({"logit_bias": {"259": 1}}, "end at 258"),
    ({"generation_config": "{}"}, "generation_config"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
]


@pytest.mark.parametrize("stream", [True, False])
def test_a_bad_request_gets_a_400_that_names_the_cause(client, stream):
    for fields, cause in BAD:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, stream=stream, **fields)
        assert re.search(cause, refusal.value.body["message"]), fields
    for body in b"{", b"[]", json.dumps({"prompt": "\ud800"}).encode():
        headers = {"content-type": "application/json"}
        assert client._client.post(f"{client.base_url}completions", content=body, headers=headers).status_code == 400
    check(ask(client), expected())


def test_it_serves_its_own_model_and_no_other(client):
    assert [model.id for model in client.models.list()] == ["m"]
    for path in "/load_model", "/reset":
        assert client._client.post(str(client.base_url).replace("/v1/", path), json={"model": "m"}).status_code == 404


def test_a_client_that_leaves_frees_its_work(client):
    manager = client.runner.manager
    before = manager.current_batch
    with client.chat.completions.create(model="m", messages=ASKED, max_tokens=900, stream=True) as chunks:
        next(chunks), next(chunks)
    assert idle(client)
    assert manager.current_batch - before < 800
    assert manager.batch_processor.cache.compute_free_capacity() == 1


def test_500_mixed_requests(client):
    texts = [TEXT, TEXT[::-1] * 3, "Hi"]
    settings = [{"budget": budget, "prompt_budget": prompt} for budget in (0.6, 1.0) for prompt in (0.45, 0.7, 1.0)]
    answers = {(text, at): expected(text, new=4, **own) for text in texts for at, own in enumerate(settings)}

    def one(seed):
        draw = random.Random(seed)
        kind, (text, at) = draw.choice(["bad", "left", *["good"] * 4]), draw.choice(list(answers))
        if kind == "bad":
            with pytest.raises(openai.BadRequestError):
                ask(client, **draw.choice(BAD)[0])
        elif kind == "left":
            client.chat.completions.create(model="m", messages=ASKED, max_tokens=900, stream=True).close()
        else:
            check(ask(client, text, stream=draw.random() < 0.5, max_tokens=4, **settings[at]), answers[text, at])
        return kind

    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for seeds in range(150), range(150, 500):
            assert set(pool.map(one, seeds)) == {"bad", "left", "good"}
            assert idle(client)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 20e6
    assert sum(type(each) is Job for each in gc.get_objects()) <= 16  # those of the last step
    assert client.runner.manager.batch_processor.cache.compute_free_capacity() == 1


def test_a_model_that_drops_keys_is_served_one_at_a_time(capsys):
    model = tiny.routed(preset="paper")
    with serving(model) as client, ThreadPoolExecutor(3) as pool:
        for answer in pool.map(lambda _: ask(client, budget=0.8), range(3)):
            check(answer, generate(model, TEXT, max_new_tokens=16, budget=0.8, tokenizer=tiny.tokenizer()))
    assert "one at a time" in capsys.readouterr().err


def test_the_command_listens_on_loopback_until_it_is_ended(routes_prompts, start_server):
    address = start_server(routes_prompts, "--prompt-budget", 0.5, "--cache-tokens", 256)
    with openai.OpenAI(base_url=address, api_key="none", max_retries=0) as client:
        reply = client.chat.completions.create(model=str(routes_prompts), messages=ASKED, max_tokens=8)
        with pytest.raises(openai.BadRequestError, match="takes 256 in all"):
            client.chat.completions.create(model=str(routes_prompts), messages=ASKED, max_tokens=256)
    alone = generate(routes_prompts, TEXT, max_new_tokens=8, prompt_budget=0.5)
    assert reply.usage.realised_prompt_budget == pytest.approx(alone["realised_prompt_budget"])


def test_a_port_in_use_is_refused(run, routes_prompts):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in run("serve", routes_prompts, "--port", taken.getsockname()[1]).err


def test_the_stock_servers_loader_opens_a_checkpoint(converted, routes_prompts):
    for folder in converted, routes_prompts:
        model = ModelLoader(device="cpu", trust_remote_code=True).load_model_and_processor(str(folder))[0]
        assert type(model).__name__ == "MoDForCausalLM"
