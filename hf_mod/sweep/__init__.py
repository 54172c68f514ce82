"""Quality and speed at each budget that a checkpoint has, and the cheapest one within a limit."""

from ._sweep import sweep

__all__ = ["sweep"]
