"""What Transformers' handlers lack: budgets in a request, the realised ones in its usage, and stop strings."""

import asyncio
import json
from typing import Any

from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.utils import BaseHandler, prompt_length

from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.trace import Trace
from hf_mod.runtime.realised import realised_budgets
from hf_mod.serve.fields import ChatFields, CompletionFields, Fields
from hf_mod.serve.sampling import Sampling, first_stop

NEW_TOKENS = 1024  # at most, for a request that does not say
CHARACTERS_PER_TOKEN = 64  # a longer request is refused before it is tokenised


class _Handler(BaseHandler):
    """It handles one request, and so can hold that request's trace. `room` is the most tokens that one may have."""

    fields_class: type[Fields]

    def __init__(self, models: Any, model: MoDForCausalLM, room: int) -> None:
        super().__init__(models, models.generation_state)
        self.model, self.room, self.trace = model, room, Trace()
        self.unsent, self.stopped = "", False

    def _validate_request(self, body: dict[str, Any]) -> None:
        if len(text := json.dumps(body, ensure_ascii=False)) > CHARACTERS_PER_TOKEN * self.room + 10_000:
            raise MoDError(f"The request has {len(text):,} characters, far more than fit in {self.room:,} tokens.")
        text.encode()  # half of a surrogate pair is a ValueError here, and would be a crash in the tokenizer
        self.fields = self.fields_class.of(body)
        if self.fields.budget is not None:
            self.model.config.check_budget(self.fields.budget)
        self.model.config.check_prompt_budget(self.fields.prompt_budget)

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        """For `Manager.add_request`. What depends on the prompt is added once that has been checked."""
        self.options = {"budget": self.fields.budget, "prompt_budget": self.fields.prompt_budget, "trace": self.trace}
        return self.options

    def _check_prompt_length(self, engine: Any, inputs: dict[str, Any]) -> None:
        tokens, wanted = prompt_length(inputs), self.fields.new_tokens
        if tokens + (wanted or 1) > self.room:
            raise MoDError(
                f"The prompt has {tokens:,} tokens and the answer needs {wanted or 1:,}, "
                f"but this server takes {self.room:,} in all. Shorten the prompt, or lower max_tokens."
            )
        self.model._check_prompts([inputs["input_ids"]])
        self.sampling = Sampling(self.model, engine.processor, engine.generation_config, self.fields, tokens)
        more: dict[str, Any] = {"logits_processor": self.sampling, "eos_token_id": self.sampling.ends or -1}
        self.options.update(more, max_new_tokens=wanted or min(NEW_TOKENS, self.room - tokens))

    def _get_finish_reason(self, *arguments: Any) -> str:
        return "stop" if self.stopped else super()._get_finish_reason(*arguments)

    async def read_queue_outputs(self, queue: asyncio.Queue[Any]) -> list[Any]:
        """Text that may turn out to begin a stop string is held back."""
        items, stops = [], self.sampling.stops
        for item in await super().read_queue_outputs(queue):
            if type(item) is not str:
                items += [self.unsent, item]
                self.unsent = ""
            elif not self.stopped:
                text = self.unsent + item
                self.stopped = (end := first_stop(text, stops)) is not None
                if end is None:
                    end = max(0, len(text) - max(map(len, stops), default=1) + 1)
                items.append(text[:end])
                self.unsent = "" if self.stopped else text[end:]
        return [item for item in items if item != ""]

    def _realised(self) -> dict[str, float | None]:
        return realised_budgets(self.trace.reports())

    def _build_chunk_sse(self, *arguments: Any, usage: Any = None, **options: Any) -> str:
        usage = usage and usage.model_copy(update=self._realised())
        return super()._build_chunk_sse(*arguments, usage=usage, **options)

    async def _non_streaming(self, *arguments: Any, **options: Any) -> JSONResponse:
        reply = json.loads((await super()._non_streaming(*arguments, **options)).body)
        (choice,) = reply["choices"]
        holder, key = (choice["message"], "content") if "message" in choice else (choice, "text")
        if (end := first_stop(holder.get(key, ""), self.sampling.stops)) is not None:
            holder[key], choice["finish_reason"] = holder[key][:end], "stop"
        reply["usage"] |= self._realised()
        return JSONResponse(reply)


class Chat(_Handler, ChatCompletionHandler):
    fields_class = ChatFields

    def render_messages(self, engine: Any, messages: list[dict[str, Any]], body: dict[str, Any]) -> dict[str, Any]:
        if not engine.processor.chat_template:
            raise MoDError("This model has no chat template. Use /v1/completions.")
        try:
            return super().render_messages(engine, messages, body)
        except (TemplateError, TypeError, KeyError, AttributeError) as error:
            raise MoDError(f"The model's chat template cannot take these messages: {error}") from None


class Completion(_Handler, CompletionHandler):
    fields_class = CompletionFields


class Endpoint:
    """Gives each request a handler of its own."""

    def __init__(self, handler: type[_Handler], *arguments: Any) -> None:
        self.handler, self.arguments = handler, arguments

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        return await self.handler(*self.arguments).handle_request(body, request_id)
