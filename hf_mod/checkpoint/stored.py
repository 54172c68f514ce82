"""Reading a checkpoint's tensors one at a time, without building its model."""

import hashlib
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from hf_mod.checkpoint.names import Name, explained, read_json
from hf_mod.model.errors import MoDError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = SINGLE, "pytorch_model.bin"
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names
# Causal masks and RoPE's frequencies, which old checkpoints hold and Transformers computes anew.
CONSTANT = re.compile(r"(\battn\.(masked_)?bias|\brotary_emb\.inv_freq)$")
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

Find = Callable[[str], Name | None]  # gives the path of one of a checkpoint's files, or None


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None unless it is a float of 16 bits or more
    read: Callable[[], Tensor]

    @classmethod
    def like(cls, tensor: Tensor, read: Callable[[], Tensor]) -> "Stored":
        return cls(tuple(tensor.shape), tensor.dtype if tensor.dtype in _FLOATS.values() else None, read)


def stored_tensors(location: str) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a folder or Hub model, by its stored name. Experts come as the model holds them in memory."""
    with explained(location):
        find = partial(cached_file, location, _raise_exceptions_for_missing_entries=False)
        for name, stored in open_weights(fetch_weights(location, find)).items():
            yield name, stored.read()


def fetch_weights(label: Name, find: Find, singles: tuple[str, ...] = WEIGHT_FILES) -> list[Path]:
    """The files that Transformers would load the weights from."""
    for single in singles:
        found = {name: find(name) for name in weight_files(find, single)}
        if all(found.values()):
            return [Path(file) for file in found.values() if file]
        if single not in found:
            raise MoDError(f"{label} lacks {next(n for n, file in found.items() if not file)}, which its index lists.")
    raise MoDError(f"{label} has no weights: there is no {' or '.join(singles)}.")


def open_weights(files: list[Path], mapped: bool = False) -> dict[str, Stored]:
    """The tensors of a checkpoint's files, with experts as the model holds them.

    A tensor is read into memory of its own, or if `mapped` is a view of its file. The files stay open while any of the
    result is held.
    """
    unpickle, tensors = lru_cache(1)(_unpickle), dict[str, Stored]()
    for file in files:
        with explained(file):
            own = _open_safetensors(file, mapped) if file.suffix == ".safetensors" else _open_pickle(file, unpickle)
        if twice := own.keys() & tensors.keys():
            raise MoDError(f"{min(twice)} is stored twice, in {file} and in an earlier shard. Keep the right one.")
        tensors |= own
    return _with_fused_experts(tensors)


def _open_safetensors(file: Path, mapped: bool) -> dict[str, Stored]:
    weights = safe_open(file, "pt", backend="mmap" if mapped else "pread")
    headers = {name: weights.get_slice(name) for name in weights.keys()}  # noqa: SIM118 (it is not a dict)
    return {
        name: Stored(tuple(header.get_shape()), _FLOATS.get(header.get_dtype()), partial(weights.get_tensor, name))
        for name, header in headers.items()
    }


def _open_pickle(file: Path, unpickle: Callable[[Path], dict[str, Tensor]]) -> dict[str, Stored]:
    def read(name: str) -> Tensor:
        return unpickle(file)[name].clone()  # two names can share their memory, which safetensors refuses

    return {name: Stored.like(tensor, partial(read, name)) for name, tensor in unpickle(file).items()}


def _unpickle(file: Path) -> dict[str, Tensor]:
    content: Any = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise MoDError(f"{file} holds more than a model's tensors. Save the model's state_dict() alone.")
    return content


def _with_fused_experts(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Files hold three matrices for each expert, and a model two stacks for each layer."""
    result: dict[str, Stored] = {}
    layers: dict[str, dict[tuple[str, int], Stored]] = defaultdict(dict)
    for stored_name, stored in tensors.items():
        name = stored_name.replace(".block_sparse_moe.", ".mlp.")
        if match := ONE_EXPERT.fullmatch(name):
            layers[match[1]][PARTS.get(match[3], match[3]), int(match[2])] = stored
        else:
            result[name] = stored
    for layer, held in layers.items():
        experts = range(len(held) // 3)
        if held.keys() != {(part, expert) for part in PARTS.values() for expert in experts}:
            raise MoDError(f"A matrix of {layer} is missing from the weights.")
        inputs = [held[part, expert] for expert in experts for part in ("gate_proj", "up_proj")]
        outputs = [held["down_proj", expert] for expert in experts]
        if len({matrix.shape for matrix in inputs} | {matrix.shape[::-1] for matrix in outputs}) > 1:
            raise MoDError(f"The matrices of {layer} differ in shape.")
        result[f"{layer}.gate_up_proj"] = _stacked(inputs, len(experts))
        result[f"{layer}.down_proj"] = _stacked(outputs, len(experts))
    return result


def _stacked(matrices: list[Stored], experts: int) -> Stored:
    rows, columns = matrices[0].shape
    shape = experts, rows * len(matrices) // experts, columns
    return Stored(shape, matrices[0].dtype, lambda: torch.stack([matrix.read() for matrix in matrices]).view(shape))


def weight_files(find: Find, single: str = SINGLE) -> list[str]:
    """The names of the shards that a checkpoint's index lists, or else `single`, which may be missing.

    As in Transformers, `single` wins over an index.
    """
    index = None if find(single) else find(f"{single}.index.json")
    shards = read_json(Path(index)).get("weight_map", {}) if index else {}
    return sorted(set(shards.values())) or [single]


def in_folder(folder: Path) -> Callable[[str], Path | None]:
    return lambda name: folder / name if (folder / name).is_file() else None


def abridged(names: Iterable[str], most: int = 6) -> str:
    """Names of tensors or files for a message. Those of one layer, tower or folder count as one."""
    groups = sorted({re.sub(r"(\.\d+\.|_tower\.|_projector\.|/).*", r"\1*", name) for name in names})
    return ", ".join(groups[:most]) + (f" and {len(groups) - most} more" if len(groups) > most else "")


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors of one safetensors file."""
    for name, stored in _open_safetensors(file, mapped=False).items():
        yield name, stored.read()
