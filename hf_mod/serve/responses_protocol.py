"""A request of OpenAI's Responses API, as the chat completion that answers it. Nothing is stored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hf_mod.model.errors import MoDError
from hf_mod.serve.fields import Fields, Text
from hf_mod.serve.protocol import ChatRequest, Count, GenerationRequest

_NOT_IN_CHAT = "input", "instructions", "max_output_tokens", "tools", "text", "reasoning", "metadata"


class Item(Fields):
    ignored = "id", "status", "phase", "summary", "parsed_arguments"  # a summary only repeats the reasoning
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: Text = ""


class _Text(Fields):
    neutral = {"verbosity": ["medium"]}
    format: dict[str, Any] = {}


class _Reasoning(Fields):
    neutral = {name: ["auto"] for name in ("summary", "generate_summary", "context")} | {"mode": ["standard"]}
    effort: str | None = None


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(GenerationRequest):
    ignored = (*(name for name in GenerationRequest.ignored if name != "metadata"), "max_tool_calls")
    neutral = GenerationRequest.neutral | {
        **{"background": [False], "truncation": ["disabled"], "top_logprobs": [0], "context_management": [[]]},
        "include": [[], ["reasoning.encrypted_content"]],  # the reasoning comes back as text, which serves as well
    }

    n: Literal[1] = 1
    input: Annotated[list[Item], Field(min_length=1, max_length=10_000, fail_fast=True), BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> ChatRequest:
        body = self.model_dump(exclude_unset=True, exclude={*_NOT_IN_CHAT, "prompt_budget"}, by_alias=True)
        body["prompt_budget"] = self.prompt_budget  # pydantic would warn that "auto" is no float
        body |= {"messages": self._messages(), "reasoning_effort": self.reasoning.effort}
        body["tools"] = [{"type": tool.get("type", ""), "function": _without_type(tool)} for tool in self.tools]
        if self.max_output_tokens:
            body["max_completion_tokens"] = self.max_output_tokens
        if form := self.text.format:
            body["response_format"] = {"type": form.get("type", ""), "json_schema": _without_type(form) or None}
        return ChatRequest.of(body)

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's reasoning, text and calls are items of their own here, and one message in a chat."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
            if item.type == "function_call_output":
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            elif item.type == "reasoning":
                messages.append({"role": "assistant", "reasoning": item.content})
            elif item.type == "function_call":
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                messages += [] if turn else [{"role": "assistant"}]
                messages[-1].setdefault("tool_calls", []).append(call)
            elif item.role is None:
                raise MoDError(f"input.{index}.role: Field required.")
            elif item.role == "assistant" and turn and turn.keys() == {"role", "reasoning"}:
                turn["content"] = item.content
            else:
                messages.append({"role": item.role, "content": item.content, "name": item.name})
        return messages


def _without_type(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != "type"}
