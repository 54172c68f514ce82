"""What an unfinished run keeps beside its output: metrics, its last checkpoint, and the weights to choose from."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_mod.checkpoint.atomic import atomic, remove_partials, replace_file, sync
from hf_mod.checkpoint.stored import read_tensors
from hf_mod.checkpoint.writing import shards
from hf_mod.model.errors import MoDError

STATE_VERSION = 2
METADATA, REQUEST, LOCK = "state.json", "request.json", "lock"
LOCK_SECONDS = 1.0
_HEADER_KEY = "facts"  # of the metadata in a safetensors file. Saved runs have it under this name.


class ResumeError(MoDError):
    """The saved run cannot go on as asked."""


class RunFolder:
    """OUT.training. A checkpoint in it is a folder `step-N`, which gets that name only once all of it is on disk."""

    def __init__(self, out: Path) -> None:
        self.out, self.path = out, out.with_name(f"{out.name}.training")
        self.metrics, self.logs = self.path / "metrics.jsonl", self.path / "logs"

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        found = (folder for folder in self.path.glob("step-*") if folder.name[5:].isdecimal())
        return sorted(found, key=lambda folder: int(folder.name[5:]))

    def is_foreign(self) -> bool:
        """Whether the name is taken by something that no run has made."""
        return (
            os.path.lexists(self.path)
            and not self.metrics.is_file()
            and (self.path.is_file() or any(self.path.iterdir()))
        )

    def _locked(self) -> AbstractContextManager[Any]:
        try:  # the wait is for this launch's other processes, which look at the same time
            return FileLock(self.path / LOCK).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise MoDError(
                f"Another run is at work in {self.path}. Wait for it, stop it, or choose another output."
            ) from None

    def check_idle(self) -> None:
        """A killed run's lock dies with it, so only a live one fails this."""
        if (self.path / LOCK).is_file():
            with self._locked():
                pass

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. If no checkpoint comes of the run, nothing is left."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.metrics.touch()
        lock = self._locked()
        try:
            with lock:
                remove_partials(self.path)
                if not self.checkpoints():
                    self._remove_weights()
                yield
        finally:
            if not self.checkpoints():
                self.remove()

    def is_written(self) -> bool:
        """Whether the output is this run's. A kill after it was written leaves both."""
        copy = self.out / self.metrics.name
        return self.metrics.is_file() and copy.is_file() and filecmp.cmp(self.metrics, copy, shallow=False)

    def note_request(self, chosen: dict[str, Any]) -> None:
        """For a run that is killed before its first checkpoint."""
        replace_file(self.path / REQUEST, json.dumps(chosen).encode())

    def request(self) -> dict[str, Any]:
        try:
            return json.loads((self.path / REQUEST).read_bytes())
        except (OSError, ValueError):
            raise MoDError(f"{self.path} holds nothing to resume. Leave out --resume to start again.") from None

    def save(self, step: int, metadata: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        earlier = self.checkpoints()
        with atomic(self.path / f"step-{step}") as partial:
            partial.mkdir()
            names: list[str] = []
            for number, shard in enumerate(shards(tensors)):
                if not all(tensor.isfinite().all() for tensor in shard.values()):
                    raise MoDError(f"The weights are not finite after step {step}. Try lower rates.")
                save_file(shard, partial / f"part-{number}.safetensors")
                names += shard
            metadata = {"version": STATE_VERSION, "step": step, "tensors": len(names), **metadata}
            (partial / METADATA).write_text(json.dumps(metadata, indent=2), "utf-8")
            sync(self.metrics)
        self._discard(earlier)

    def _discard(self, checkpoints: list[Path]) -> None:
        """Each loses its name first, so that a kill cannot leave half of a checkpoint."""
        discarded = self.path / "partial"
        shutil.rmtree(discarded, ignore_errors=True)
        for folder in checkpoints:
            shutil.rmtree(folder.rename(discarded))

    def metadata(self) -> dict[str, Any] | None:
        """That of the last checkpoint, if there is one."""
        if not self.checkpoints():
            return None
        try:
            metadata = json.loads((self.checkpoints()[-1] / METADATA).read_bytes())
            version = metadata["version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged() from error
        if version > STATE_VERSION:
            raise MoDError(f"{self.path} was saved by a later hf-mod, in version {version}. Upgrade hf-mod.")
        return metadata

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        count = 0
        try:
            for file in self.checkpoints()[-1].glob("*.safetensors"):
                for item in read_tensors(file):
                    count += 1
                    yield item
        except SafetensorError as error:
            raise self._damaged() from error
        if count != (self.metadata() or {}).get("tensors"):
            raise self._damaged()

    def _damaged(self) -> MoDError:
        return ResumeError(f"The checkpoint {self.checkpoints()[-1]} is damaged. Restore it, or remove {self.path}.")

    def keep(self, name: str, metadata: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Put weights aside, in place of any of that name."""
        on_cpu = {key: tensor.cpu().contiguous() for key, tensor in tensors}
        with atomic(self.path / f"{name}.safetensors") as partial:
            save_file(on_cpu, partial, {_HEADER_KEY: json.dumps(metadata)})

    def kept_metadata(self, name: str) -> dict[str, Any] | None:
        if not (file := self.path / f"{name}.safetensors").exists():
            return None
        try:
            with safe_open(file, "pt") as stored:
                return json.loads(stored.metadata()[_HEADER_KEY])
        except SafetensorError as error:
            raise ResumeError(f"{file} is damaged. Restore it, or remove it to go on without those weights.") from error

    def kept(self, name: str) -> Iterator[tuple[str, Tensor]]:
        return read_tensors(self.path / f"{name}.safetensors")

    def _remove_weights(self) -> None:
        self._discard(self.checkpoints())
        for file in self.path.glob("*.safetensors"):
            file.unlink()

    def remove(self) -> None:
        """The metrics go last: if this is cut short, they show the next run whose folder it is."""
        with suppress(OSError):
            self._remove_weights()
            shutil.rmtree(self.logs, ignore_errors=True)
            for file in sorted(self.path.iterdir(), key=lambda file: file == self.metrics):
                file.unlink()
        shutil.rmtree(self.path, ignore_errors=True)
