"""What `--data` names."""

import os
from collections.abc import Sequence
from pathlib import Path

Data = str | os.PathLike | Sequence[str | os.PathLike]


def paths(data: Data) -> list[Path]:
    return [Path(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]


def describe_data(data: Data) -> str:
    return ", ".join(path.name for path in paths(data))
