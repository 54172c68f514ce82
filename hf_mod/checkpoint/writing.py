"""Writing a routed checkpoint a shard at a time, and reading each shard back to prove the copy exact."""

import copy
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from hf_mod.checkpoint.finite import check_finite
from hf_mod.checkpoint.stored import INDEX, SINGLE, digest, read_tensors
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM

SHARD_BYTES = 400_000_000


def routing_state(model: MoDForCausalLM, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """The tensors that conversion adds: in float32, but for the estimator, which is in the checkpoint's dtype."""
    parts = model.model.routing_modules().items()
    state = (item for name, part in parts for item in part.state_dict(prefix=f"model.{name}.").items())
    large = dtype or model.dtype
    return {name: tensor.to("cpu", large if ".estimator." in name else torch.float32) for name, tensor in state}


def _fingerprint(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, digest(tensor)


def shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor.detach().cpu().contiguous()
    yield shard


def write_checkpoint(
    folder: Path,
    backbone: Iterable[tuple[str, Tensor]],
    routing: dict[str, Tensor],
    config: MoDConfig,
    generation: GenerationConfig,
    dtype: torch.dtype | None = None,
) -> int:
    """Write weights, configs and model code. Returns how many tensors were read back and found identical.

    The checkpoint loads in `dtype`, or else in the one that most of the backbone has.
    """
    files: dict[Path, list[str]] = {}
    sizes: Counter[torch.dtype] = Counter()
    for shard in shards(chain(backbone, routing.items())):
        for name, tensor in shard.items():
            check_finite("the result", name, tensor)
        file = folder / f"part-{len(files)}.safetensors"
        save_file(shard, file, metadata={"format": "pt"})
        files[file] = list(shard)
        for name in shard.keys() - routing.keys():
            sizes[shard[name].dtype] += shard[name].nbytes
        if {name: _fingerprint(t) for name, t in read_tensors(file)} != {n: _fingerprint(t) for n, t in shard.items()}:
            raise MoDError("The weights that were written differ from the source's. Check the disk, and try again.")

    weight_map: dict[str, str] = {}
    for number, (file, names) in enumerate(files.items(), 1):
        final = SINGLE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        file.rename(folder / final)
        weight_map |= dict.fromkeys(names, final)
    if len(files) > 1:
        total = sizes.total() + sum(tensor.nbytes for tensor in routing.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))

    config = copy.deepcopy(config)
    config.dtype = config.text_config.dtype = dtype or sizes.most_common(1)[0][0]
    config.architectures = [MoDForCausalLM.__name__]
    config.save_pretrained(folder)
    for name in set(weight_map.values()):  # safetensors writes for the owner alone, whatever the umask
        shutil.copymode(folder / "config.json", folder / name)
    custom_object_save(MoDForCausalLM.__new__(MoDForCausalLM), folder)
    # Not `save_pretrained`, which refuses the harmless contradictions that many published generation configs have.
    generation.to_json_file(folder / "generation_config.json")
    return len(weight_map) - len(routing)
