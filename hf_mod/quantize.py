"""Int8 and int4 weights for inference. Routers, bypasses and norms stay as they are."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from hf_mod.calibration import quantizing
from hf_mod.calibration.rounding import rounded
from hf_mod.model.configuration_mod import FORMAT_VERSION
from hf_mod.model.errors import MoDError
from hf_mod.model.kv_dtypes import check_kv_dtype
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.modules import is_stock, plain_weights

__all__ = ["quantized"]


def check_method(method: str | None) -> None:
    if method not in (None, "int8", "int4"):
        raise MoDError(f'--quantize takes int8 or int4, not "{method}".')


@dataclass(frozen=True)
class Precision:
    """A measuring command's `quantize` and `kv_dtype`. They apply once the dense side has been taken, so that what
    either loses counts against it."""

    quantize: str | None
    kv_dtype: str | None

    def __post_init__(self) -> None:
        check_method(self.quantize)
        check_kv_dtype(self.kv_dtype or "auto")

    @property
    def is_changed(self) -> bool:
        return self.quantize is not None or self.kv_dtype not in (None, "auto")

    def apply(self, model: MoDForCausalLM) -> MoDForCausalLM:
        model = model if self.quantize is None else quantized(model, self.quantize)
        model.set_kv_dtype(self.kv_dtype or model.model.kv_dtype)
        return model


@torch.inference_mode(False)
@torch.no_grad()
def quantized(model: MoDForCausalLM, method: str = "int8") -> MoDForCausalLM:
    """A copy of the model, in `eval()`, with its matrices in int8 or int4. The model itself is left unchanged.

    int4 is calibrated on text that the model writes, which takes a while. Save the result to do that only once.
    """
    check_method(method)
    if not isinstance(model, MoDForCausalLM):
        raise MoDError(f"A {type(model).__name__} is not a routed model. Merge any adapter into it first.")
    if model.config.quantization:
        raise MoDError("This model is quantised already.")
    if model.model.costs.shape.sparse_layers:
        raise MoDError(f"{method} does not cover experts, which are nearly all of this model. Leave out --quantize.")
    layers = getattr(model.model.backbone, model.model.family.layers)
    projections = [m for m in (*layers.modules(), model.lm_head) if getattr(getattr(m, "weight", None), "ndim", 0) == 2]
    if any(plain_weights(module) is None for module in projections):
        raise MoDError("Only plain layers can be quantised: not offloaded, hooked, adapted or quantised already.")
    embedding, weights = model.get_input_embeddings(), quantizing.matrices(model)
    small = copy.deepcopy(model, {id(module.weight): module.weight for module in projections}).eval()
    config = small.config
    if method == "int4":
        text = quantizing.own_text(small)
        widths = quantizing.widths(small, quantizing.sensitivities(small, text))
        config.wider_matrices = {name: bits for name, bits in widths.items() if bits > 4}
    config.quantization, config.format_version = "int4" if method == "int4" else "int8", FORMAT_VERSION
    tied = is_stock(embedding) and embedding.weight is model.lm_head.weight
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    if not tied:
        small.set_input_embeddings(copy.deepcopy(small.get_input_embeddings()))
    small.use_quantized_layers()
    empty: dict[str, Any] = dict(small.model.backbone.named_modules()) | {quantizing.HEAD: small.lm_head}
    if method == "int4":
        quantizing.fill({name: empty[name] for name in weights}, model, text)
    else:
        for name, weight in weights.items():
            empty[name].store(rounded(weight, 8))
    return small.eval()
