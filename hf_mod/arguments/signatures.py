"""A check of a public function's arguments against its annotations, so that a wrong one fails where it enters."""

import inspect
import os
import reprlib
from collections.abc import Callable, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from hf_mod.arguments.checks import NOT_IN_A_PATH, NOT_IN_TEXT, check_characters
from hf_mod.model.errors import MoDError

LARGEST = 10**18  # with room to spare in 64 bits

_P = ParamSpec("_P")
_R = TypeVar("_R")
_BUILT_IN = NoneType, int, float, complex, str, bytes, list, tuple, set, dict
_WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", os.PathLike: "a path"}


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Refuse a built-in value of the wrong type, a huge number and invalid Unicode. Other objects pass."""

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        hints = get_type_hints(function)
        for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
            _check(name, value, hints.get(name, Any))
        return function(*args, **kwargs)

    return run


def _check(name: str, value: Any, hint: Any) -> None:
    if hint is Any or not isinstance(value, _BUILT_IN):
        return
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = {get_origin(each) or each: get_args(each) for each in options}
    if isinstance(value, list | tuple | set) and Sequence in kinds:
        for each in value:
            _check(f"Each item of {name}", each, kinds[Sequence][0])
    elif type(value) is int and abs(value) > LARGEST:
        raise MoDError(f"{name} is out of range: a number may have up to 18 digits.")
    elif not _fits(value, kinds):
        wanted = [_WORDS[kind] for kind in kinds if kind in _WORDS] + list(map(repr, kinds.get(Literal, ())))
        raise MoDError(f"{name} must be {' or '.join(wanted)}, not {reprlib.repr(value)}.")
    elif isinstance(value, str):
        check_characters(name, value, NOT_IN_A_PATH if os.PathLike in kinds else NOT_IN_TEXT)


def _fits(value: Any, kinds: dict[Any, tuple[Any, ...]]) -> bool:
    if isinstance(value, bool):
        return bool in kinds
    if isinstance(value, int) and float in kinds:
        return True
    return value in kinds.get(Literal, ()) or any(kind in _BUILT_IN and isinstance(value, kind) for kind in kinds)
