"""LongRoPE (Phi-3) changes every angle once a text outgrows the original context, so cached keys go stale."""

from torch import Tensor

from .configuration_mod import MoDConfig


def original_context(config: MoDConfig) -> int | None:
    """The most tokens that take the first set of angles. None without LongRoPE."""
    rope = getattr(config.text_config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def longest_row(mask: Tensor | None, columns: int) -> int:
    """Its real tokens in the first `columns`. It decides the angles of the whole batch."""
    return columns if mask is None else int(mask[:, :columns].bool().sum(1).max())


def goes_stale(config: MoDConfig, mask: Tensor | None, cached: int, columns: int) -> bool:
    """Whether the keys in `cached` columns have other angles than a pass up to `columns` would use."""
    context = original_context(config)
    if context is None or columns <= context:
        return False
    return 0 < longest_row(mask, cached) <= context < longest_row(mask, columns)
