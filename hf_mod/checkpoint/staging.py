"""Output folders that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_mod.model.errors import MoDError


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
    """A hidden sibling of `out` to write into. It becomes `out` on success, and is removed on any failure."""
    check_free(out)
    created = [parent for parent in out.absolute().parents if not parent.exists()]
    folder = out.with_name(f".{out.name}.partial-{secrets.token_hex(4)}")
    try:
        folder.mkdir(parents=True)
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        for parent in created:
            with suppress(OSError):
                parent.rmdir()
        raise
    if os.path.lexists(out):
        raise MoDError(f"Something else created {out} in the meantime. The finished result is in {folder}.")
    folder.rename(out)
