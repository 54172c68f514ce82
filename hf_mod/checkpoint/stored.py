"""Reading a checkpoint's tensors one at a time, without building its model."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from hf_mod.checkpoint.configs import read_config
from hf_mod.checkpoint.names import explained
from hf_mod.model.errors import MoDError

WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names


def stored_tensors(location: str) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a folder or Hub model, by its stored name. Experts come as the model holds them in memory."""
    with explained(location):
        yield from _with_fused_experts((pair for f in _weight_files(location) for pair in read_tensors(f)), location)


def _with_fused_experts(tensors: Iterable[tuple[str, Tensor]], location: str) -> Iterator[tuple[str, Tensor]]:
    """Files hold three matrices for each expert, and a model two stacks for each layer."""
    waiting: dict[str, dict[tuple[str, int], Tensor]] = {}
    count = 0
    for stored, tensor in tensors:
        name = stored.replace(".block_sparse_moe.", ".mlp.")
        if (match := ONE_EXPERT.fullmatch(name)) is None:
            yield name, tensor
            continue
        if not count:
            config = read_config(location)
            config = config.get("text_config", config)
            count = config.get("num_local_experts") or config.get("num_experts", -1)
        layer, expert, part = match.groups()
        held = waiting.setdefault(layer, {})
        held[PARTS.get(part, part), int(expert)] = tensor
        if len(held) == 3 * count and held.keys() == {(p, e) for p in PARTS.values() for e in range(count)}:
            gate, up, down = ([held.pop((part, expert)) for expert in range(count)] for part in PARTS.values())
            if len({matrix.shape for matrix in (*gate, *up, *(each.T for each in down))}) == 1:  # or else it is missed
                pairs = torch.stack(list(chain(*zip(gate, up, strict=True))))
                yield f"{layer}.gate_up_proj", pairs.view(count, -1, pairs.shape[-1])
                yield f"{layer}.down_proj", torch.stack(down)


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


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()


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
