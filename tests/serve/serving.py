"""A server on a loopback port of its own, and a client that checks each reply against the `openai` package's types."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pydantic
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from hf_mod.checkpoint.views import view_of
from hf_mod.runtime.runtime import Runtime
from hf_mod.serve.access import Access
from hf_mod.serve.lifetime import Server
from hf_mod.serve.service import Service

HEAD = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
_TYPES = {"chat.completion": ChatCompletion, "chat.completion.chunk": ChatCompletionChunk, "response": Response}
_EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)


def validated(reply):
    """The package's `Completion` lacks two nulls that OpenAI's own API sends, so these alone are filled in."""
    if "type" in reply:
        _EVENTS.validate_python(reply)
    elif reply["object"] == "text_completion":
        filled = json.loads(json.dumps(reply))
        for choice in filled["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"  # in a stream, before the end
            if choice["logprobs"] and choice["logprobs"]["token_logprobs"][:1] == [None]:  # an echo's first token
                choice["logprobs"]["token_logprobs"][0], choice["logprobs"]["top_logprobs"][0] = 0.0, {}
        Completion.model_validate(filled, strict=True)
    else:
        _TYPES[reply["object"]].model_validate(reply, strict=reply["object"] != "response")
    return reply


class Client:
    def __init__(self, server, port):
        self.server, self.port, self.service, self.runtime = server, port, server.service, server.service.runtime
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=200)

    def send(self, path, body=None, method=None, **headers):
        content = body if body is None or not isinstance(body, dict) else json.dumps(body)
        method, url = method or ("GET" if body is None else "POST"), f"http://127.0.0.1:{self.port}{path}"
        return self.openai._client.request(method, url, content=content, headers=headers)

    def replies(self, route, **body):
        """The reply, or each event of a stream."""
        reply = self.send(f"/v1/{route}", {"model": "m", "max_tokens": 16} | body)
        assert reply.status_code == 200, reply.text
        if not body.get("stream"):
            return [validated(reply.json())]
        *events, last = (line[6:] for line in reply.text.splitlines() if line.startswith("data: "))
        assert last == "[DONE]"
        return [validated(json.loads(event)) for event in events]

    def answers(self, prompt, **body):
        """The choices of a completion or, for messages, of a chat. Those of a stream are put together."""
        chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        route, field = ("chat/completions", "messages") if chat else ("completions", "prompt")
        replies, answers = self.replies(route, **{field: prompt} | body), {}
        for choice in (choice for reply in replies for choice in reply["choices"]):
            blank = SimpleNamespace(text="", reasoning="", calls=[], logprobs={}, usage=replies[-1]["usage"])
            answer, said = answers.setdefault(choice["index"], blank), choice.get("message") or choice.get("delta", {})
            answer.text += choice.get("text") or said.get("content") or ""
            answer.reasoning += said.get("reasoning_content", "")
            called = (call["function"] for call in said.get("tool_calls", ()))
            answer.calls += [(function["name"], json.loads(function["arguments"])) for function in called]
            for name, values in (choice["logprobs"] or {}).items():
                answer.logprobs.setdefault(name, []).extend(values)
            answer.finish = choice["finish_reason"]
        return [answers[index] for index in range(len(answers))]

    def answer(self, prompt, **body):
        """The one choice, which must be the same whole and streamed."""
        (whole,), (streamed,) = (self.answers(prompt, stream=stream, **body) for stream in (False, True))
        assert vars(whole) | {"usage": None} == vars(streamed) | {"usage": None}
        return whole

    def refusal(self, route, status=400, **body):
        reply = self.send(f"/v1/{route}", body)
        assert reply.status_code == status, (body, reply.text)
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
        return reply.json()["error"]["message"]

    @contextmanager
    def held_request(self, **body):
        """The socket of a completion that has been sent, and that goes on for long."""
        data = json.dumps({"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True} | body)
        with socket.create_connection(("127.0.0.1", self.port)) as link:
            link.sendall(f"{HEAD}Content-Length: {len(data)}\r\n\r\n{data}".encode())
            yield link

    def is_idle(self):
        return soon(lambda: not (self.runtime.busy or self.service.generations or self.runtime.scheduler.blocks.users))


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@contextmanager
def serving(model, tokenizer, access=None, max_queue=512, shutdown_timeout=0, wait=True):
    service, ready = Service("m", Runtime(view_of(model), tokenizer), max_queue), threading.Event()
    server = Server(service, access or Access(), shutdown_timeout, ready.set)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = Client(server, listener.getsockname()[1])
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            assert not wait or ready.wait(300)
            with client.openai:
                yield client
        finally:
            server.should_exit = True
            thread.join()
