"""The source's weights, under the names that they have in a routed checkpoint."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from hf_mod.convert.source import Source
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import progress

BACKBONE, HEAD = "model.backbone.", "lm_head.weight"


def backbone_tensors(source: Source, config: MoDConfig) -> Iterator[tuple[str, Tensor]]:
    """Stored masks and tied copies are left out. A source that lacks a tensor of the routed model is refused."""
    with torch.device("meta"):
        model = MoDForCausalLM(copy.deepcopy(config))
    backbone = model.model.backbone
    wanted = {name: tensor.shape for name, tensor in backbone.state_dict(prefix=BACKBONE).items()}
    embedding = next(n for n, p in backbone.named_parameters() if p is backbone.get_input_embeddings().weight)
    tied_head = None
    if not source.config.tie_word_embeddings:
        wanted[HEAD] = model.lm_head.weight.shape
    with progress("Writing weights", len(wanted)) as advance:
        for stored, tensor in source.tensors():
            name = stored if stored == HEAD else BACKBONE + stored.removeprefix(f"{backbone.base_model_prefix}.")
            if name in wanted and wanted[name] == tensor.shape:
                del wanted[name]
                yield name, tensor
                advance()
            elif name == HEAD:
                tied_head = tensor
        # Some checkpoints store tied embeddings under the head's name alone.
        if tied_head is not None and wanted.get(BACKBONE + embedding) == tied_head.shape:
            del wanted[BACKBONE + embedding]
            yield BACKBONE + embedding, tied_head
            advance()
    if wanted:
        name = min(wanted).removeprefix(BACKBONE)
        raise MoDError(f"The source's weights do not fit its config: {name} is missing or has another shape.")
