"""From a dense checkpoint to a routed one."""

from hf_mod.convert.conversion import convert

__all__ = ["convert"]
