"""The result of a conversion: the source's own weights with the new routing, in a folder or in memory."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hf_mod.checkpoint.recipe import Step, record
from hf_mod.checkpoint.writing import write_checkpoint
from hf_mod.convert.source import Source, attach_routing
from hf_mod.convert.weights import backbone_tensors
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model_cards import write_card
from hf_mod.model_cards.inheritance import Parent
from hf_mod.progress import note


class Output(NamedTuple):
    source: Source
    config: MoDConfig
    routing: dict[str, Tensor]
    tokenizer: Any
    step: Step

    def in_memory(self) -> MoDForCausalLM:
        source = self.source
        model = attach_routing(source.load(None if source.model else "cpu", "auto"), self.config)
        model.load_state_dict(self.routing, strict=False)
        model._conversion = self.step, source.location, self.tokenizer  # what `push_to_hub` would read from a folder
        return model.requires_grad_(True)

    def write(self, folder: Path, name: str, started: float) -> None:
        """The checkpoint, with its licence files, recipe and card. The card's examples load `name`."""
        source, step = self.source, self.step
        step.checks["identical_tensors"] = write_checkpoint(
            folder, backbone_tensors(source, self.config), self.routing, self.config, source.generation_config()
        )
        if self.tokenizer is None:
            note("The source has no tokenizer, so none is saved. Commands that read text will need one.")
        else:
            self.tokenizer.save_pretrained(folder)
        parent = Parent(source.location)
        parent.copy_licences(folder)
        step.origin, step.seconds = parent.metadata(), time.monotonic() - started
        record(folder, step, parent=None)
        write_card(folder, name)
