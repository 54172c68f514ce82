"""The result of a conversion: the source's own weights with the new routing, in a folder or in memory."""

import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hf_mod.checkpoint.recipe import Step, record
from hf_mod.checkpoint.source.model import Source
from hf_mod.checkpoint.source.model_location import ModelLocation
from hf_mod.checkpoint.source.parity import check_written
from hf_mod.checkpoint.stored import abridged
from hf_mod.checkpoint.wrapping import attach_routing
from hf_mod.checkpoint.writing import write_checkpoint
from hf_mod.model.backbone_samples import sample_backbone
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model_cards import write_card
from hf_mod.model_cards.edits import split_card
from hf_mod.model_cards.inheritance import CARD, LICENCES, Parent, read_card
from hf_mod.terminal.progress import note


class Output(NamedTuple):
    source: Source
    config: MoDConfig
    routing: dict[str, Tensor]
    tokenizer: Any
    step: Step

    def in_memory(self) -> MoDForCausalLM:
        source = self.source
        dense = source.load(None if source.model and not source.adapter else "cpu", "auto", own=True)
        dense.generation_config = source.generation_config
        model = attach_routing(dense, self.config)
        model.load_state_dict(self.routing, strict=False)
        # What `push_to_hub` would read from a folder, and what loading one would note.
        model._conversion = self.step, source.location.root, self.tokenizer
        model._backbone_samples = sample_backbone(model.state_dict())
        return model.requires_grad_(True)

    def write(self, folder: Path, name: str, started: float) -> None:
        """The checkpoint, with its licence files, recipe and card. The card's examples load `name`."""
        source, step = self.source, self.step
        step.checks["identical_tensors"] = write_checkpoint(
            folder, source.weights.to_write(), self.routing, self.config, source.generation_config, source.dtype
        )
        step.checks["logit_difference"] = check_written(source.expected, folder)
        if self.tokenizer is None:
            note("The source has no tokenizer, so none is saved. Commands that read text will need one.")
        else:
            self.tokenizer.save_pretrained(folder)
        step.origin = {}
        for location in source.locations:
            step.origin = self._inherit(location, folder) | step.origin
        step.seconds = time.monotonic() - started
        record(folder, step, parent=None)
        write_card(folder, name)

    def _inherit(self, location: ModelLocation, folder: Path) -> dict[str, Any]:
        """Copy its licence files, and name the files that are not taken over. Returns the metadata for the card."""
        source, parent = self.source, Parent(location.root, revision=location.revision)
        if location.is_local and location.subfolder:
            Parent(location.name).copy_licences(folder)
        parent.copy_licences(folder)
        card = read_card(parent.file(CARD))
        if re.match(r"\s*---\s*\n\s*[^-\s]", card) and not split_card(card)[0]:
            source.remark(f"The metadata in the source's {CARD} is damaged, so the new card lacks its licence.")
        from_files = source.model is None or source.adapter is not None
        copied = {name for name in LICENCES if (folder / name).exists()}
        if from_files and (unused := location.unused() - {CARD, "config.json"} - copied):
            source.remark(f"Files that are not taken over: {abridged(unused)}.")
        return parent.metadata()
