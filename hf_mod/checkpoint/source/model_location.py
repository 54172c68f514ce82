"""Where a source's files are: a folder or a Hub repo, perhaps in a subfolder of it and at a revision."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import list_repo_files
from huggingface_hub.errors import HTTPError, RevisionNotFoundError
from transformers.utils import cached_file

from hf_mod.checkpoint.names import HUB_ID, Name, explained
from hf_mod.model.errors import MoDError


class ModelLocation:
    """It keeps track of the files that have been asked for, so that the others can be named."""

    def __init__(self, root: Name, subfolder: str | None = None, revision: str | None = None) -> None:
        self.root, self.revision, self.used = str(root), revision, set[str]()
        self.subfolder = "/".join(PurePosixPath(subfolder or "").parts)
        self.is_local = os.path.exists(root) or not HUB_ID.fullmatch(self.root)
        if self.is_local and revision is not None:
            raise MoDError(f"--source-revision is for a model on the Hub, which {root} is not.")
        if subfolder and (os.path.isabs(subfolder) or ".." in PurePosixPath(subfolder).parts):
            raise MoDError(f"--subfolder names a folder inside the source, which {subfolder} is not.")
        # What `from_pretrained` and its like are given: `name`, and `**access`.
        self.name = os.path.join(root, self.subfolder) if self.is_local and self.subfolder else self.root
        given = {} if self.is_local else {"subfolder": self.subfolder, "revision": revision}
        self.access: dict[str, Any] = {key: value for key, value in given.items() if value}

    @cached_property
    def files(self) -> set[str] | None:
        """None if the Hub does not answer. Then only what its cache holds can be had."""
        if self.is_local:
            return {file.relative_to(self.name).as_posix() for p in ("*", "*/*") for file in _files(self.name, p)}
        with suppress(HTTPError, OSError):
            try:
                names = list_repo_files(self.root, revision=self.revision)
            except RevisionNotFoundError:
                raise MoDError(f'{self.root} has no revision "{self.revision}".') from None
            inside = f"{self.subfolder}/" if self.subfolder else ""
            if not (names := [name.removeprefix(inside) for name in names if name.startswith(inside)]) and inside:
                raise MoDError(f"{self.root} has no subfolder {self.subfolder}.")
            return set(names)
        return None

    def find(self, name: str) -> Path | None:
        """The path of a file, which is downloaded if need be. None if there is no such file."""
        if self.is_local:
            path = Path(self.name, name)
            if path.is_symlink() and not path.exists():
                raise MoDError(f"{path} is a link to a file that is not there.")
            found = path if path.is_file() else None
        elif self.files is not None and name not in self.files:
            found = None
        else:
            lenient = {f"_raise_exceptions_for_{kind}": False for kind in ("missing_entries", "connection_errors")}
            with explained(self.root):
                found = cached_file(self.root, name, **self.access, **(lenient if self.files is None else {}))
        if found is None:
            return None
        self.used.add(name)
        return Path(found)

    def unused(self) -> set[str]:
        """Hidden files, such as git's, are no part of a model."""
        return {name for name in self.files or () if name not in self.used and not name.startswith(".")}


def _files(folder: str, pattern: str) -> list[Path]:
    return [path for path in Path(folder).glob(pattern) if os.path.isfile(path)]
