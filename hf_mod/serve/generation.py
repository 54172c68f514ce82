"""One request's choices as they are written: from the runtime's thread to the event loop."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hf_mod.chat.parsing import AnswerParser, DeclaredParser, Part
from hf_mod.checkpoint.names import out_of_memory
from hf_mod.model.errors import MoDError
from hf_mod.runtime.realised import Spending, realised_budgets
from hf_mod.runtime.sequence import Output, Sequence
from hf_mod.serve.errors import ApiError


@dataclass
class Choice:
    """`outputs` and `parts` are those that the event loop has seen. The sequence may be ahead of them."""

    index: int
    sequence: Sequence
    parser: AnswerParser | DeclaredParser | None = None
    outputs: list[Output] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: int = 0
    reasoning_tokens: int = 0
    finish_reason: str | None = None

    def add(self, output: Output) -> list[Part]:
        parts, parser = [Part("content", output.text)] if output.text else [], self.parser
        if parser is not None:
            was_reasoning, parts = parser.in_reasoning, parser.feed(output.text, output.finish_reason is not None)
            self.reasoning_tokens += was_reasoning or parser.in_reasoning
            self.calls += sum(part.kind == "call" for part in parts)
        self.outputs.append(output)
        self.parts += parts
        self.finish_reason = "tool_calls" if self.calls and output.finish_reason == "stop" else output.finish_reason
        return parts

    def text(self, kind: str = "content") -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


class Delta(NamedTuple):
    choice: Choice
    output: Output
    parts: list[Part]


class Inbox:
    """Waking the event loop takes a core from the engine, so only a stream is woken for each token."""

    def __init__(self, loop: asyncio.AbstractEventLoop, stream: bool) -> None:
        self.loop, self.stream = loop, stream
        self.outputs, self.filled = deque[tuple[int, Output]](), asyncio.Event()
        self.times = defaultdict[int, list[float]](list)  # when each choice got each of its tokens

    def put(self, index: int, output: Output) -> None:
        if output.token is not None:
            self.times[index].append(time.perf_counter())
        self.outputs.append((index, output))
        if self.stream or output.finish_reason is not None:
            self.loop.call_soon_threadsafe(self.filled.set)


class Generation:
    """Each prompt has `n` choices in a row."""

    def __init__(self, choices: list[Choice], n: int, inbox: Inbox, arrival: float) -> None:
        self.choices, self.n, self.inbox, self.arrival = choices, n, inbox, arrival
        self.error: Exception | None = None
        self.budgets: dict[str, float | None] = {}  # once it is `measured`

    def abort(self, error: Exception) -> None:
        self.error = error
        self.inbox.filled.set()

    async def deltas(self) -> AsyncIterator[Delta]:
        """Until every choice has finished. It raises what any of them fails with."""
        inbox, unfinished = self.inbox, len(self.choices)
        while unfinished:
            await inbox.filled.wait()
            inbox.filled.clear()
            while inbox.outputs and not self.error:
                index, output = inbox.outputs.popleft()
                if output.finish_reason in ("error", "cancelled"):
                    raise _failure(output.error)
                unfinished -= output.finish_reason is not None
                yield Delta(self.choices[index], output, self.choices[index].add(output))
            if self.error:
                raise self.error

    def measure(self) -> None:
        sequences = [choice.sequence for choice in self.choices]
        alone = len(sequences) == 1 or all(each.routing.is_dense and not each.routed_tokens for each in sequences)
        self.budgets = sequences[0].realised_budgets if alone else realised_budgets(_spending(sequences))

    def usage(self) -> dict[str, Any]:
        """So far. A prompt counts once, however many choices it has."""
        prompts = [choice.sequence for choice in self.choices[:: self.n]]
        prompt_tokens = sum(sequence.prompt_length for sequence in prompts)
        new = sum(len(each.outputs) for each in self.choices if each.sequence.max_tokens)
        return {
            **{"prompt_tokens": prompt_tokens, "completion_tokens": new, "total_tokens": prompt_tokens + new},
            "prompt_tokens_details": {"cached_tokens": sum(sequence.cached_tokens for sequence in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in self.choices)},
            **self.budgets,
        }


def _spending(sequences: list[Sequence]) -> list[Spending]:
    """Beside one that went through question routing, a prompt that ran dense counts towards the prompt budget too."""
    if not any(each.reading for each in sequences):
        return [each.spending for each in sequences]
    return [
        each.spending
        if each.reading
        else each.spending._replace(
            prompt=torch.arange(each.accounted).view_as(each.spending.flops) < each.prompt_length
        )
        for each in sequences
    ]


def _failure(error: BaseException | None) -> Exception:
    if not isinstance(error, Exception):
        return ApiError(503, "The server has stopped this request.")
    if not isinstance(error, MoDError) and out_of_memory(error):
        return ApiError(503, "The server has too little memory for this request. A shorter one may fit.")
    return error
