"""A server that can be left running: its guards, its limits, its figures, and its start and end."""

import json
import socket
import threading
from contextlib import ExitStack

import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from serving import HEAD, serving, soon

from hf_mod.model.errors import MoDError
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import Sampler
from hf_mod.serve import limits
from hf_mod.serve.access import Access, access_for

MODEL, TOKENIZER = tiny.routed(prompt_budget=0.6, prompt_tail=4), tiny.tokenizer()
SHORT = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, TOKENIZER, max_queue=3) as client:
        yield client


def read_all(link):
    return b"".join(iter(lambda: link.recv(1 << 16), b"")).decode()


def test_a_foreign_host_or_origin_is_refused(client):
    def status(**headers):
        return client.send("/v1/completions", SHORT, **headers).status_code

    assert {status(Host=host) for host in ("localhost:1", "[::1]:1", "127.0.0.1")} == {200}
    assert {status(Host=host) for host in ("site.example", "localhost.site.example:1", "127.0.0.1.example")} == {403}
    assert {status(Origin=origin) for origin in ("http://site.example", "null", "http://localhost:1")} == {403}
    assert status(Origin=f"http://127.0.0.1:{client.port}") == 200


def test_a_key_guards_all_but_health_and_an_allowed_site_gets_cors():
    site, key = "https://site.example", {"Authorization": "Bearer secret"}
    with serving(MODEL, TOKENIZER, Access(api_key="secret", origins=[site])) as client:
        paths = "/v1/models", "/metrics", "/tokenize", "/health"
        assert [client.send(path, Authorization="Bearer secre").status_code for path in paths] == [401, 401, 401, 200]
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = client.send("/v1/completions", method="OPTIONS", Origin=site, **asking)
        for reply in preflight, client.send("/v1/completions", SHORT, Origin=site, Host="site.example", **key):
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, site)
        assert client.send("/v1/models", Origin="https://other.example", **key).status_code == 403


def test_any_address_but_loopback_needs_a_key_or_a_waiver():
    address = "192.0.2.1"  # only judged, and never bound or called
    with pytest.raises(MoDError, match="--no-api-key"):
        access_for(address, address, None, False, [])
    assert access_for(address, address, None, True, []) == Access(None, None, [])
    assert access_for("localhost", "127.0.0.1", None, False, []) == Access("localhost", None, [])


def test_a_body_past_a_limit_is_refused_before_it_is_held(client, monkeypatch):
    with socket.create_connection(("127.0.0.1", client.port)) as link:
        link.sendall(f"{HEAD}Content-Length: {limits.BODY_BYTES + 1}\r\n\r\n".encode())
        assert link.recv(12) == b"HTTP/1.1 413"
    assert client.send("/v1/completions", (b" " * (1 << 20) for _ in range(9))).status_code == 413
    bodies = {b"[" * 65 + b"]" * 65: "nested", b"[" * 9999: "nested", b"[]," * 200_001: "brackets", b"[]": "object"}
    bodies |= dict.fromkeys([b"{", b"", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b'{"n": NaN}'], "not valid")
    for body, cause in bodies.items():
        reply = client.send("/v1/completions", body)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", client.port)) as link:
        link.sendall(f"{HEAD}Content-Length: 9\r\n\r\n{{".encode())
        assert link.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("choices", [[1, 1, 1], [3]])
@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_until_clients_leave(client, choices, stream):
    steps = client.runtime.steps
    with client.runtime.paused(), ExitStack() as links:
        for n in choices:
            links.enter_context(client.held_request(n=n, stream=stream))
        assert soon(lambda: len(client.service.generations) == len(choices))
        reply = client.send("/v1/completions", SHORT)
        assert (reply.status_code, reply.headers["retry-after"], client.send("/health").status_code) == (429, "1", 200)
    assert client.is_idle()
    assert client.runtime.steps - steps < 500
    assert client.send("/v1/completions", SHORT).status_code == 200


def test_a_slow_tokenizer_holds_up_no_other_request(client, monkeypatch):
    entered, released, encode = threading.Event(), threading.Event(), client.service.encode_text

    def slowly(text, *arguments):
        if text == "slow":
            entered.set()
            assert released.wait(60)
        return encode(text, *arguments)

    monkeypatch.setattr(client.service, "encode_text", slowly)
    with client.held_request(prompt="slow", max_tokens=1) as link:
        assert entered.wait(60)
        client.answer("Hi", max_tokens=2)
        released.set()
        assert link.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("error", "status"), [(MemoryError(), 503), (KeyError("the prompt"), 500)])
def test_a_failure_ends_its_own_request_with_an_error(client, monkeypatch, error, status):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "__call__", fail)
        assert "the prompt" not in client.refusal("completions", status, **SHORT)
        *_, event, done = client.send("/v1/completions", SHORT | {"stream": True}).text.split("data: ")
        assert (json.loads(event)["error"]["type"], done) == ("server_error", "[DONE]\n\n")
        assert client.replies("responses", input="a", stream=True)[-1]["type"] == "response.failed"
    assert client.answer("Hi", max_tokens=2).finish == "length"


def test_the_metrics_count_what_the_replies_report(client):
    def figures():
        assert client.is_idle()
        samples = (
            each for family in text_string_to_metric_families(client.send("/metrics").text) for each in family.samples
        )
        return {
            (each.name, each.labels.get("part") or each.labels.get("finished_reason")): each.value for each in samples
        }

    client.answers(prompt := "The tide turns at six. " * 2)
    before, usage, after = figures(), client.answers(prompt)[0].usage, figures()
    expected = {
        ("vllm:prompt_tokens_total", None): usage["prompt_tokens"],
        ("vllm:generation_tokens_total", None): usage["completion_tokens"],
        ("vllm:prefix_cache_hits_total", None): 32,
        ("vllm:request_success_total", "length"): 1,
        ("vllm:time_to_first_token_seconds_count", None): 1,
        ("vllm:inter_token_latency_seconds_count", None): usage["completion_tokens"] - 1,
        ("hf_mod:realised_budget_sum", "prompt"): usage["realised_prompt_budget"],
    }
    assert {name: after[name] - before[name] for name in expected} == pytest.approx(expected)
    with client.held_request(stream=True):
        assert soon(lambda: 'vllm:num_requests_running{model_name="m"} 1.0' in client.send("/metrics").text)
    assert figures()["vllm:kv_cache_usage_perc", None] == 0


def test_health_waits_for_the_warm_up_and_so_do_requests(monkeypatch):
    warm, warm_up = threading.Event(), Runtime.warm_up
    monkeypatch.setattr(Runtime, "warm_up", lambda runtime: warm.wait(60) and warm_up(runtime))
    with serving(MODEL, TOKENIZER, wait=False) as client, client.held_request(max_tokens=8) as link:
        assert soon(lambda: client.service.generations)
        assert client.send("/health").status_code == 503
        warm.set()
        assert link.recv(12) == b"HTTP/1.1 200"
        assert soon(lambda: client.send("/health").status_code == 200)


@pytest.mark.parametrize(("timeout", "ending", "status"), [(60, '"length"', 200), (0, "shutting down", 503)])
def test_a_shutdown_lets_requests_finish_or_tells_them(capfd, timeout, ending, status):
    with serving(MODEL, TOKENIZER, shutdown_timeout=timeout) as client, ExitStack() as links:
        with client.runtime.paused():
            stream, whole = (links.enter_context(client.held_request(max_tokens=8, stream=s)) for s in (True, False))
            assert soon(lambda: len(client.service.generations) == 2)
            client.server.should_exit = True
            assert soon(lambda: not client.server.servers[0].is_serving() if timeout else client.service.stopped)
        events, reply = read_all(stream), read_all(whole)
    assert (ending in events, "data: [DONE]" in events, ending in reply, int(reply[9:12])) == (True, True, True, status)
    assert "Traceback" not in capfd.readouterr().err
