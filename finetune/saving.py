"""The weights that a finished run leaves: a whole checkpoint, or a PEFT adapter."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from hf_mod.checkpoint.devices import DTYPES
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.stored import stored_tensors
from hf_mod.checkpoint.writing import routing_state
from hf_mod.finetune.processes import whole
from hf_mod.finetune.settings import Settings
from hf_mod.finetune.student import Student


@torch.no_grad()
def backbone_tensors(student: Student, source: Name, settings: Settings) -> Iterator[tuple[str, Tensor]]:
    """A frozen backbone is copied from the `source` bit for bit. A trained one keeps the dtype that it was held in.

    Under sharding, every process must take all of them.
    """
    routing = "model.routes.", "model.budget_table."
    if settings.train == "all":
        yield from ((name, whole(p)) for name, p in student.model.named_parameters() if not name.startswith(routing))
        return
    dtype = DTYPES.get(settings.dtype or "") if settings.train == "lora" else None
    for name, tensor in stored_tensors(str(source)):
        if name in student.adapted:
            tensor = tensor.float() + student.adapted[name].get_delta_weight("default").cpu()
        if not name.startswith(routing):
            yield name, tensor.to(dtype or tensor.dtype)


def write_adapter(folder: Path, student: Student, base: Name) -> None:
    """LoRA, routers, bypasses and thresholds, which `PeftModel.from_pretrained` puts over the model `base`."""
    routing = routing_state(student.model)
    lora = {name.replace(".default.", "."): whole(p).cpu() for name, p in student.backbone_parameters().items()}
    weights = folder / "adapter_model.safetensors"
    save_file({f"base_model.model.{name}": t for name, t in (routing | lora).items()}, weights, {"format": "pt"})
    replace(
        student.lora,
        base_model_name_or_path=os.path.abspath(base) if os.path.exists(base) else str(base),
        modules_to_save=sorted({"budget_table", *(name.split(".")[3] for name in routing if ".routes." in name)}),
        inference_mode=True,
    ).save_pretrained(folder)
    shutil.copymode(folder / "adapter_config.json", weights)  # safetensors writes for the owner alone
