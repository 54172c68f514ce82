"""What `--data` names: files, folders, globs and Hub data sets."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_mod.model.errors import MoDError

from .decode import suffix
from .tally import Tally

Data = str | os.PathLike | Sequence[str | os.PathLike]

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
CSV_SUFFIXES = {".csv", ".tsv"}
DATA_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".parquet"} | JSON_SUFFIXES | CSV_SUFFIXES
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.(md|txt|rst))?|dataset_infos?\.json|desktop\.ini|__macosx|__pycache__|\..*|~\$.*",
    re.IGNORECASE,
)
_HUB_ID = re.compile(r"(\w[\w.-]*)/([\w.-]+)(:[^/\\]*)?")


@dataclass(frozen=True)
class Hub:
    name: str
    config: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        return f"hf:{self.name}:{self.config or ''}:{self.split or ''}".rstrip(":")


def parse_sources(data: Data) -> list[Path | Hub]:
    items = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not items or "" in items:
        raise MoDError("No data was named. Give --data a file, a folder or hf:NAME.")
    return [_parse(item) for item in items]


def describe_data(data: Data) -> str:
    """A description that is safe to publish: base names and Hub ids, without local paths."""
    sources = parse_sources(data)
    return ", ".join(str(each) if isinstance(each, Hub) else Path(os.path.abspath(each)).name for each in sources)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def find_files(path: Path, tally: Tally | None = None) -> list[Path]:
    """The files and `save_to_disk` folders that a path or a glob stands for, sorted."""
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _folder(path, tally)
    if os.path.exists(path):
        raise MoDError(f"{path} is a pipe or a device, which cannot be read twice. Save the text to a file.")
    # The folders that exist are literal, whatever brackets their names have.
    root = next(parent for parent in path.parents if os.path.isdir(parent))
    matches = [root / name for name in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]
    if not matches:
        problem = "matches no files" if re.search(r"[*?]", str(path)) else "does not exist"
        raise MoDError(f"{path} {problem}. Check the path, or write hf:NAME for a data set on the Hub.")
    found = (file for match in sorted(matches) for file in (_folder(match, tally) if match.is_dir() else [match]))
    return list(dict.fromkeys(found))


def _parse(item: str | os.PathLike) -> Path | Hub:
    if isinstance(item, str) and not os.path.exists(item):
        if "://" in item:
            raise MoDError(f"{item} is a URL. Download it first, or write hf:NAME for a data set on the Hub.")
        if item.startswith("hf:") or _is_hub_id(item):
            name, *rest = item.removeprefix("hf:").split(":", 2)
            # load_dataset would read a local folder of that name instead, with its own parsers.
            if not name or os.path.exists(name):
                raise MoDError(f"{item} names no Hub data set. Write hf:NAME[:CONFIG[:SPLIT]], or a path without hf:.")
            return Hub(name, *(part or None for part in rest))
    return Path(os.path.expanduser(item))


def _is_hub_id(text: str) -> bool:
    """`owner/name`, unless it is more likely a mistyped path: the owner is a folder here, or the name has a suffix."""
    match = _HUB_ID.fullmatch(text)
    return bool(match and not os.path.exists(match[1]) and not re.search(r"\.[A-Za-z]\w*$", match[2]))


def _folder(folder: Path, tally: Tally | None) -> list[Path]:
    try:
        files = list(_walk(folder))
    except OSError as error:
        raise MoDError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from error
    # Scripts and logs beside data are not data, but a folder of nothing else is a corpus of them.
    data = [file for file in files if suffix(file) in DATA_SUFFIXES or file.is_dir()] or files
    if tally is not None and len(data) < len(files):
        tally.skipped["files without a data suffix, which a glob would read"] += len(files) - len(data)
    return data


def _walk(folder: Path) -> Iterator[Path]:
    if is_saved_dataset(folder):
        yield folder
        return
    for path in sorted(folder.iterdir()):
        if _NOT_DATA.fullmatch(path.name):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():  # a link may lead in a circle
            yield from _walk(path)
