"""The dense side of a comparison, computed once for all checkpoints of one original."""

import hashlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import DynamicCache

from hf_mod import MoDConfig, MoDForCausalLM
from hf_mod.checkpoint.atomic import replace_file
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.original import find_dense
from hf_mod.checkpoint.views import view_of
from hf_mod.checkpoint.wrapping import attach_routing
from hf_mod.terminal.progress import track


def original(model: MoDForCausalLM) -> MoDForCausalLM:
    """The dense model that this one was converted from, with routing off and on our engines."""
    name = find_dense(model.name_or_path or None, model.config, None)
    if name is None:
        dense = view_of(model)
    else:
        stock = load_model(name, model.device, model.dtype)
        dense = attach_routing(stock, MoDConfig(text_config=stock.config, bypass_rank=0)).eval()
    dense.set_budget(1.0)
    dense.set_prompt_budget(None)
    return dense


def fingerprint(dense: MoDForCausalLM) -> str:
    """From the start of each backbone tensor."""
    starts = torch.cat([tensor.detach().flatten()[:64].float() for tensor in dense.model.backbone.parameters()])
    return hashlib.sha256(starts.cpu().numpy().tobytes()).hexdigest()[:16]


class Remembered:
    """Stands in for a stock model in `measure`, whose scored tokens must be the last ones of these windows, in turn."""

    @torch.no_grad()
    def __init__(self, dense: MoDForCausalLM, windows: Tensor, folder: Path) -> None:
        file = (
            folder / f"dense-{fingerprint(dense)}-{hashlib.sha256(windows.numpy().tobytes()).hexdigest()[:16]}.states"
        )
        if not file.exists():
            decoder = dense.model
            batches = (decoder.batch(ids[None].to(dense.device)) for ids in track(list(windows), "Dense"))
            states = [decoder.decode(batch, use_cache=False)["last_hidden_state"].cpu() for batch in batches]
            replace_file(file, save({"states": torch.cat(states)}))
        self.dense, self.rows = dense, zip(windows, load_file(file)["states"], strict=True)

    def __call__(self, ids: Tensor, logits_to_keep: Tensor, **unused: Any) -> Any:
        (window, states), count = next(self.rows), len(logits_to_keep)
        assert torch.equal(window[-count:], ids[0, -count:].cpu())
        return SimpleNamespace(
            logits=self.dense.head(states[None, -count - 1 : -1].to(ids.device)), cache=DynamicCache()
        )
