"""Where calibration keeps its tensors, and how far it has come, so that an interrupted one goes on from there."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_mod.checkpoint.atomic import atomic, partials_in, remove_partials
from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import note, progress

T = TypeVar("T")

SAVE_EVERY = 30  # seconds
_OWNER = "owner"
_HEADER_KEY = "facts"  # of the metadata in a safetensors file. Interrupted calibrations have it under this name.


class Workspace:
    """Named sets of tensors, each in a file that is there whole or not at all."""

    def __init__(self, folder: Path, resumable: bool = False) -> None:
        self.folder, self.resumable = folder, resumable
        self.worth_keeping = False  # whether so much is done that starting again would be a loss
        self._progress_saved = time.monotonic()

    def __contains__(self, key: str) -> bool:
        return self._file(key).exists()

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def save(self, key: str, tensors: Mapping[str, Tensor], metadata: Any = None) -> None:
        """Only what an interrupted calibration can go on from has to wait for the disk."""
        contiguous, file = {name: tensor.contiguous() for name, tensor in tensors.items()}, self._file(key)
        try:
            with atomic(file) if self.resumable else nullcontext(file) as partial:
                save_file(contiguous, partial, {_HEADER_KEY: json.dumps(metadata)})
        except SafetensorError as error:
            raise OSError(f"Calibration could not write to {self.folder}: {error}") from error

    def keep_only(self, *keys: str) -> None:
        """Free the disk that all else takes."""
        for file in set(self.folder.glob("*.safetensors")) - set(map(self._file, (_OWNER, *keys))):
            file.unlink()

    def load(self, key: str, device: torch.device | str = "cpu") -> tuple[dict[str, Tensor], Any]:
        try:
            with safe_open(self._file(key), "pt") as file:
                names, metadata = file.keys(), json.loads(file.metadata()[_HEADER_KEY])
                return {name: file.get_tensor(name).to(device, copy=True) for name in names}, metadata
        except (SafetensorError, FileNotFoundError) as error:
            raise MoDError(f"{self._file(key)} is damaged. Run the same command again to start afresh.") from error

    def claim(self, owner: Any) -> None:
        """Keep what is here only if it was left by the same work, which `owner` describes."""
        if _OWNER in self:
            if self.load(_OWNER)[1] == json.loads(json.dumps(owner)):
                self.worth_keeping = True
                note(f"Going on from the interrupted calibration in {self.folder}.")
                return
            note(f"{self.folder} was left by a calibration with other settings, so this one starts afresh.")
            self.keep_only()
        self.save(_OWNER, {}, owner)

    def steps(self, key: str, description: str, items: Sequence[T], state: Mapping[str, Tensor]) -> Iterator[T]:
        """The items that are still to do. `state` has all that one leaves for the next, and is restored in place."""
        start = 0
        if key in self:
            saved, start = self.load(key)
            for name, tensor in state.items():
                tensor.copy_(saved.pop(name))
        with progress(description, len(items), start < len(items), start) as advance:
            for done, item in enumerate(items[start:], start + 1):
                yield item
                due = time.monotonic() - self._progress_saved >= SAVE_EVERY
                if self.resumable and (due or done == len(items)):
                    self.save(key, state, done)
                    if due:
                        self.worth_keeping, self._progress_saved = True, time.monotonic()
                advance()


@contextmanager
def temporary(parent: Path | None) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(dir=parent, prefix="calibration-") as folder:
        yield Workspace(Path(folder))


def folder_beside(out: Path) -> Path:
    return out.with_name(f"{out.name}.calibration")


@contextmanager
def beside(out: Path) -> Iterator[Workspace]:
    """For the conversion that is staging `out`. It outlasts an interruption if it holds work that is worth keeping."""
    work, keep = Workspace(folder_beside(out), resumable=True), False
    folder = work.folder
    unused = folder.is_dir() and set(folder.iterdir()) <= set(partials_in(folder))
    if os.path.lexists(folder) and _OWNER not in work and not unused:
        raise MoDError(f"{folder} is in the way: conversion keeps its progress there. Move it, or choose another name.")
    folder.mkdir(exist_ok=True)
    remove_partials(folder)
    try:
        yield work
    except BaseException as error:
        if keep := work.worth_keeping and not isinstance(error, MoDError):
            note(f"The calibration so far is in {folder}. Run the same command to go on, or remove that folder.")
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
