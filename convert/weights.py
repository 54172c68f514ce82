"""The tensors of a new checkpoint: the source's under their new names, and fresh routers."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from hf_mod.checkpoint.writing import routing_state
from hf_mod.convert.source import Source
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import progress

BACKBONE = "model.backbone."


def fresh_routing_state(config: MoDConfig) -> dict[str, Tensor]:
    with torch.device("meta"):
        model = MoDForCausalLM(copy.deepcopy(config))
    for routing in (model.model.routes, model.model.budget_table):
        routing.to_empty(device="cpu").apply(model._init_weights)
    return routing_state(model)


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
