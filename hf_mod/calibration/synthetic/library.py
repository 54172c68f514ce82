"""Python from the standard library."""

import sysconfig
from functools import cache
from pathlib import Path
from random import Random

from hf_mod.model.errors import MoDError

LEFT_OUT = {"test", "tests", "idle_test", "encodings"}  # the last is mostly tables


@cache
def source_files(letters: str = "[a-o]") -> dict[Path, int]:
    """The files of modules that start with these letters, and their sizes. The rest is kept for measuring."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = (init.parent for init in root.glob(f"{letters}*/__init__.py"))
    files = [*root.glob(f"{letters}*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    kept = sorted(file for file in files if not LEFT_OUT & set(file.relative_to(root).parts))
    if not kept:
        raise MoDError(f"This Python has no source in {root} to take code from. Give --data with --mix 0.")
    return {file: file.stat().st_size for file in kept}


def lines(rng: Random) -> list[str]:
    """A file from a random place on. Large files come up more often, but less than their size would have it."""
    sizes = source_files()
    (file,) = rng.choices(list(sizes), [size**0.5 for size in sizes.values()])
    text = file.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    return text[rng.randrange(max(1, len(text) - 40)) :]
