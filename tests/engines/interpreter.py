"""The CUDA engine on CPU tensors, with its kernels in Triton's interpreter.

`TRITON_INTERPRET=1` would have to be set before PyTorch imports Triton, and would then hold for the whole process.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np

from hf_mod.engines.cuda.check import Verdict
from hf_mod.engines.cuda.engine import CudaEngine
from hf_mod.model import engine_registry


class Interpreted(CudaEngine):
    device_type = "cpu"

    def __init__(self, self_checks):
        self.self_checks = self_checks

    def unavailable(self, device):
        return None

    def verdict(self, decoder, plan, forward):
        return super().verdict(decoder, plan, forward) if self.self_checks else Verdict()


@cache
def _rewritten(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function).rewrite()


@contextmanager
def _language():
    """Triton's operations as NumPy's. Triton itself patches them anew for each call, which takes most of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    scope = interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with NumPy 2.4
    try:
        with mock.patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()):  # noqa: PT008
            yield
    finally:
        scope.restore()


@contextmanager
def interpreted(self_checks=False):
    """Makes it the only engine. Without `self_checks` it does not check itself first."""
    from triton.runtime.interpreter import GridExecutor, interpreter_builder
    from triton.runtime.jit import JITFunction

    def launch(kernel, *args, grid, warmup, **options):
        with np.errstate(all="ignore"):  # lanes that are masked out may hold anything
            GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*args, **options)

    def call(function, *args, **kwargs):
        return _rewritten(function.fn)(*args, **kwargs)

    with (
        _language(),
        mock.patch.object(
            interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False)
        ),
        mock.patch("hf_mod.engines.cuda.step_attention.PROGRAMS", 4),  # it runs them one by one
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.dict(engine_registry._registered, {"cuda": Interpreted(self_checks)}, clear=True),
    ):
        yield
