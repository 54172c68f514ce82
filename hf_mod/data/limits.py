"""How large one row may be. Below these limits, time and memory grow in proportion to it."""

from typing import Any

from hf_mod.model.errors import MoDError

ROW_CHARS = 64_000_000
JSON_CHARS = 1_000_000_000  # of a file that is not JSON Lines, and so is read whole
DEPTH = 100
MESSAGES = 20_000


def check_size(chars: int, where: str) -> None:
    if chars > ROW_CHARS:
        raise too_long(where)


def too_long(where: str) -> MoDError:
    return MoDError(f"{where} has a row of over {ROW_CHARS:,} characters. Split it, or save its text as a .txt file.")


def too_deep(where: str) -> MoDError:
    return MoDError(f"{where} is nested more than {DEPTH} levels deep. Flatten or remove it.")


def check_depth(value: Any, where: str) -> None:
    if not is_shallow(value):
        raise too_deep(where)


def is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(DEPTH + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return True
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    return False
