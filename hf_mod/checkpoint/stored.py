"""Reading a checkpoint's tensors one at a time, without building its model."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from hf_mod.checkpoint.configs import read_config
from hf_mod.checkpoint.names import Name, explained
from hf_mod.model.errors import MoDError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = SINGLE, "pytorch_model.bin"
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names


def stored_tensors(location: str) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a folder or Hub model, by its stored name. Experts come as the model holds them in memory."""
    with explained(location):
        yield from _with_fused_experts((pair for f in _fetch_weights(location) for pair in read_tensors(f)), location)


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


def weight_files(find: Callable[[str], Name | None], single: str = SINGLE) -> list[str]:
    """The names of the shards that a checkpoint's index lists, or else `single`, which may be missing.

    `find` gives the path of one of the checkpoint's files, or None. As in Transformers, `single` wins over an index.
    """
    index = None if find(single) else find(f"{single}.index.json")
    shards = json.loads(Path(index).read_bytes()).get("weight_map", {}) if index else {}
    return sorted(set(shards.values())) or [single]


def in_folder(folder: Path) -> Callable[[str], Path | None]:
    """A `find` for `weight_files`."""
    return lambda name: folder / name if (folder / name).is_file() else None


def _fetch_weights(location: str) -> list[Path]:
    find = partial(cached_file, location, _raise_exceptions_for_missing_entries=False)
    for single in WEIGHT_FILES:
        if (names := weight_files(find, single)) != [single] or find(single):
            return [Path(cached_file(location, name)) for name in names]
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
