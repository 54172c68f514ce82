"""The fields of a request, checked. One that would change the answer is either followed or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hf_mod.model.errors import MoDError

Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Fields(_Strict):
    model: str | None = None
    budget: Share | None = None
    prompt_budget: Share | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[float, Field(gt=-1, le=2)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, bool] = {}
    # Clients send these by default. Any other value would ask for what the server cannot give.
    n: Literal[1] = 1
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logprobs: Literal[False] = False
    user: str | None = None

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        """A null counts as left out."""
        try:
            return cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            first = max(error.errors(), key=lambda each: len(each["loc"]))
            problem = "This server does not take that field" if first["type"] == "extra_forbidden" else first["msg"]
            place = ".".join(str(part) for part in first["loc"] if not str(part).endswith("]"))
            raise MoDError(f"{place[:100]}: {problem}.") from None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def new_tokens(self) -> int | None:
        return self.max_tokens


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: str
    content: str | list[_Part] | None = None


class ChatFields(Fields):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto"] = "auto"
    response_format: dict[Literal["type"], Literal["text"]] = {}
    chat_template_kwargs: dict[str, bool] = {}

    @property
    def new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionFields(Fields):
    prompt: Annotated[str, Field(min_length=1)]
    best_of: Literal[1] = 1
    echo: Literal[False] = False
