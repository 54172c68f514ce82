"""Writing a routed checkpoint from its source's stored tensors, a shard at a time, and proving the copy exact."""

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
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from hf_mod.convert.source import Source
from hf_mod.convert.stored import digest, read_tensors
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import progress

SHARD_BYTES = 400_000_000
BACKBONE = "model.backbone."


def routing_state(model: MoDForCausalLM) -> dict[str, Tensor]:
    """The tensors that conversion adds."""
    decoder = model.model
    state = decoder.routes.state_dict(prefix="model.routes.") | decoder.budget_table.state_dict(
        prefix="model.budget_table."
    )
    return {name: tensor.float().cpu() for name, tensor in state.items()}


def fresh_routing_state(config: MoDConfig) -> dict[str, Tensor]:
    with torch.device("meta"):
        model = MoDForCausalLM(copy.deepcopy(config))
    for routing in (model.model.routes, model.model.budget_table):
        routing.to_empty(device="cpu").apply(model._init_weights)
    return routing_state(model)


def _fingerprint(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, digest(tensor)


def backbone_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    """The source's weights under their new names. Stored masks and tied copies are left out."""
    with torch.device("meta"):
        dense = AutoModelForCausalLM.from_config(copy.deepcopy(source.config), trust_remote_code=False)
    wanted = {BACKBONE + name: tensor.shape for name, tensor in dense.base_model.state_dict().items()}
    head = dense.get_output_embeddings().weight
    embedding = next(n for n, p in dense.base_model.named_parameters() if p is dense.get_input_embeddings().weight)
    tied_head = None
    if not source.config.tie_word_embeddings:
        wanted["lm_head.weight"] = head.shape
    with progress("Writing weights", len(wanted)) as advance:
        for stored, tensor in source.tensors():
            name = (
                stored if stored == "lm_head.weight" else BACKBONE + stored.removeprefix(f"{dense.base_model_prefix}.")
            )
            if name in wanted and wanted[name] == tensor.shape:
                del wanted[name]
                yield name, tensor
                advance()
            elif name == "lm_head.weight":
                tied_head = tensor
        if (
            tied_head is not None and wanted.get(BACKBONE + embedding) == tied_head.shape
        ):  # stored under the head's name
            del wanted[BACKBONE + embedding]
            yield BACKBONE + embedding, tied_head
            advance()
    if wanted:
        name = min(wanted).removeprefix(BACKBONE)
        raise MoDError(f"The source's weights do not fit its config: {name} is missing or has another shape.")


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
) -> int:
    """Write weights, configs and model code. Returns how many tensors were read back and found identical."""
    files: dict[Path, list[str]] = {}
    sizes: Counter[torch.dtype] = Counter()
    for shard in shards(chain(backbone, routing.items())):
        file = folder / f"part-{len(files)}.safetensors"
        save_file(shard, file, metadata={"format": "pt"})
        files[file] = list(shard)
        for name in shard.keys() - routing.keys():
            sizes[shard[name].dtype] += shard[name].nbytes
        if {name: _fingerprint(t) for name, t in read_tensors(file)} != {n: _fingerprint(t) for n, t in shard.items()}:
            raise MoDError("The weights that were written differ from the source's. Check the disk, and try again.")

    weight_map: dict[str, str] = {}
    for number, (file, names) in enumerate(files.items(), 1):
        final = "model.safetensors" if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        file.rename(folder / final)
        weight_map |= dict.fromkeys(names, final)
    if len(files) > 1:
        total = sizes.total() + sum(tensor.nbytes for tensor in routing.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    config = copy.deepcopy(config)
    config.dtype = config.text_config.dtype = sizes.most_common(1)[0][0]
    config.architectures = [MoDForCausalLM.__name__]
    config.save_pretrained(folder)
    for name in set(weight_map.values()):  # safetensors writes for the owner alone, whatever the umask
        shutil.copymode(folder / "config.json", folder / name)
    custom_object_save(MoDForCausalLM.__new__(MoDForCausalLM), folder)
    # Not `save_pretrained`, which refuses the harmless contradictions that many published generation configs have.
    generation.to_json_file(folder / "generation_config.json")
    return len(weight_map) - len(routing)
