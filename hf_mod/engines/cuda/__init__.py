"""The CUDA engine: Triton kernels around cuBLAS for prompts, and one CUDA graph for a decode step."""

from hf_mod.engines.cuda.engine import CudaEngine
from hf_mod.model.engine_registry import register

register(CudaEngine())
