"""The compiled CPU engine. Numba is imported only when a pass first runs on it."""

from hf_mod.engines.cpu import process  # noqa: F401 (it notes this process before any fork)
from hf_mod.engines.cpu.engine import CpuEngine
from hf_mod.model.engine_registry import register

register(CpuEngine())
