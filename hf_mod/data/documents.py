"""The documents of all sources, in order."""

from collections.abc import Iterator

from hf_mod.errors import MoDError

from .pieces import Piece, cut
from .sources import Data, paths


def read_documents(data: Data, column: str | None) -> Iterator[Piece]:
    for path in paths(data):
        if not path.is_file():
            raise MoDError(f"{path} does not exist. Check the path.")
        with path.open(encoding="utf-8-sig") as stream:
            yield from cut(stream)


def check_data(data: Data, *, column: str | None = None) -> None:
    if next(read_documents(data, column), None) is None:
        raise MoDError("The data has no text.")
