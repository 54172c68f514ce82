"""How much text to calibrate on, and which of its windows."""

from typing import Any

from hf_mod.model.configuration_mod import MoDConfig

TOKENS_PER_DIMENSION = 28
MOST_BY_DEFAULT = 32_768  # tokens
MOST_SPILLED = 8e9  # bytes of the dense stream on disk, before some of it is computed again instead
FEWEST_OWN = 2048  # tokens of the user's text that budgets can be set on


def spaced(items: Any, count: int) -> list[int]:
    """Up to `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def default_tokens(config: MoDConfig) -> int:
    return min(max(TOKENS_PER_DIMENSION * config.hidden_size, 4096), MOST_BY_DEFAULT)


def spill_stride(units: int, stream_bytes: int) -> int:
    """The dense stream is kept before every so many units."""
    return next((stride for stride in (1, 2) if units * stream_bytes / stride <= MOST_SPILLED), 4)
