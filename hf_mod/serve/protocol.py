"""The requests of OpenAI's chat completions and completions, with vLLM's extensions and our budgets."""

from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from hf_mod.serve.fields import AnyToolChoice, ChatMessage, Fields, ResponseFormat, StreamOptions, Tool, ToolChoice

CHOICES = 256  # in one request: its prompts times `n`

Share = Annotated[float, Field(gt=0, le=1)]
# Not a union, whose errors would name its members in place of the field.
ShareOrAuto = Annotated[Share, WrapValidator(lambda value, share: value if value == "auto" else share(value))]
Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=1 << 20, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
LogitBias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class Request(Fields):
    model: str | None = None


class GenerationRequest(Request):
    ignored: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    neutral = {
        **{name: [False] for name in ("use_beam_search", "return_token_ids", "return_tokens_as_token_ids", "echo")},
        **{name: [[]] for name in ("bad_words", "functions", "documents")},
        **{name: [1] for name in ("best_of", "length_penalty", "num_beams")},
        **{"priority": [0], "suffix": [""], "stop": [""], "spaces_between_special_tokens": [True]},
        **{"modalities": [["text"]], "verbosity": ["medium"], "function_call": ["none", "auto"]},
    }

    budget: Share | None = None
    prompt_budget: ShareOrAuto | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    n: Annotated[int, Field(ge=1, le=CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[LogitBias, Field(fail_fast=True)] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = []
    stop_token_ids: Ids = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report beside each chosen one. None for no log-probabilities."""
        return None


class Conversation(Fields):
    """What a chat template is given."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=10_000, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=512, fail_fast=True)] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def template_messages(self) -> list[dict[str, Any]]:
        """Most templates match results to calls by their order alone, so results are put in the order of the calls."""
        ordered, calls = list[ChatMessage](), dict[str | None, int]()
        for are_results, group in groupby(self.messages, lambda message: message.role == "tool"):
            run = list(group)
            ordered += sorted(run, key=lambda each: calls.get(each.tool_call_id, len(calls))) if are_results else run
            calls = {call.id: index for index, call in enumerate(run[-1].tool_calls)}
        return [message.for_template() for message in ordered]

    def template_tools(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": tool.function.model_dump(exclude_unset=True)} for tool in self.tools]


class ChatRequest(GenerationRequest, Conversation):
    neutral = GenerationRequest.neutral | {"add_special_tokens": [False], "response_format": [{}]}

    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: AnyToolChoice = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("tools: Two tools have the same name")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: It needs logprobs to be true")
        if unknown := set(self.tool_choice.names or ()) - set(names):
            raise ValueError(f"tool_choice: {min(unknown)} is not among the tools")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise ValueError("tool_choice: It requires a call, but there are no tools")
        return self

    @property
    def callable_tools(self) -> list[Tool]:
        names = [] if self.tool_choice.mode == "none" else self.tool_choice.names
        return [tool for tool in self.tools if names is None or tool.function.name in names]

    @property
    def enforces_calls(self) -> bool:
        """Whether calls need a grammar. With plain `auto`, the model writes them as it likes."""
        tools, choice = self.callable_tools, self.tool_choice
        limited = choice.mode == "required" or bool(choice.names) or not self.parallel_tool_calls
        structured = self.response_format.required_schema is not None or any(tool.function.strict for tool in tools)
        return bool(tools) and (limited or structured)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _prompts(given: Any) -> Any:
    """One prompt or several, each a text or token ids."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > CHOICES:
        raise ValueError(f"One request may have at most {CHOICES} prompts")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt))):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
        if not prompt:
            raise ValueError("A prompt is empty")
    return prompts


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda given: None if given is False else given)] = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.prompt) * self.n > CHOICES:
            raise ValueError(f"n: One request may ask for at most {CHOICES} choices in all")
        if self.new_tokens == 0 and not self.echo:
            raise ValueError("max_tokens: It can be 0 only with echo")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TokenizeText(Request):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Request, Conversation):
    neutral = {"add_special_tokens": [False]}
    return_token_strs: bool = False


class Detokenize(Request):
    tokens: Ids
