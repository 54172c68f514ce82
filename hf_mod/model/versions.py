"""A checkpoint's code comes without a list of requirements, so importing this checks them.

On some older releases of Transformers the code would run, and give wrong results in beam search.
"""

import re

import torch
import transformers

from .errors import MoDError

LOWEST = {"transformers": "5.24", "torch": "2.10"}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def check_versions() -> None:
    for library in (transformers, torch):
        name, found = library.__name__, library.__version__
        if _release(found) < _release(lowest := LOWEST[name]):
            raise MoDError(
                f'This model needs {name} {lowest} or later, not {found}. Run: pip install "{name}>={lowest}"'
            )


check_versions()
