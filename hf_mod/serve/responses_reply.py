"""A reply of OpenAI's Responses API, whole and as a stream's events."""

import secrets
import time
from typing import Any

from hf_mod.chat.parsing import Part
from hf_mod.serve.generation import Delta, Generation
from hf_mod.serve.replies import Json, Reply, call_id, to_json
from hf_mod.serve.responses_protocol import ResponsesRequest

_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}
_ECHOED = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "tools"


class ResponsesReply(Reply):
    """Each run of parts of one kind is an output item, and so is each call."""

    def __init__(self, request: ResponsesRequest, generation: Generation, model: str) -> None:
        self.generation, (self.choice,), self.id = generation, generation.choices, "resp_" + secrets.token_hex(12)
        self.head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        self.head |= {name: getattr(request, name) for name in (*_ECHOED, "tool_choice")} | {"store": False}
        self.head["text"] = {"format": request.text.format or {"type": "text"}}
        self.items, self.texts, self.sent = list[Json](), list[str](), 0
        self.kind: str | None = None  # of the item that is open

    def whole(self) -> Json:
        for part in self.choice.parts:
            self._add(part)
        self._close()
        return self._finished()

    def opening(self) -> str:
        response = self._response("in_progress")
        return self._stream([(name, {"response": response}) for name in ("created", "in_progress")])

    def events(self, delta: Delta) -> str:
        return self._stream([event for part in delta.parts for event in self._add(part)])

    def closing(self) -> str:
        events, response = self._close(), self._finished()
        return self._stream([*events, (response["status"], {"response": response})])

    def failure(self, error: Json) -> str:
        response = self._response("failed") | {"error": {"code": "server_error", "message": error["message"]}}
        return self._stream([("failed", {"response": response})])

    def _stream(self, events: list[tuple[str, Json]]) -> str:
        lines = []
        for name, fields in events:
            event = {"type": f"response.{name}", "sequence_number": self.sent, **fields}
            lines.append(f"event: response.{name}\ndata: {to_json(event)}\n\n")
            self.sent += 1
        return "".join(lines)

    def _response(self, status: str) -> Json:
        return self.head | {"status": status, "output": self.items, "error": None, "incomplete_details": None}

    def _finished(self) -> Json:
        usage, cut = self.generation.usage(), self.choice.finish_reason == "length"
        own = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
        own["input_tokens_details"] = usage["prompt_tokens_details"] | {"cache_write_tokens": 0}
        own |= {"output_tokens_details": usage["completion_tokens_details"], "total_tokens": usage["total_tokens"]}
        details = {"incomplete_details": {"reason": "max_output_tokens"}} if cut else {}
        return self._response("incomplete" if cut else "completed") | details | {"usage": own | self.generation.budgets}

    def _add(self, part: Part) -> list[tuple[str, Json]]:
        events = [] if part.kind == self.kind != "call" else self._close("completed") + self._open(part)
        self.texts.append(part.text)
        return [*events, self._text_event("delta", {"delta": part.text})]

    def _open(self, part: Part) -> list[tuple[str, Json]]:
        self.kind, self.texts = part.kind, []
        blank: dict[str, tuple[str, Json]] = {
            "content": ("msg", {"type": "message", "role": "assistant", "content": []}),
            "reasoning": ("rs", {"type": "reasoning", "summary": [], "content": []}),
            "call": ("fc", {"type": "function_call", "call_id": call_id(), "name": part.name, "arguments": ""}),
        }
        prefix, fields = blank[part.kind]
        self.items.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields})
        return [self._item_event("added"), *self._part_events("added", "")]

    def _close(self, status: str | None = None) -> list[tuple[str, Json]]:
        if self.kind is None:
            return []
        text, is_call = "".join(self.texts), self.kind == "call"
        status = status or ("incomplete" if self.choice.finish_reason == "length" and not is_call else "completed")
        self.items[-1] = self.items[-1] | {"status": status}
        self.items[-1] |= {"arguments": text} if is_call else {"content": [self._part(text)]}
        done = self._text_event(
            "done", {"arguments": text, "name": self.items[-1]["name"]} if is_call else {"text": text}
        )
        return [done, *self._part_events("done", text), self._item_event("done")]

    def _part(self, text: str) -> Json:
        return {"type": _TEXT_TYPES[str(self.kind)], "text": text} | (
            {"annotations": []} if self.kind == "content" else {}
        )

    def _place(self) -> dict[str, Any]:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}

    def _item_event(self, stage: str) -> tuple[str, Json]:
        return f"output_item.{stage}", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _part_events(self, stage: str, text: str) -> list[tuple[str, Json]]:
        if self.kind == "call":
            return []
        return [(f"content_part.{stage}", self._place() | {"content_index": 0, "part": self._part(text)})]

    def _text_event(self, stage: str, fields: Json) -> tuple[str, Json]:
        if self.kind == "call":
            return f"function_call_arguments.{stage}", self._place() | fields
        return f"{_TEXT_TYPES[str(self.kind)]}.{stage}", self._place() | fields | {"content_index": 0, "logprobs": []}
