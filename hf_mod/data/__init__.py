"""Text from files, folders and Hub data sets, as windows of token ids."""

from .documents import check_data
from .encode import load_tokens
from .sources import Data, describe_data
from .tokens import Tokens, Windows

__all__ = ["Data", "Tokens", "Windows", "check_data", "describe_data", "load_tokens"]
