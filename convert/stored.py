"""Reading a checkpoint's tensors one at a time, without building its model."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from hf_mod.errors import MoDError
from hf_mod.loading import explained

WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


def stored_tensors(location: str) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a folder or Hub model, by its stored name."""
    with explained(location):
        for file in _weight_files(location):
            yield from read_tensors(file)


def _weight_files(location: str) -> list[Path]:
    def fetch(name: str) -> str | None:
        return cached_file(location, name, _raise_exceptions_for_missing_entries=False)

    for name in WEIGHT_FILES:
        if single := fetch(name):
            return [Path(single)]
        if index := fetch(f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
            return [Path(cached_file(location, shard)) for shard in shards]
    raise MoDError(f"{location} has no weights: neither {' nor '.join(WEIGHT_FILES)}.")


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    if file.suffix != ".safetensors":
        try:
            yield from torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)).items()
        except (RuntimeError, EOFError) as error:
            raise MoDError(f"{file.name} is damaged: {str(error).partition('.')[0]}.") from error
        return
    with safe_open(file, "pt") as weights:
        names = weights.keys()
    for name in names:
        with safe_open(file, "pt") as weights:  # a mapping of its own, whose pages go when the tensor does
            yield name, weights.get_tensor(name)
