"""Scaled rotary positions: setting them as model cards do, and the context that they give."""

from typing import Any

from transformers import PreTrainedConfig

from .errors import MoDError

_SCALED_LAYERS = "full_attention"  # where RoPE differs by type of layer, as in Gemma 3


def context_length(config: PreTrainedConfig) -> int:
    """The most tokens that a backbone reads.

    YaRN stretches the original context by its factor, and Qwen's cards turn it on without raising
    `max_position_embeddings`. A value below the original context is a limit that was set on purpose.
    """
    limit, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    rope = rope.get(_SCALED_LAYERS) or rope
    original = rope.get("original_max_position_embeddings") or limit
    if rope.get("rope_type") != "yarn" or limit < original:
        return limit
    return max(limit, int(original * (rope.get("factor") or 1)))


def with_scaling(config: PreTrainedConfig, scaling: Any) -> dict[str, Any]:
    """The backbone's `rope_parameters` under a `rope_scaling` entry, which leaves the base frequency as it is."""
    if not (rope := getattr(config, "rope_parameters", None)):
        raise MoDError(f"rope_scaling has no effect on {config.model_type}, which has no rotary positions.")
    if not isinstance(scaling, dict | None):
        raise MoDError(f'rope_scaling must be a mapping such as {{"rope_type": "yarn", "factor": 4.0}}: {scaling!r}')
    scaling = scaling or {}
    if _SCALED_LAYERS in scaling:
        return scaling
    own = rope.get(_SCALED_LAYERS) or rope
    scaled = {name: own[name] for name in ("rope_theta", "partial_rotary_factor") if name in own} | scaling
    return scaled if own is rope else rope | {_SCALED_LAYERS: scaled}
