"""The CUDA engine on CPU tensors, with its kernels in Triton's interpreter.

`TRITON_INTERPRET=1` would have to be set before PyTorch imports Triton, and would then hold for the whole process.
"""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from operator import attrgetter, index
from unittest import mock

import captured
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


def _remembered(function, key):
    results = {}

    def remembered(*args):
        if (own := key(*args)) not in results:
            results[own] = function(*args)
        return results[own]

    return remembered


@cache
def _shortcuts():
    """Most of the interpreter's time goes into working out the same few types. These do so once for each."""
    import triton.language as tl
    from triton.runtime import interpreter

    def state(kind):
        return lambda *args, init=kind.__init__: init(made := object.__new__(kind), *args) or vars(made)

    block = _remembered(state(tl.block_type), lambda element, shape: (element.name, *map(index, shape)))
    tensor = _remembered(state(tl.tensor), lambda handle, kind: kind.name)
    plain, unwrap = {int, tl.dtype, tl.pointer_type, tl.block_type, tl.tensor}, tl.core._unwrap_if_constexpr
    return [
        (tl.core, "_unwrap_if_constexpr", lambda value: value if type(value) in plain else unwrap(value)),
        (tl.block_type, "__init__", lambda self, element_ty, shape: vars(self).update(block(element_ty, shape))),
        (tl.tensor, "__init__", lambda self, handle, type: vars(self).update(tensor(None, type), handle=handle)),
        (interpreter, "_get_np_dtype", _remembered(interpreter._get_np_dtype, attrgetter("name"))),
    ]


@contextmanager
def _language():
    """Triton's operations as NumPy's. Triton itself patches them anew for each call, which takes most of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    scope = interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with NumPy 2.4
    for shortcut in _shortcuts():
        scope.set_attr(*shortcut)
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
        def run():
            with np.errstate(all="ignore"), warnings.catch_warnings():  # lanes that are masked out may hold anything
                warnings.filterwarnings("ignore", "All-NaN")
                GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*args, **options)

        captured.launch(run)

    def call(function, *args, **kwargs):
        return _rewritten(function.fn)(*args, **kwargs)

    with (
        _language(),
        captured.graphs(),
        mock.patch.object(
            interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False)
        ),
        mock.patch("hf_mod.engines.cuda.attention.PROGRAMS", 4),  # it runs them one by one
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.dict(engine_registry._registered, {"cuda": Interpreted(self_checks)}, clear=True),
    ):
        yield
