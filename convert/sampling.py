"""How much text to calibrate on, and which of its windows."""

from typing import Any

from hf_mod.model.configuration_mod import MoDConfig

TOKENS_PER_DIMENSION = 28
MOST_TOKENS = 65_536  # by default
FEWEST_OWN = 2048  # tokens of the user's text that budgets can be set on


def spaced(items: Any, count: int) -> list[int]:
    """Up to `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def default_tokens(config: MoDConfig) -> int:
    return min(max(TOKENS_PER_DIMENSION * config.hidden_size, 4096), MOST_TOKENS)
