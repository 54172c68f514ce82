"""Text from files, folders and Hub data sets, as windows of token ids."""

from .documents import check_data
from .packing import Example, Packed
from .sources import Data, describe_data
from .store import TOKEN_LIMIT, load_tokens
from .tokens import Tokens, Windows

__all__ = [
    "TOKEN_LIMIT",
    "Data",
    "Example",
    "Packed",
    "Tokens",
    "Windows",
    "check_data",
    "describe_data",
    "load_tokens",
]
