"""The formats in which models write tool calls. A model's chat template shows which one it was trained on."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

Schemas = dict[str, Any]  # the parameters of each tool, by its name


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CallFormat:
    """Without an `opener`, a call is the whole answer. Without a `closer`, it runs to the answer's end."""

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    padding: str = ""  # between the tags and the call
    listed: bool = False  # all calls are in one JSON array
    separator: str = ""  # between a bare name and its arguments, where a call is not one JSON object

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (self.opener, self.closer, self.separator) if tag]

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        """The calls in the text that follows an opener. None at all if any of it is not a call."""
        try:
            calls = list(self._calls(text.strip(), schemas))
            # An answer that only looks like a call is more likely where no tag announces one.
            known = all(isinstance(name, str) and (self.opener or name in schemas) for name, _ in calls)
            if known and all(isinstance(arguments, dict) for _, arguments in calls):
                return [Call(name, json.dumps(each, ensure_ascii=False, allow_nan=False)) for name, each in calls]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        return []

    def _calls(self, text: str, schemas: Schemas) -> Iterator[tuple[Any, Any]]:
        if self.separator:
            for call in text.split(self.opener):
                name, arguments = call.split(self.separator)
                yield name.strip(), json.loads(arguments)
        elif found := re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", text, re.DOTALL):
            declared = schemas.get(found[1], {}).get("properties", {})
            pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", found[2], re.DOTALL)
            yield found[1], {key: _typed(value, declared.get(key, {})) for key, value in pairs}
        else:
            value = json.loads(text)
            for call in value if isinstance(value, list) else [value]:
                arguments = call.get("arguments", call.get("parameters", {} if self.opener else None))
                yield call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def _typed(value: str, schema: Any) -> Any:
    """Qwen3-Coder writes each value bare, so only the tool's schema says whether 7 is a number."""
    kinds = [each.get("type") for each in (schema, *schema.get("anyOf", ()))]
    if any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds):
        return value
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value


HERMES = CallFormat("<tool_call>", "</tool_call>", padding="\n")  # Qwen, SmolLM3, and many fine-tunes
# Each format with a sign of it in a template. The first that is found counts.
_FORMATS = (
    ("[ARGS]", CallFormat("[TOOL_CALLS]", separator="[ARGS]")),  # Mistral, from Small 3.2 on
    ("[TOOL_CALLS]", CallFormat("[TOOL_CALLS]", listed=True)),  # Mistral 7B, Nemo and Mixtral
    ("<tool_call>", HERMES),
    ('"parameters": ', CallFormat("", arguments_key="parameters")),  # Llama 3.1 to 3.3
)


def call_format(template: str, model_type: str) -> CallFormat | None:
    """`model_type` is the source's. It decides where the template writes no call of its own."""
    fallback = HERMES if model_type.startswith("qwen") else None
    return next((each for sign, each in _FORMATS if sign in template), fallback)
