"""Lists and objects in a CSV cell. Programs write them as JSON, pandas as Python does, and `datasets` as NumPy does."""

import ast
import json
import re
import warnings
from typing import Any

from . import limits

_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_NAMES = {"True": True, "False": False, "None": None, "nan": None}
# NumPy leaves out the commas, so `ast.literal_eval` would read ['a' 'b'] as ['ab'].
_TOKEN = re.compile(rf"({_STRING}|{_NUMBER}|{'|'.join(_NAMES)}|[][{{}}])|[\s,:]+|array\(|(?:dtype=[\w'<]+)?\)")


def literal(text: str) -> Any:
    """The list or dict that the text spells, or else the text."""
    if text.strip()[:1] + text.strip()[-1:] not in ("[]", "{}"):
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = _from_repr(text)
        except (ValueError, SyntaxError, TypeError, IndexError):
            return text
    return value if limits.is_shallow(value) else text


def _from_repr(text: str) -> Any:
    stack: list[list[Any]] = [[]]
    end = 0
    while end < len(text):
        if not (match := _TOKEN.match(text, end)):
            raise ValueError(text)
        token, end = match[1], match.end()
        if token in ("[", "{"):
            stack.append([])
        elif token in ("]", "}"):
            items = stack.pop()
            stack[-1].append(items if token == "]" else dict(zip(items[::2], items[1::2], strict=True)))
        elif token:
            with warnings.catch_warnings(action="error"):  # an unknown escape, as in LaTeX, is no repr
                stack[-1].append(_NAMES[token] if token in _NAMES else ast.literal_eval(token))
    ((value,),) = stack
    return value
