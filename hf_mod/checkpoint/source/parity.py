"""Checking that a converted model computes what its source does, with only a few tensors in memory at a time.

Both run in float32 on the CPU, whatever they are stored in, so that the tolerance can be tight. A pass that
reached past a real sliding window would cost as much as a calibration, so both run with their window narrowed, which
shows in which layers it applies. Its true size is compared apart.
"""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_mod.checkpoint.finite import check_finite
from hf_mod.checkpoint.source.in_memory import twin
from hf_mod.checkpoint.source.weights import Weights, empty_model, short_name
from hf_mod.checkpoint.stored import Stored, fetch_weights, in_folder, open_weights
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.families import family_named
from hf_mod.model.modeling_mod import MoDForCausalLM

TOKENS = 48
TOLERANCE = 1e-3  # of the length of a token's logits


class Outputs(NamedTuple):
    """What a model computes on fixed random tokens."""

    logits: Tensor
    window: int | None  # its `sliding_window`, before that was narrowed


class _Fetched(nn.Module):
    """Stands in for a parameter, and reads it whenever it is used."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        super().__init__()
        self.read = read

    def forward(self, placeholder: Tensor) -> Tensor:
        return self.read()


@torch.no_grad()
def _logits(model: PreTrainedModel, read: Callable[[str], Tensor], owner: str, **options: Any) -> Tensor:
    """`read` gives each parameter by its name; the model is of no use afterwards."""

    @lru_cache(2)  # a layer's experts take turns at two stacks
    def fetch(name: str) -> Tensor:
        check_finite(owner, name, tensor := read(name))
        return tensor.to("cpu", torch.float32)

    for prefix, module in list(model.named_modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            stand_in = _Fetched(partial(fetch, f"{prefix}.{name}"))
            parametrize.register_parametrization(module, name, stand_in, unsafe=True)
    config = model.config.get_text_config()
    shape = 1, min(TOKENS, config.max_position_embeddings)
    ids = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    logits = model.eval()(ids, use_cache=False, return_dict=True, **options).logits[0]
    fetch.cache_clear()
    return logits


def _narrow_window(config: PreTrainedConfig) -> int | None:
    """So that most of the tokens lie past it. Returns the size that it had."""
    config = config.get_text_config()
    if not family_named(config.model_type).windows or (window := config.sliding_window) is None:
        return None
    config.sliding_window = min(window, max(2, min(TOKENS, config.max_position_embeddings) // 4))
    return window


def _with_buffers(model: PreTrainedModel) -> PreTrainedModel:
    """Give a model on the meta device the buffers that loading would compute, such as RoPE's frequencies."""
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def stored_outputs(config: PreTrainedConfig, weights: Weights, owner: str) -> Outputs:
    """Those of Transformers' own model, with the tensors as the source holds them."""
    window = _narrow_window(config := copy.deepcopy(config))
    model = _with_buffers(empty_model(config))
    return Outputs(_logits(model, lambda name: weights.found[short_name(name)].read(), owner), window)


def live_outputs(config: PreTrainedConfig, model: PreTrainedModel, owner: str) -> Outputs:
    """Those of a model in memory, with whatever has been done to it: adapters, hooks, replaced modules."""
    model, fresh = twin(model), {short_name(n): b for n, b in _with_buffers(empty_model(config)).named_buffers()}
    model.config._attn_implementation = model.config._experts_implementation = "eager"
    for name, buffer in list(model.named_buffers()):
        buffer, exact = buffer.cpu(), fresh.get(short_name(name))
        # `.to(torch.bfloat16)` rounds these too, which saving and loading undoes.
        if exact is not None and exact.shape == buffer.shape and torch.allclose(buffer.to(exact), exact, 2**-7, 1e-7):
            buffer = exact
        holder, _, own = name.rpartition(".")
        setattr(model.get_submodule(holder), own, buffer)
    window = _narrow_window(model.config)
    return Outputs(_logits(model, dict(model.named_parameters(remove_duplicate=False)).__getitem__, owner), window)


def check_routed(expected: Outputs, config: MoDConfig, tensors: dict[str, Stored]) -> float:
    """How far a routed model at budget 1.0 is from the `expected` outputs. Too far is refused."""
    config = copy.deepcopy(config)
    config.dtype = config.text_config.dtype = torch.float32
    window = _narrow_window(config)
    with torch.device("meta"):
        model = MoDForCausalLM(config)
    first: dict[Tensor, str] = {}  # a tied head is read from the embedding
    names = {name: first.setdefault(p, name) for name, p in model.named_parameters(remove_duplicate=False)}
    logits = _logits(_with_buffers(model), lambda n: tensors[names[n]].read(), "the result", budget=1.0, engine="torch")
    errors = logits - expected.logits
    # The median, because rounding can send the odd token to another expert.
    excess = (errors.norm(dim=-1) - TOLERANCE * expected.logits.norm(dim=-1)).median()
    if window != expected.window or not excess <= 0:
        raise MoDError(
            "With routing off, the converted model differs from its source. Hooks, replaced modules and settings that "
            "are not in the config cannot be converted. If the source has none, please report it."
        )
    return float(errors.abs().max())


def check_written(expected: Outputs, folder: Path) -> float:
    """`check_routed`, with nothing but what is in the folder."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return check_routed(expected, config, open_weights(fetch_weights(folder, in_folder(folder))))
