"""Checks of the arguments that several commands take. Each is made once, where the argument enters.

`signatures.checked` applies the rule for text to all of a function's arguments.
"""

import os
import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import PurePath
from reprlib import repr as abridged_repr
from typing import Any

from hf_mod.model.errors import MoDError

Capacity = float | Sequence[float]  # for all routed layers, or for each
PACKINGS, LOSS_ON = ("apart", "joined"), ("answers", "all")
FEWEST_TOKENS = 32  # to calibrate or train on
LARGEST_COUNT = 10**15  # a float holds it exactly, and an int64 holds it times the size of a number
_PATH_BYTES, _NAME_BYTES = 4000, 255  # about what file systems allow
_OUT_BYTES = 240  # of an output's name, since folders such as OUT.calibration lie beside it
NOT_IN_TEXT = re.compile(r"[\ud800-\udfff]")
NOT_IN_A_PATH = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for a name's raw bytes
_NOT_IN_A_NAME = re.compile(r"[\0\ud800-\udfff]")


def check_count(name: str, value: Any, least: int = 1, most: int = LARGEST_COUNT) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise MoDError(f"{name} must be a whole number, not {abridged_repr(value)}.")
    if int(value) < least:
        raise MoDError(f"{name} must be at least {least}, not {abridged_repr(value)}.")
    if int(value) > most:
        raise MoDError(f"{name} must be at most {most:,}, not {abridged_repr(value)}.")


def check_seed(name: str, seed: Any) -> None:
    """PyTorch's range, less the last: a run also uses the seed after its own."""
    check_count(name, seed, -(2**63), 2**64 - 2)


def check_flag(name: str, value: Any) -> None:
    """Text such as "false" would count as true."""
    if value not in (True, False, None):
        raise MoDError(f"{name} must be True or False, not {abridged_repr(value)}.")


def check_characters(name: str, text: str, forbidden: re.Pattern[str] = NOT_IN_TEXT) -> None:
    if found := forbidden.search(text):
        fault = "holds a null character" if found[0] == "\0" else f"is not valid UTF-8: it has {found[0]!a}"
        raise MoDError(f"{name} {fault} at position {found.start() + 1}.")


def check_string(name: str, value: Any, optional: bool = False) -> None:
    if optional and value is None:
        return
    if not isinstance(value, str):
        raise MoDError(f"{name} must be text, not {abridged_repr(value)}.")
    check_characters(name, value, _NOT_IN_A_NAME)


def check_path(name: str, value: Any) -> None:
    """That a file could have this name. It need not be UTF-8."""
    if not isinstance(value, str | os.PathLike) or not isinstance(path := os.fspath(value), str):
        raise MoDError(f"{name} must be a name or a path, not {abridged_repr(value)}.")
    if not path:
        raise MoDError(f"{name} is empty.")
    check_characters(name, path, NOT_IN_A_PATH)
    parts = [os.fsencode(part) for part in PurePath(path).parts]
    if sum(len(part) + 1 for part in parts) > _PATH_BYTES or any(len(part) > _NAME_BYTES for part in parts):
        raise MoDError(f"{name} is too long for a file's name: {abridged_repr(path)}.")


def check_name(name: str, value: Any) -> None:
    """A model's folder or Hub id. The libraries that read and write its files take only UTF-8."""
    check_path(name, value)
    check_string(name, os.fspath(value))


def check_out(out: Any) -> None:
    check_name("OUT", out)
    if PurePath(out).name in ("", ".."):
        raise MoDError(f"OUT must end in the name of a new folder, which {out} does not.")
    if len(os.fsencode(PurePath(out).name)) > _OUT_BYTES:
        raise MoDError(f"The name of OUT is too long: it may have {_OUT_BYTES} bytes.")


def check_amount(budget: float | None, capacity: Capacity | None) -> None:
    if budget is not None and capacity is not None:
        raise MoDError("Give a budget or a capacity, not both: each decides the other.")
