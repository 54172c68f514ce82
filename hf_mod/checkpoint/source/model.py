"""The dense model that is being converted: a folder, a Hub id, or a model in memory."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from hf_mod.arguments.checks import check_name, check_string
from hf_mod.checkpoint.configs import base_of, plain_outputs, read_config
from hf_mod.checkpoint.devices import pick_device, pick_dtype
from hf_mod.checkpoint.loading import open_model, with_adapter
from hf_mod.checkpoint.names import explained, public_name, read_json
from hf_mod.checkpoint.source import in_memory
from hf_mod.checkpoint.source.model_location import ModelLocation
from hf_mod.checkpoint.source.parity import Outputs, live_outputs, stored_outputs
from hf_mod.checkpoint.source.side_files import read_generation_config, read_tokenizer
from hf_mod.checkpoint.source.weights import Weights, empty_model, short_name
from hf_mod.checkpoint.stored import WEIGHT_FILES, Stored, abridged, fetch_weights, open_weights
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.families import drop_unread_settings, family_named
from hf_mod.terminal.progress import note

MULTIMODAL = "gemma3"  # its text tower is converted


class Source:
    """Making one reads only its config, and refuses what cannot be converted. `open` then reads its weights.

    Attributes:
        location: Where its config and weights are, or for a model in memory where it was loaded from.
        adapter: Where the adapter is that goes over them, if there is one. It can be the same place.
        config: That of the stock model that it comes to.
        remarks: What the conversion changes or leaves out.
    """

    generation_config: GenerationConfig
    weights: Weights
    expected: Outputs  # what the result has to give at budget 1.0
    dtype: torch.dtype  # that Transformers loads it in
    adapted = False

    def __init__(self, source: Any, subfolder: str | None = None, revision: str | None = None) -> None:
        self.model: PreTrainedModel | None = None
        self.adapter: ModelLocation | None = None
        self.remarks: list[str] = []
        if isinstance(source, torch.nn.Module):
            if subfolder is not None or revision is not None:
                raise MoDError("subfolder and source_revision say what to load, and this model is loaded already.")
            self.model = in_memory.unwrapped(source)
            named = self.location = ModelLocation(self.model.name_or_path)
            fields = self.model.config.to_dict()
        else:
            check_name("SOURCE", source)
            if subfolder not in (None, ""):
                check_name("--subfolder", subfolder)
            check_string("--source-revision", revision, optional=True)
            named = self.location = ModelLocation(source, subfolder, revision)
            if file := named.find("adapter_config.json"):
                self.adapter = named
                if not (named.is_local and named.find("config.json")):
                    self.location = ModelLocation(base_of(named.name, file), revision=_base_revision(file))
            fields = read_config(self.location.name, **self.location.access)
        self.name = public_name(named.root) if named.root else None
        self.label = self.location.name or "the model"
        if fields["model_type"] == MoDConfig.model_type:
            raise MoDError(f"{self.label} is already converted. Use --budget, or `hf-mod finetune`, to change it.")
        self.multimodal = fields["model_type"] == MULTIMODAL
        if not self.multimodal:
            family_named(fields["model_type"])
        if fields.get("quantization_config"):
            raise MoDError(f"{self.label} is quantised. Convert the original weights, and quantise the result.")
        self._named_weights = fields.get("transformers_weights")
        self.config = self._backbone_config()

    def _backbone_config(self) -> PreTrainedConfig:
        if self.model is None:
            with explained(self.label):
                config = AutoConfig.from_pretrained(self.location.name, trust_remote_code=False, **self.location.access)
        else:
            config = copy.deepcopy(self.model.config)
        if self.multimodal:  # the outer model has the head, and never caps its logits
            outer, config = config, config.text_config
            config.tie_word_embeddings, config.dtype = outer.tie_word_embeddings, outer.dtype
            config.final_logit_softcapping = None
        if self.model is not None:
            in_memory.describe_layers(config, self.model)
        config.name_or_path = ""  # it could be a local path
        for field in ("auto_map", "transformers_weights"):  # the class and the files are no longer the source's
            vars(config).pop(field, None)
        plain_outputs(config)
        drop_unread_settings(config)
        with explained(self.label):  # many a wrong value shows only when the model is built
            empty_model(config)
        return config

    @property
    def locations(self) -> list[ModelLocation]:
        """Where its files come from. The first that has a file wins."""
        return (
            [self.location] if self.adapter is None or self.adapter is self.location else [self.adapter, self.location]
        )

    def remark(self, text: str) -> None:
        self.remarks.append(text)
        note(text)

    def tokenizer(self, trust_remote_code: bool) -> Any:
        """Its own, or None."""
        if self.model is None:
            return self._first_tokenizer(self.locations, trust_remote_code)
        found = [self._first_tokenizer([location], trust_remote_code) for location in self._loaded_from]
        if len({_identity(tokenizer) for tokenizer in found}) > 1:
            raise MoDError(
                f"{self.label} has several tokenizers, in subfolders or revisions, and the model does not say which is "
                "its own. Pass it as tokenizer=."
            )
        return found[0] if found else None

    @cached_property
    def _loaded_from(self) -> list[ModelLocation]:
        return [] if self.model is None else in_memory.possible_locations(self.model)

    def _first_tokenizer(self, locations: list[ModelLocation], trust_remote_code: bool) -> Any:
        above = [ModelLocation(location.root, None, location.revision) for location in locations if location.subfolder]
        for location in locations + above:
            if (tokenizer := read_tokenizer(location, trust_remote_code)) is not None:
                if location in above:
                    note(f"The subfolder has no tokenizer, so that of {location.root} is used.")
                return tokenizer
        return None

    def _generation_config(self) -> GenerationConfig:
        given = None if self.model is None else copy.deepcopy(self.model.generation_config)
        config = given or read_generation_config(self.locations)
        if (kind := config.cache_implementation) not in (None, "dynamic", "hybrid"):
            self.remark(
                f'The generation config\'s cache_implementation="{kind}" is left out: routing has its own cache.'
            )
            config.cache_implementation = config.cache_config = None
        return config

    def open(self) -> None:
        """Account for every tensor, and compute `expected`. It can correct `config`."""
        self.generation_config = self._generation_config()
        if self.model is None:
            stored = open_weights(self._files)
            self._match(stored)
            self.dtype = self.config.dtype or next(tensor.dtype for tensor in stored.values() if tensor.dtype)
        if self.adapter is not None:
            self.model = self._with_adapter(self.adapter)
        if self.model is None:
            with explained(self.label):
                self.expected = stored_outputs(self.config, self.weights, self.label)
            return
        self.expected = live_outputs(self.config, self.model, self.label)
        self.adapted = in_memory.is_adapted(self.model)
        self.model = in_memory.merged(self.model)
        self._match(in_memory.tensors_of(self.model))
        self.dtype = self.model.dtype
        if self.adapted:
            self.remark("The adapter is merged into the weights.")

    @cached_property
    def _files(self) -> list[Path]:
        singles = (self._named_weights.removesuffix(".index.json"),) if self._named_weights else WEIGHT_FILES
        with explained(self.label):
            return fetch_weights(self.label, self.location.find, singles)

    def _match(self, stored: dict[str, Stored]) -> None:
        with explained(self.label):
            self.weights = Weights(self.config, stored, self.label)
        if self.config.tie_word_embeddings and not self.weights.tied:
            self.config.tie_word_embeddings = False
            self.remark(
                "The config ties the head to the embedding, but the weights hold a head of its own. It is kept."
            )
        left_out = f"Tensors that the language model does not use are left out: {abridged(self.weights.left_out)}."
        if self.weights.left_out and left_out not in self.remarks:
            self.remark(left_out)

    def _with_adapter(self, adapter: ModelLocation) -> PreTrainedModel:
        if self.multimodal and adapter is not self.location:  # the adapter's names are those of the whole model
            base = open_model(self.location.name, "cpu", "auto", **self.location.access)[0]
        else:
            base = self._assemble(self._mapped(), "auto", "cpu")
        if not any(map(adapter.find, ("adapter_model.safetensors", "adapter_model.bin"))):
            raise MoDError(f"{adapter.name} has an adapter_config.json, but no adapter_model.safetensors.")
        return in_memory.unwrapped(with_adapter(base, adapter.name, **adapter.access))

    @property
    def loads_by_name(self) -> bool:
        """Whether `from_pretrained(name)` gives this model. Ask once it is open."""
        locations = self._loaded_from if self.adapter is None and self.model is not None else self.locations
        hidden = any(location.subfolder for location in locations) or self.location.revision is not None
        return not (hidden or self.adapted or self.weights.renamed)

    def load(self, device: Any, dtype: Any, device_map: Any = None, own: bool = False) -> PreTrainedModel:
        """A frozen stock model in `eval()`. Unless it is to `own` them, it can share a model in memory's tensors."""
        if self.model is not None and self.adapter is None and device is None:
            device = self.model.device
            if device_map is None and len({parameter.device for parameter in self.model.parameters()}) > 1:
                device_map = "auto"
        device = pick_device(device)
        if self.model is not None:
            state = {short_name(name): tensor for name, tensor in self.model.state_dict().items()}
            state = {name: state[name].clone() if own else state[name] for name in self.weights.kept()}
        elif self.weights.renamed:
            state = self._mapped()
        else:
            options = {"config": copy.deepcopy(self.config), "device_map": device_map or device, **self.location.access}
            options["config"].transformers_weights = self._named_weights
            model = open_model(self.location.name, device, dtype, **options)[0]
            vars(model.config).pop("transformers_weights")
            return model.requires_grad_(False)
        return self._assemble(state, pick_dtype(dtype, device), device_map or device)

    def _mapped(self) -> dict[str, Tensor]:
        weights = Weights(self.config, open_weights(self._files, mapped=True), self.label)
        return {name: tensor.read() for name, tensor in weights.kept().items()}

    def _assemble(self, state: dict[str, Tensor], dtype: Any, device_map: Any) -> PreTrainedModel:
        with explained(self.label):
            model = type(empty_model(self.config)).from_pretrained(
                None,
                config=self.config,
                state_dict={self.weights.stock_name(name): tensor for name, tensor in state.items()},
                dtype=self.dtype if dtype == "auto" else dtype,
                device_map=device_map,
                use_kernels=False,
            )
        return model.requires_grad_(False)


def _base_revision(file: Path) -> str | None:
    adapter = read_json(file)
    return None if Path(adapter["base_model_name_or_path"]).exists() else adapter.get("revision")


def _identity(tokenizer: Any) -> str:
    if tokenizer is None:
        return ""
    core = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return repr((core, tokenizer.chat_template, tokenizer.special_tokens_map))
