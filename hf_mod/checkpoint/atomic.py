"""The one way in which files and folders are written: whole or not at all, also across a power cut."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from hf_mod.model.errors import MoDError

_MARK = "?" * 8
_NAME_BYTES = 200  # of the target's name that others are built on. File systems allow 255 in all.


@contextmanager
def atomic(target: Path, replace: bool = True) -> Iterator[Path]:
    """A hidden sibling of `target`, at which to make a file or a folder. On success it is synced to disk and becomes
    `target`, and on any failure it is removed.

    A link at `target` is replaced, and never written through: a folder in the Hub's cache is made of links. Unless it
    is to `replace` it, a `target` that has appeared in the meantime is left alone, and the result gets another name.
    """
    mark = secrets.token_hex(len(_MARK) // 2)
    partial = target.with_name(partial_prefix(target) + mark)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if not replace and os.path.lexists(target):
            kept = partial.rename(target.with_name(f"{_shortened(target.stem)}-{mark}{target.suffix}"))
            raise MoDError(f"Something else created {target} in the meantime. The finished result is in {kept}.")
        partial.replace(target)
    finally:
        _remove(partial)
    sync(target.absolute().parent)


def replace_file(file: Path, content: bytes) -> None:
    with atomic(file) as partial:
        partial.write_bytes(content)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    with suppress(OSError) if path.is_dir() else nullcontext():  # Windows and some network disks cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def partial_prefix(target: Path) -> str:
    return f".{_shortened(target.name)}.partial-"


def partials_in(folder: Path) -> list[Path]:
    """What is being written there, or was when its process was killed."""
    return sorted(folder.glob(f".*.partial-{_MARK}"))


def remove_partials(folder: Path) -> None:
    """For a folder that no other process writes to."""
    for partial in partials_in(folder):
        _remove(partial)


def _shortened(name: str) -> str:
    return os.fsencode(name)[:_NAME_BYTES].decode(errors="ignore")


def _remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
