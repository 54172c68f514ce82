"""What a checkpoint takes over from the model that it was made from: licence, language, card and pictures."""

import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HTTPError, RemoteEntryNotFoundError

from hf_mod.checkpoint.names import HUB_ID, Name
from hf_mod.model_cards.edits import split_card
from hf_mod.terminal.progress import note

CARD = "README.md"
LICENCES = (*(name + end for name in ("LICENSE", "LICENCE", "NOTICE") for end in ("", ".txt", ".md")), "USE_POLICY.md")
_CARRIED = "license", "license_name", "license_link", "language"
_PICTURE = re.compile(r"""(?:["'<(]|\]:\s+)([^"'<>():\\\n]+?\.(?:png|jpe?g|gif|svg|webp))""", re.IGNORECASE)


class Parent:
    """A model's folder or Hub id. Once the Hub fails to answer, only the files that are cached are used."""

    def __init__(self, name: Name, token: str | bool | None = None, revision: str | None = None) -> None:
        self.name, self._cached_only = str(name), False
        self.access: dict[str, Any] = {"token": token, "revision": revision}
        self.is_local = os.path.exists(name) or not HUB_ID.fullmatch(self.name)

    def file(self, name: str, download: bool = True) -> Path | None:
        if self.is_local:
            return path if self.name and os.path.isfile(path := Path(self.name, name)) else None
        asking = download and not self._cached_only
        try:
            return Path(hf_hub_download(self.name, name, local_files_only=not asking, **self.access))
        except RemoteEntryNotFoundError:
            return None
        except (HTTPError, OSError, ValueError, RuntimeError) as error:  # the last is from Xet storage
            # A mirror answers a plain 404 for a missing file, which the client reports as a failed connection.
            absent = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
            if asking and not absent:
                note(f"Could not fetch {name} of {self.name}. Check that the card and the licence files are complete.")
                self._cached_only = True
            return None

    def metadata(self) -> dict[str, Any]:
        """What the card of a conversion of this dense model takes over."""
        theirs = split_card(read_card(self.file(CARD)))[0]
        carried = {key: theirs[key] for key in _CARRIED if isinstance(theirs.get(key), str | list)}
        return carried if self.is_local or not self.file("config.json") else {"base_model": self.name, **carried}

    def copy_licences(self, folder: Path) -> None:
        self._copy(LICENCES, folder)

    def copy_card(self, folder: Path) -> None:
        """The card of a routed model, with the files that belong to it."""
        self._copy([CARD, *pictures(read_card(self.file(CARD))), *LICENCES], folder)

    def _copy(self, names: Any, folder: Path) -> None:
        for name in names:
            if not (folder / name).exists() and (file := self.file(name)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / name)


def read_card(file: Path | None) -> str:
    return file.read_text("utf-8-sig", "replace") if file and file.is_file() else ""


def pictures(card: str) -> list[str]:
    """The pictures inside its own folder that a card names."""
    paths = (PurePosixPath(unquote(name)) for name in _PICTURE.findall(card))
    return sorted({str(path) for path in paths if not path.is_absolute() and ".." not in path.parts})
