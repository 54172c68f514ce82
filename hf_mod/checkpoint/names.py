"""Models as users name them, by folder or Hub id, and the errors that a name can lead to."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from hf_mod.model.errors import MoDError

Name = str | os.PathLike[str]  # a folder or a Hub id
HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)  # as the client checks it
# PyTorch has an exception class only for an accelerator's memory. The rest are RuntimeErrors, told apart by wording.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|unable to|failed to) allocate|not enough memory|bad_alloc|calculation overflowed",
    re.IGNORECASE,
)


def public_name(name: Name) -> str:
    """A Hub id as it is, and a folder without its path."""
    return Path(name).resolve().name if os.path.exists(name) or os.path.isabs(name) else str(name)


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


@contextmanager
def explained(name: Name) -> Iterator[None]:
    """Turn the libraries' errors about a damaged or unreachable checkpoint into one line."""
    try:
        yield
    except MoDError:
        raise
    except UnpicklingError:
        raise MoDError(f"The weights of {name} are damaged, or hold code that is not safe to unpickle.") from None
    except Exception as error:  # what a wrong value in a file raises is anything from a KeyError to a bare Exception
        if out_of_memory(error):
            raise
        raise MoDError(f"Cannot load {name}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    """The first line, and the second if the first only announces it."""
    first, second, *_ = (*map(str.strip, str(error).strip().splitlines()), "", "")
    if isinstance(error, KeyError):
        return f"{first} is missing or unknown."
    return f"{first} {second}" if first.endswith(":") else first or type(error).__name__


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MoDError(f"{file} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise MoDError(f"{file} is damaged: it does not hold a JSON object.")
    return content
