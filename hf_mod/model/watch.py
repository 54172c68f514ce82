"""Noticing, in some tens of microseconds, that modules are no longer as they were."""

from itertools import repeat
from operator import contains, is_
from typing import Any

from torch import Tensor, nn


class Watch:
    """Whether a module under `roots` has been replaced, hooked, moved or set to train since this was made.

    A weight that changes in place does not count: views of it stay true.
    """

    def __init__(self, roots: list[nn.Module]) -> None:
        self._roots = roots
        modules = [module for root in roots for module in root.modules()]
        self._attributes = [vars(module) for module in modules]
        self._hooks = [hooks for m in modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        slots = [(held, name) for m in modules for held in (m._modules, m._parameters, m._buffers) for name in held]
        self._holders, self._names = [held for held, _ in slots], [name for _, name in slots]
        self._contents = [held[name] for held, name in slots]
        self._tensors: list[Any] = [tensor for tensor in self._contents if type(tensor) in (Tensor, nn.Parameter)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def changed(self, roots: list[nn.Module]) -> bool:
        return not (
            all(map(is_, roots, self._roots))
            and all(map(is_, map(dict.get, self._holders, self._names), self._contents))  # type: ignore[arg-type]
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def intercepted(self) -> bool:
        """Whether a hook, a replaced `forward` or dropout needs the modules themselves to be called."""
        return (
            any(self._hooks)
            or any(map(contains, self._attributes, repeat("forward")))
            or any(map(dict.get, self._attributes, repeat("training")))
            or bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
        )
