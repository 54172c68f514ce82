"""Noticing, quickly enough for every decode step, that modules are no longer as they were."""

from itertools import repeat
from operator import contains, is_
from typing import Any

from torch import Tensor, nn


class Watch:
    """Whether a module under `roots` has been replaced, hooked, moved or set to train since this was made.

    A weight that changes in place does not count: views of it stay true.
    """

    def __init__(self, roots: list[nn.Module], with_dropout: nn.Module) -> None:
        self._roots = roots
        modules = [module for root in roots for module in root.modules()]
        self._attributes = [vars(module) for module in modules]
        self._noisy = [vars(module) for module in with_dropout.modules()]
        self._hooks = [hooks for m in modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        slots = [(held, name) for m in modules for held in (m._modules, m._parameters, m._buffers) for name in held]
        self._holders, self._names = [held for held, _ in slots], [name for _, name in slots]
        self._contents = [held[name] for held, name in slots]
        self._tensors: list[Any] = [tensor for tensor in self._contents if type(tensor) in (Tensor, nn.Parameter)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._strides = list(map(Tensor.stride, self._tensors))

    def changed(self, roots: list[nn.Module], closely: bool) -> bool:
        if not all(map(is_, roots, self._roots)):
            return True
        return closely and not (
            all(map(is_, map(dict.get, self._holders, self._names), self._contents))  # type: ignore[arg-type]
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(Tensor.stride, self._tensors)) == self._strides
        )

    def interception(self) -> str | None:
        """Why the modules themselves have to be called, if they do."""
        if any(self._hooks):
            return "a module has a hook"
        if any(map(contains, self._attributes, repeat("forward"))):
            return "a module's forward has been replaced, as offloading does"
        if any(map(dict.get, self._noisy, repeat("training"))):
            return "the backbone is in training mode (call model.eval())"
        return None
