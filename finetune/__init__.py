"""Training a converted model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_mod.finetune.training import finetune

__all__ = ["finetune"]


def __getattr__(name: str) -> Any:
    """On demand, because `--help` reads this package's settings and must not wait for PyTorch."""
    if name != "finetune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hf_mod.finetune.training import finetune

    return finetune
