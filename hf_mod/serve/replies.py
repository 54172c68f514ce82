"""The replies of chat completions and completions, whole and as a stream's events."""

import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from typing import Any

from hf_mod.chat.parsing import Part
from hf_mod.runtime.detokenizer import Vocabulary
from hf_mod.runtime.sequence import Output
from hf_mod.serve.generation import Choice, Delta, Generation
from hf_mod.serve.logprobs import CompletionLogprobs, chat_logprobs
from hf_mod.serve.protocol import ChatRequest, CompletionRequest

Json = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode  # in ASCII, so no client splits at U+2028


def call_id() -> str:
    """Mistral's templates take nine letters or digits, and nothing else."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Reply(ABC):
    """A stream is its `opening`, the `events` of each delta, and its `closing` or its `failure`."""

    id: str

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, delta: Delta) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: Json) -> str: ...


class _ChoicesReply(Reply):
    """The last chunk has the usage. It is one of its own, with no choices, if `include_usage` asks for that."""

    prefix: str
    kinds: tuple[str, str]  # of the whole reply, and of a chunk

    def __init__(
        self, request: ChatRequest | CompletionRequest, generation: Generation, model: str, vocabulary: Vocabulary
    ) -> None:
        self.request, self.generation, self.vocabulary = request, generation, vocabulary
        self.id = self.prefix + secrets.token_hex(12)
        self.head = {"id": self.id, "object": self.kinds[request.stream], "created": int(time.time()), "model": model}
        self.unfinished, self.last = len(generation.choices), list[Json]()

    @abstractmethod
    def _choice(self, choice: Choice, outputs: list[Output], parts: list[Part]) -> Json | None:
        """What these outputs add to a choice. None if they add nothing."""

    def whole(self) -> Json:
        choices = [self._finished(each, each.outputs, each.parts) for each in self.generation.choices]
        return self.head | {"choices": choices, "usage": self.generation.usage()}

    def opening(self) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        entry = self._finished(delta.choice, [delta.output], delta.parts)
        self.unfinished -= delta.choice.finish_reason is not None
        if not self.unfinished and entry:
            self.last = [entry]
        return self._chunk([entry]) if entry and self.unfinished else ""

    def closing(self) -> str:
        wanted = self.request.stream_options.include_usage
        return self._chunk(self.last, wanted is None) + (self._chunk([], True) if wanted else "")

    def failure(self, error: Json) -> str:
        return f"data: {to_json({'error': error})}\n\n"

    def _finished(self, choice: Choice, outputs: list[Output], parts: list[Part]) -> Json | None:
        entry = self._choice(choice, outputs, parts)
        return entry and {"index": choice.index, **entry, "finish_reason": choice.finish_reason}

    def _chunk(self, choices: list[Json], usage: bool = False) -> str:
        counted = self.generation.usage() if usage or self.request.stream_options.continuous_usage_stats else None
        return f"data: {to_json(self.head | {'choices': choices, 'usage': counted})}\n\n"


class ChatReply(_ChoicesReply):
    prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def events(self, delta: Delta) -> str:
        """The role waits for the first token, because load tests take the first chunk's time for that token's."""
        if len(delta.choice.outputs) > 1:
            return super().events(delta)
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return self._chunk([{"index": delta.choice.index, **role}]) + super().events(delta)

    def _choice(self, choice: Choice, outputs: list[Output], parts: list[Part]) -> Json | None:
        stream, scored = self.request.stream, self.request.alternatives is not None
        if not (parts or scored or choice.finish_reason):
            return None
        message: Json = {} if stream else {"role": "assistant", "content": None if choice.calls else ""}
        if content := "".join(part.text for part in parts if part.kind == "content"):
            message["content"] = content
        if reasoning := "".join(part.text for part in parts if part.kind == "reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning  # vLLM's name, and DeepSeek's
        if calls := [part for part in parts if part.kind == "call"]:
            message["tool_calls"] = [
                {"id": call_id(), "type": "function", "function": {"name": call.name, "arguments": call.text}}
                | ({"index": index} if stream else {})
                for index, call in enumerate(calls, choice.calls - len(calls))
            ]
        logprobs = chat_logprobs(self.vocabulary, choice.sequence, outputs) if scored else None
        return {"delta" if stream else "message": message, "logprobs": logprobs}


class CompletionReply(_ChoicesReply):
    prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, request: CompletionRequest, generation: Generation, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(request, generation, model, vocabulary)
        self.echo, scored = request.echo, request.logprobs is not None
        texts = [self._text(each) if self.echo or scored else "" for each in request.prompt]
        self.prompts = [texts[choice.index // request.n] for choice in generation.choices]
        self.logprobs = [CompletionLogprobs(vocabulary, text) for text in self.prompts if scored]

    def _text(self, prompt: str | list[int]) -> str:
        decode = self.vocabulary.tokenizer.decode
        return prompt if isinstance(prompt, str) else decode(prompt, clean_up_tokenization_spaces=False)

    def _choice(self, choice: Choice, outputs: list[Output], parts: list[Part]) -> Json | None:
        echo = self.echo and len(outputs) == len(choice.outputs)
        text = self.prompts[choice.index] * echo + "".join(part.text for part in parts)
        logprobs = self.logprobs[choice.index].rows(choice.sequence, outputs, echo) if self.logprobs else None
        return {"text": text, "logprobs": logprobs} if text or logprobs or choice.finish_reason else None
