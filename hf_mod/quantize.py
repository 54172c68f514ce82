"""Int8 weights for inference. Routers, bypasses and norms stay as they are."""

import copy

from hf_mod.model.configuration_mod import FORMAT_VERSION
from hf_mod.model.errors import MoDError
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
    if model.config.int8:
        raise MoDError("This model is quantised already.")
    if model.model.costs.shape.sparse_layers:
        raise MoDError("int8 does not cover experts, which are nearly all of this model. Leave out --quantize.")
    layers = getattr(model.model.backbone, model.model.family.layers)
    projections = [m for m in (*layers.modules(), model.lm_head) if getattr(getattr(m, "weight", None), "ndim", 0) == 2]
    if any(plain_weights(module) is None for module in projections):
        raise MoDError("Only plain layers can be quantised: not offloaded, hooked, adapted or quantised already.")
    embedding = model.get_input_embeddings()
    small = copy.deepcopy(model, {id(module.weight): module.weight for module in projections})  # these are replaced
    config = small.config
    config.int8, config.format_version = True, FORMAT_VERSION
    tied = is_stock(embedding) and embedding.weight is model.lm_head.weight
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    if not tied:
        small.set_input_embeddings(copy.deepcopy(small.get_input_embeddings()))
    small.use_int8()
    return small.eval()
