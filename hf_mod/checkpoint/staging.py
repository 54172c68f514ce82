"""A command's new output folder: that its name is free, and that one run at a time writes it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from hf_mod.checkpoint.atomic import atomic, partial_prefix, partials_in, sync
from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import note

_LOCK = ".writing.lock"  # the system releases it however its process ends


def check_free(out: Path) -> None:
    if os.path.lexists(out):
        raise MoDError(f"{out} already exists. Choose another output folder, or remove this one first.")
    parent = next(parent for parent in out.absolute().parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise MoDError(f"Cannot create {out}: {parent} is not a folder that you can write to.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden sibling of `out` to write into. It becomes `out` on success, and is removed on any failure.

    A killed process cannot remove its own, so the next one that writes `out` does.
    """
    check_free(out)
    created = [parent for parent in out.absolute().parents if not parent.exists()]
    _clear_leftovers(out)
    try:
        with atomic(out, replace=False) as folder:
            folder.mkdir(parents=True)
            with FileLock(folder / _LOCK):
                yield folder
            (folder / _LOCK).unlink(missing_ok=True)
    except BaseException:
        for parent in created:
            with suppress(OSError):
                parent.rmdir()
        raise
    for parent in created:
        sync(parent.parent)


def _clear_leftovers(out: Path) -> None:
    """Those of other outputs are only named: on a shared disk, another machine's lock may not show here."""
    for folder in partials_in(out.parent):
        if folder.is_symlink() or not folder.is_dir():
            continue
        own, has_lock = folder.name.startswith(partial_prefix(out)), os.path.exists(folder / _LOCK)
        if has_lock and _is_held(folder / _LOCK):
            if own:
                raise MoDError(f"Another run is writing {out}. Wait for it, or choose another output folder.")
        elif own and has_lock:
            shutil.rmtree(folder)
            note(f"Removed {folder}, which a killed run left behind.")
        else:
            note(f"{folder} looks like the remains of a killed run. If no run is writing it, remove it.")


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            pass
        lock.touch()  # releasing may remove it
    except OSError:  # a timeout is one, and so is another user's folder
        return True
    return False
