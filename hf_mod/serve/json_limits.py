"""Reading a client's JSON, within limits on what it may cost."""

from typing import Any

from pydantic_core import from_json

from hf_mod.model.errors import MoDError

DEPTH = 64
BRACKETS = 200_000  # an empty list takes 3 bytes in a body, and 64 in memory


def parse_body(body: bytes) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > BRACKETS:
        raise MoDError(f"The body has more than {BRACKETS:,} opening brackets and braces.")
    if not isinstance(value := parse_json(body.removeprefix(b"\xef\xbb\xbf"), "The body"), dict):
        raise MoDError("The body must be a JSON object.")
    return value


def parse_json(text: str | bytes, name: str) -> Any:
    """Half of a surrogate pair is an error here, where it would be a crash in the tokenizer."""
    too_deep = MoDError(f"{name} is nested more than {DEPTH} deep.")
    try:
        value = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else MoDError(f"{name} is not valid JSON: {error}.") from None
    level: list[Any] = [[value]]
    for _ in range(DEPTH + 1):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return value
    raise too_deep
