"""Output folders that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import note

_LOCK = ".writing.lock"  # the system releases it however its process ends


def check_free(out: Path) -> None:
    if os.path.lexists(out):
        raise MoDError(f"{out} already exists. Choose another output folder, or remove this one first.")
    parent = next(parent for parent in out.absolute().parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise MoDError(f"Cannot create {out}: {parent} is not a folder that you can write to.")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden sibling of `out` to write into. It becomes `out` on success, and is removed on any failure.

    A killed process cannot remove its own, so the next one that writes `out` does.
    """
    check_free(out)
    created = [parent for parent in out.absolute().parents if not parent.exists()]
    _clear_leftovers(out)
    mark = secrets.token_hex(4)
    folder = out.with_name(f".{out.name}.partial-{mark}")
    try:
        folder.mkdir(parents=True)
        with FileLock(folder / _LOCK):
            yield folder
        (folder / _LOCK).unlink(missing_ok=True)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        for parent in created:
            with suppress(OSError):
                parent.rmdir()
        raise
    if os.path.lexists(out):
        kept = folder.rename(out.with_name(f"{out.name}-{mark}"))
        raise MoDError(f"Something else created {out} in the meantime. The finished result is in {kept}.")
    folder.rename(out)


def _clear_leftovers(out: Path) -> None:
    """Those of other outputs are only named: on a shared disk, another machine's lock may not show here."""
    for folder in sorted(out.parent.glob(".*.partial-????????")):
        if folder.is_symlink() or not folder.is_dir():
            continue
        own, has_lock = folder.name[:-8] == f".{out.name}.partial-", os.path.exists(folder / _LOCK)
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
