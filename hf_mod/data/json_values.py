"""JSON text to values."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hf_mod.model.errors import MoDError

from . import limits

_GAP = re.compile(r"[\s\ufeff]*")  # joined files leave a BOM between their values
_DECODER = json.JSONDecoder(strict=False)  # allows raw tabs inside strings


def json_values(text: str, where: str, *, whole_file: bool = False) -> Iterator[Any]:
    """Every value in the text."""
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            place = f"column {error.colno}, before {found!r}" if text[error.pos :].strip() else "its end"
            raise MoDError(
                f"{where}{f', line {error.lineno}' * whole_file} is not valid JSON ({error.msg.removesuffix(' at')} "
                f"at {place}). Fix it: JSON has no comments, code fences or trailing commas."
            ) from error
        except ValueError as error:
            raise MoDError(f"{where} has a number with too many digits. Put it in double quotes.") from error
        except RecursionError as error:
            raise limits.too_deep(where) from error
        yield value


def embedded(cell: Any, where: str) -> Any:
    """The value of JSON that is held in a string, as CSV and OpenAI's files have it. Other cells stay as they are."""
    if not isinstance(cell, str):
        return cell
    values = list(json_values(cell, where))
    value = values[0] if len(values) == 1 else values
    limits.check_depth(value, where)
    return value
