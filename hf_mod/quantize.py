"""Int8 weights for inference. Routers, bypasses and norms stay as they are."""

import copy
from typing import Any

from hf_mod.model.errors import MoDError
from hf_mod.model.int8 import Int8Embedding, Int8Linear
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.modules import is_stock, plain_weights

__all__ = ["quantized"]


def check_method(method: str | None) -> None:
    if method not in (None, "int8"):
        raise MoDError(f'--quantize takes int8, not "{method}".')


def quantized(model: MoDForCausalLM, method: str = "int8") -> MoDForCausalLM:
    """A copy of the model, in `eval()`, with its matrices in int8. The model itself is left unchanged."""
    check_method(method)
    if not isinstance(model, MoDForCausalLM):
        raise MoDError(f"A {type(model).__name__} is not a routed model. Merge any adapter into it first.")
    if model.model.costs.shape.sparse_layers:
        raise MoDError("int8 does not cover experts, which are nearly all of this model. Leave out --quantize.")
    layers = getattr(model.model.backbone, model.model.family.layers)
    projections = [m for m in (*layers.modules(), model.lm_head) if getattr(getattr(m, "weight", None), "ndim", 0) == 2]
    replacements: dict[int, Any] = {}
    for module in projections:
        if (weights := plain_weights(module)) is None:
            raise MoDError("Only plain layers can be quantised: not offloaded, hooked, adapted or quantised already.")
        replacements[id(module)] = Int8Linear(*weights)
    if not projections:
        raise MoDError("This model is quantised already.")
    embedding = model.get_input_embeddings()
    if is_stock(embedding) and embedding.weight is model.lm_head.weight:
        replacements[id(embedding)] = Int8Embedding(replacements[id(model.lm_head)], embedding)
    return copy.deepcopy(model, replacements).eval()
