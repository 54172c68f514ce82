"""The model behind the routes: it turns a checked request into sequences, and runs them."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from hf_mod.chat.answer_format import AnswerFormat
from hf_mod.chat.template import ChatTemplate
from hf_mod.model.errors import MoDError
from hf_mod.runtime.detokenizer import vocabulary_of
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import SamplingParams, as_list
from hf_mod.serve.errors import ApiError
from hf_mod.serve.generation import Choice, Generation, Inbox
from hf_mod.serve.limits import queue_full
from hf_mod.serve.metrics import Metrics
from hf_mod.serve.protocol import ChatRequest, CompletionRequest, Conversation, GenerationRequest

if TYPE_CHECKING:
    from hf_mod.serve.grammar import Grammar, GrammarCompiler

T = TypeVar("T")

NEW_TOKENS = 1024  # at most, for a request that does not say
LOGPROBS = 2_000_000  # in one reply, where each takes some hundred bytes of memory
CHARACTERS_PER_TOKEN = 32  # a longer prompt is refused before it is tokenised
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("seed", "stop", "ignore_eos"),
)


class Service:
    """Whatever takes longer for a larger request runs in a worker thread, so that it holds up no stream."""

    def __init__(self, name: str, runtime: Runtime, max_queue: int) -> None:
        self.name, self.runtime, self.max_queue, self.created = name, runtime, max_queue, int(time.time())
        self.tokenizer: Any = runtime.tokenizer
        self.vocabulary, self.template = vocabulary_of(self.tokenizer), ChatTemplate(self.tokenizer)
        self.format = AnswerFormat(self.tokenizer, runtime.model.config.text_config.model_type)
        self.metrics, self.workers = Metrics(name, runtime), ThreadPoolExecutor(4, "hf-mod-request")
        self.generations: set[Generation] = set()
        self.stopped: ApiError | None = None

    async def in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.workers, function, *arguments)

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            raise ApiError(404, f'model: This server has only "{self.name}", not "{name[:200]}".', "model_not_found")

    def encode_text(self, text: str, add_special_tokens: bool, most_tokens: int) -> list[int]:
        _check_length(len(text), most_tokens)
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def encode_chat(self, chat: Conversation, most_tokens: int) -> list[int]:
        messages, tools, options = chat.template_messages(), chat.template_tools(), chat.chat_template_kwargs
        _check_length(len(json.dumps([messages, tools, options], ensure_ascii=False)), most_tokens)
        options = self.template.variables(options, chat.reasoning_effort)
        opens = not chat.continue_final_message if chat.add_generation_prompt is None else chat.add_generation_prompt
        options |= {"add_generation_prompt": opens, "continue_final_message": chat.continue_final_message}
        return self.template.encode(messages, tools, **options)

    def prepare(self, request: ChatRequest | CompletionRequest, inbox: Inbox, arrival: float) -> Generation:
        """A bad request is refused here, before any of its reply is sent."""
        choices = self._chat(request, inbox) if isinstance(request, ChatRequest) else self._complete(request, inbox)
        if request.alternatives is not None:
            echoed = isinstance(request, CompletionRequest) and request.echo
            tokens = sum(each.sequence.max_tokens + echoed * each.sequence.prompt_length for each in choices)
            if tokens * (1 + request.alternatives) > LOGPROBS:
                raise MoDError(f"logprobs: One reply may have at most {LOGPROBS:,} of them. Split the request.")
        return Generation(choices, request.n, inbox, arrival)

    def _complete(self, request: CompletionRequest, inbox: Inbox) -> list[Choice]:
        schema, choices = request.response_format.required_schema, list[Choice]()
        params = self._params(request, chat=schema is not None)  # a grammar may end with the end of a turn
        params = replace(params, prompt_logprobs=request.logprobs if request.echo else None)
        grammar = None if schema is None else self._compiler.compile(schema)
        for prompt in request.prompt:
            if isinstance(prompt, str):
                prompt = self.encode_text(prompt, request.add_special_tokens, self.runtime.max_tokens)
            choices += self._choices(request, prompt, params, grammar, True, inbox, len(choices))
        return choices

    def _chat(self, request: ChatRequest, inbox: Inbox) -> list[Choice]:
        prompt, params = self.encode_chat(request, self.runtime.max_tokens), self._params(request, chat=True)
        tools = {tool.function.name: tool.function.schema_of_arguments for tool in request.callable_tools}
        self.format.check_tools(bool(tools), request.enforces_calls)
        banned = self.format.call_tokens if request.tools and not tools else ()
        params = replace(params, logit_bias={**params.logit_bias, **dict.fromkeys(banned, -1e9)})
        params = replace(params, shown={*params.shown, *self.format.shown(bool(tools))})
        grammar = self._chat_grammar(request, prompt)
        choices = self._choices(request, prompt, params, grammar, request.continue_final_message, inbox, 0)
        for choice in choices:
            choice.parser = self.format.parser(prompt, tools, request.response_format.required_schema is None)
        return choices

    def _chat_grammar(self, request: ChatRequest, prompt: list[int]) -> "Grammar | None":
        """A call's arguments are held to their schema if the call is required or its tool is strict."""
        schema, required = request.response_format.required_schema, request.tool_choice.mode == "required"
        if schema is None and not request.enforces_calls:
            return None
        functions = (tool.function for tool in request.callable_tools)
        tools = {each.name: each.schema_of_arguments if required or each.strict else {} for each in functions}
        parallel = request.parallel_tool_calls and not request.tool_choice.single
        tags, reasoning = self.format.reasoning_after(prompt)
        return self._compiler.compile(schema, self.format.calls, tools, required, parallel, tags, reasoning)

    def _params(self, request: GenerationRequest, chat: bool) -> SamplingParams:
        ends = [] if request.ignore_eos else self.template.end_tokens(chat, self.runtime.model.config.vocab_size)
        return SamplingParams(
            **{name: getattr(request, name) for name in _SAMPLING},
            min_tokens=request.min_tokens or 0,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            stop_token_ids={*request.stop_token_ids, *ends},
            include_stop=request.include_stop_str_in_output,
            shown=() if request.skip_special_tokens else self.vocabulary.special,
            logprobs=request.alternatives,
        )

    def _choices(
        self,
        request: GenerationRequest,
        prompt: list[int],
        params: SamplingParams,
        grammar: "Grammar | None",
        continues: bool,
        inbox: Inbox,
        first: int,
    ) -> list[Choice]:
        """The `n` choices of one prompt, numbered from `first`."""
        fitting = max(1, min(max(NEW_TOKENS, params.min_tokens), self.runtime.max_tokens - len(prompt)))
        params = replace(params, max_tokens=fitting if request.new_tokens is None else request.new_tokens)
        routing: dict[str, Any] = {name: getattr(request, name) for name in ("budget", "prompt_budget", "cache_salt")}
        choices = []
        for number, index in enumerate(range(first, first + request.n)):
            seed = None if params.seed is None else (params.seed + number) % 2**64
            own, put = replace(params, seed=seed, constraint=grammar and grammar.copy()), partial(inbox.put, index)
            sequence = self.runtime.sequence(prompt, own, continues=continues, on_output=put, **routing)
            choices.append(Choice(index, sequence))
        return choices

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from hf_mod.serve.grammar import GrammarCompiler  # it takes memory that most servers never need

        size = self.runtime.model.config.vocab_size
        ends = {*as_list(self.runtime.defaults.eos_token_id), *self.template.end_tokens(True, size)}
        return GrammarCompiler(self.tokenizer, size, sorted(token for token in ends if token < size))

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Whatever has not finished at the end of this context is cancelled."""
        held = sum(len(each.choices) for each in self.generations)
        if self.stopped or (held and held + len(generation.choices) > self.max_queue):
            raise self.stopped or queue_full()
        self.generations.add(generation)
        try:
            for choice in generation.choices:
                self.runtime.submit(choice.sequence)
            yield
        finally:
            self.generations.remove(generation)
            for choice in generation.choices:
                if choice.sequence.finish_reason is None:
                    self.runtime.cancel(choice.sequence)
            self.metrics.record(generation)

    def stop(self) -> None:
        """End every request with an error. It is for the event loop's thread."""
        self.stopped = ApiError(503, "The server is shutting down, and this request did not finish in time.")
        for generation in self.generations:
            generation.abort(ApiError(503, str(self.stopped)))


def _check_length(characters: int, most_tokens: int) -> None:
    if characters > CHARACTERS_PER_TOKEN * most_tokens + 10_000:
        raise MoDError(f"The prompt has {characters:,} characters, far more than fit in {most_tokens:,} tokens.")
