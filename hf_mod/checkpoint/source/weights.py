"""The source's tensors, each of them matched with its place in the model or named as left out."""

import copy
import re
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hf_mod.checkpoint.stored import CONSTANT, Stored
from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import track

BACKBONE, HEAD = "model.backbone.", "lm_head.weight"
# What compiling, DDP, FSDP and activation checkpointing put into names, and then the modules that hold a decoder.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_HOLDERS = re.compile(r"^((model|transformer|language_model)\.)+")


def short_name(name: str) -> str:
    """A tensor's name within the decoder, or `HEAD`."""
    return _HOLDERS.sub("", _WRAPPERS.sub("", name))


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The stock model, in float32 on the meta device."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        )


class Weights:
    """Matching reads no values, but for those of a head that the config calls tied.

    Attributes:
        found: The source's tensors that the model has a place for, by `short_name`.
        left_out: The stored names of the others.
        tied: Whether the head is the embedding. As in Transformers, a stored head that differs wins over the config.
        renamed: Whether Transformers would fail to find some of the tensors under their stored names.
    """

    def __init__(self, config: PreTrainedConfig, stored: dict[str, Stored], owner: str) -> None:
        model = empty_model(config)
        shapes = {short_name(name): tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self._prefix = f"{model.base_model_prefix}."
        self.embedding = next(n for n, p in model.base_model.named_parameters() if p is _embedding(model))
        self.found: dict[str, Stored] = {}
        self.left_out: list[str] = []
        self.renamed = False
        for stored_name, tensor in stored.items():
            name = short_name(stored_name)
            if name in self.found:
                raise MoDError(f"The weights of {owner} hold {name} twice, once as {stored_name}. Keep the right one.")
            if name in shapes:
                _check_fit(owner, stored_name, tensor, shapes[name])
                self.found[name] = tensor
                self.renamed |= stored_name not in (name, self.stock_name(name))
            elif not CONSTANT.search(name):
                self.left_out.append(stored_name)
        head, embedding = self.found.get(HEAD), self.found.get(self.embedding)
        self.tied = bool(config.tie_word_embeddings)
        if self.tied and head and embedding:
            self.tied = torch.equal(head.read(), embedding.read())
        elif self.tied and (either := head or embedding):
            self.found |= {HEAD: either, self.embedding: either}
        if missing := shapes.keys() - self.found.keys():
            raise MoDError(f"The weights of {owner} do not fit its config: {min(missing)} is missing.")

    def stock_name(self, name: str) -> str:
        return name if name == HEAD else self._prefix + name

    def kept(self) -> dict[str, Stored]:
        """What a checkpoint has to hold."""
        return {name: tensor for name, tensor in self.found.items() if name != HEAD or not self.tied}

    def routed(self) -> dict[str, Stored]:
        """The same, under the names that they have in a routed checkpoint."""
        return {name if name == HEAD else BACKBONE + name: tensor for name, tensor in self.kept().items()}

    def to_write(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in track(list(self.routed().items()), "Writing weights"):
            yield name, tensor.read()


def _embedding(model: PreTrainedModel) -> Tensor:
    return model.get_input_embeddings().weight


def _check_fit(owner: str, name: str, tensor: Stored, shape: tuple[int, ...]) -> None:
    if tensor.dtype is None:
        raise MoDError(f"{owner} is quantised: {name} is not a float of 16 bits or more. Convert the original weights.")
    if tensor.shape != shape:
        raise MoDError(
            f"The weights of {owner} do not fit its config: {name} is {list(tensor.shape)}, not {list(shape)}."
        )
