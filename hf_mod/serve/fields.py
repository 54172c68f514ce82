"""The parts that requests are made of. A field that could change the answer is either followed or refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from hf_mod.model.errors import MoDError
from hf_mod.serve.json_limits import parse_json


class Fields(BaseModel):
    """A null counts as left out. So does an `ignored` field, and a `neutral` one that has one of its listed values."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ").rstrip(".")
            if first["type"] == "extra_forbidden":
                problem = "This server does not take that field"
            raise MoDError(f"{place[:100]}: {problem}." if place else f"{problem}.") from None

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if len(given) > 200:
            raise ValueError("There are more than 200 fields")
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
            raise ValueError(f"This server takes only text parts, and not one of type {str(kind)[:40]}")
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise ValueError("A text part must have a string as its text")
        texts.append(text)
    return "".join(texts)


def _arguments(given: Any) -> Any:
    return parse_json(given.strip() or "{}", "The text") if isinstance(given, str) else given


Text = Annotated[str, BeforeValidator(_joined)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]  # templates and grammars write it without escaping it
Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]


class CalledFunction(Fields):
    ignored = ("parsed_arguments",)  # the openai package's `parse` adds it to a reply
    name: Name
    arguments: Arguments = {}


class ToolCall(Fields):
    ignored = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Fields):
    ignored = "annotations", "parsed", "cache_control"
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    refusal: str = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates test for keys, so an empty field is left out."""
        fields = {"name": self.name, "tool_call_id": self.tool_call_id}
        fields["reasoning_content"] = self.reasoning_content or self.reasoning
        calls = {"tool_calls": [call.model_dump(exclude_none=True) for call in self.tool_calls]}
        given = {name: value for name, value in (fields | calls).items() if value}
        return {"role": self.role, "content": self.content + self.refusal, **given}


class Function(Fields):
    name: Name
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema_of_arguments(self) -> dict[str, Any]:
        """A function without parameters takes no arguments."""
        return self.parameters or {"additionalProperties": False}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(Fields):
    """Any of OpenAI's forms, as a mode and the tools that it is limited to."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: list[Name] | None = None
    single: bool = False


def _tool_choice(given: Any) -> Any:
    try:
        if isinstance(given, str):
            return {"mode": given}
        if given["type"] == "function":
            return {"mode": "required", "names": [given.get("function", given)["name"]], "single": True}
        allowed = given.get("allowed_tools", given)
        return {"mode": allowed["mode"], "names": [tool.get("function", tool)["name"] for tool in allowed["tools"]]}
    except (LookupError, TypeError, AttributeError):
        raise ValueError("Input should be none, auto, required, a named function or allowed_tools") from None


AnyToolChoice = Annotated[ToolChoice, BeforeValidator(_tool_choice)]


class JsonSchema(Fields):
    ignored = "name", "description", "strict"  # the schema is always enforced, and none of it goes into the prompt
    value: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type json_schema and the field json_schema go together")
        return self

    @property
    def required_schema(self) -> dict[str, Any] | None:
        return self.json_schema.value if self.json_schema else {"type": "object"} if self.type != "text" else None


class StreamOptions(Fields):
    ignored = ("include_obfuscation",)
    include_usage: bool | None = None
    continuous_usage_stats: bool = False
