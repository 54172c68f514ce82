"""Chats as ShareGPT, OpenAI and Transformers write them, in the one form that chat templates take."""

import json
import unicodedata
from collections import deque
from typing import Any

from hf_mod.model.errors import MoDError

from . import limits
from .columns import normal
from .json_values import embedded
from .pieces import Message

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "developer": "system",
}
_CALLERS = ("function_call", "tool_call")  # ShareGPT's roles for a turn whose text is a call in JSON


def read_messages(items: list[Any], where: str) -> list[Message]:
    if len(items) > limits.MESSAGES:
        raise MoDError(f"{where} has more than {limits.MESSAGES:,} messages. Split it into shorter chats.")
    messages = [_message(item, where) for item in items]
    # Templates match a result to its call by an id or a name. Older formats have only their order.
    waiting: deque[dict[str, Any]] = deque()
    for index, message in enumerate(messages):
        if calls := message.pop("function_call", None):
            calls = calls if isinstance(calls, list) else [calls]
            # Mistral's template wants ids of 9 characters.
            made = [{"id": f"c{index:05}{n:03}", "type": "function", "function": call} for n, call in enumerate(calls)]
            message["tool_calls"], waiting = made, deque(made)
        if not all(_is_call(call) for call in message.get("tool_calls", ())):
            raise MoDError(f'{where} has a function_call or tool call without a "name". Fix or remove it.')
        if message["role"] == "tool" and waiting:
            call = waiting.popleft()
            messages[index] = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
    return messages


def read_tools(cell: Any, where: str) -> list[Any] | None:
    """The tools that a chat may call. ShareGPT, and OpenAI under `functions`, give each function's schema bare."""
    tools = embedded(cell, f'{where}: "tools"')
    tools = [embedded(tool, f'{where}: "tools"') for tool in (tools if isinstance(tools, list) else [tools]) if tool]
    if not all(isinstance(tool, dict) for tool in tools):
        raise MoDError(f'{where}: "tools" is not a list of function schemas. Fix or remove it.')
    bare = ["name" in tool and "function" not in tool for tool in tools]
    return [{"type": "function", "function": t} if wrap else t for t, wrap in zip(tools, bare, strict=True)] or None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The name and arguments of a call, which some files do not put under `function`."""
    return call.get("function") or call


def clean(text: str) -> str:
    return whole_characters(text).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def whole_characters(text: str) -> str:
    # JSON can hold half a surrogate pair, as in a post cut inside an emoji, and tokenizers raise on it.
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _message(item: Any, where: str) -> Message:
    given = {normal(key): value for key, value in _whole(item).items()} if isinstance(item, dict) else {}
    # Templates test for keys, so a null or an empty list of calls has to go.
    message = {key: value for key, value in given.items() if value is not None}
    for key in ("tool_calls", "function_call"):
        if calls := embedded(message.pop(key, None), f'{where}: "{key}"'):
            message[key] = calls if isinstance(calls, list) else [calls]
    role = message.get("role", message.get("from"))
    if not role or given.keys().isdisjoint(("content", "value", "tool_calls", "function_call", "refusal")):
        raise MoDError(f'{where} has a message without a "role" and a text "content". Fix or remove it.')
    role = normal(unicodedata.normalize("NFKC", str(role))).rstrip(".:")  # the role decides what is an answer
    content = next((message[key] for key in ("content", "value", "refusal") if key in message), "")
    if role in _CALLERS:
        calls = embedded(content, f"{where}: the {role} turn") or [None]
        return message | {"role": "assistant", "content": "", "function_call": calls}
    role = _ROLES.get(role, role)
    return message | {"role": role, "content": clean(_text(content, role, where))}


def _whole(value: Any) -> Any:
    """A template may write any field of a message."""
    if isinstance(value, dict):
        return {_whole(key): _whole(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    return whole_characters(value) if isinstance(value, str) else value


def _text(content: Any, role: str, where: str) -> str:
    """A message's content: a string, or OpenAI's list of parts. A tool's result may be any JSON."""
    if isinstance(content, str | int | float):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in parts]
    if role == "tool" and (None in texts or isinstance(content, dict)):
        return json.dumps(content, ensure_ascii=False, default=str)
    texts = [part if isinstance(part, str) else text for part, text in zip(parts, texts, strict=True)]
    if None in texts:
        part = parts[texts.index(None)]
        kind = f' of type "{str(part["type"])[:40]}"' if isinstance(part, dict) and "type" in part else ""
        raise MoDError(f"{where} has a message with a part{kind} that is not text. Remove that part or that row.")
    return "".join(map(str, texts))


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(function := function_of(call), dict) and bool(function.get("name"))
