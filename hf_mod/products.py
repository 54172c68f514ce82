"""Matrix products with the backbone's weights, by the fastest kernel that this machine has.

PyTorch's default CPU kernels can leave half of a processor idle: some run a matrix-vector product on one core, or
miss its vector instructions. The alternatives are timed once for each shape, and used only where they clearly win.
`torch.use_deterministic_algorithms(True)` keeps to the default kernels, and so to the same bits in every process.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers.pytorch_utils import Conv1D

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # ([rows, in], [out, in], [out]) -> [rows, out]

SMALLEST_TUNED = 1 << 16  # weights
CLEAR_WIN = 0.85  # of the default's time
_fastest: dict[tuple[Any, ...], Kernel] = {}


def is_stock(module: nn.Module) -> bool:
    """Whether computing a module's function ourselves would bypass nothing: no adapter, hook or offloading."""
    return (
        type(module).__module__.startswith(("transformers.models.", "transformers.pytorch_utils", "torch.nn.modules."))
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in module.__dict__
    )


def plain_weights(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight, as [out, in], and bias of an ordinary projection. None if it is wrapped, hooked or quantised."""
    kind = type(module)
    if (kind is not nn.Linear and kind is not Conv1D) or not is_stock(module):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter:
        return None
    return weight.t() if kind is Conv1D else weight, module._parameters.get("bias")


def call(module: nn.Module, x: Tensor) -> Tensor:
    """Run a module on flat tokens. Hooks see the usual batch axis, and a device map may have put it anywhere."""
    return module(x[None])[0].to(x.device)


def project(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)` for x of [rows, in]."""
    weights = plain_weights(module)
    return call(module, x) if weights is None else linear(x, *weights)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not may_tune(x) or weight.numel() < SMALLEST_TUNED or not len(x):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", False)):
        return _Linear.apply(x, weight, bias)
    return fastest(len(x), weight)(x, weight, bias)


def may_tune(x: Tensor) -> bool:
    """Compilers, autocast and FLOP counters know only the default kernels."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and not torch.are_deterministic_algorithms_enabled()
        and not is_in_torch_dispatch_mode()
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return fastest(len(x), weight)(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            linear(grad, weight.t(), None) if ctx.needs_input_grad[0] else None,
            grad.t() @ x if ctx.needs_input_grad[1] else None,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _by_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One row, as a batch of products: each core reads its own part of the weight."""
    parts, (outputs, inputs) = torch.get_num_threads(), weight.shape
    if weight.stride(1) == 1:
        y = torch.bmm(weight.view(parts, -1, inputs), x.t().expand(parts, inputs, 1)).view(1, outputs)
    else:
        y = torch.bmm(x.reshape(parts, 1, -1), weight.t().view(parts, -1, outputs)).sum(0)
    return y if bias is None else y.add_(bias)


def fastest(rows: int, weight: Tensor) -> Kernel:
    rows = 1 if rows == 1 else 8 if rows <= 16 else 128
    key = rows, weight.shape, weight.stride(), weight.dtype, torch.get_num_threads()
    kernel = _fastest.get(key)
    if kernel is None:
        kernel = _fastest[key] = _measure(rows, weight.detach())
    return kernel


def _measure(rows: int, weight: Tensor) -> Kernel:
    if weight.dtype == torch.float64:
        return F.linear
    x = weight.new_ones(rows, weight.shape[1])
    times: dict[Kernel, float] = dict.fromkeys([F.linear, _onednn, *([_by_parts] if rows == 1 else [])], float("inf"))
    deadline = time.perf_counter() + 0.05
    for attempt in range(12):
        for kernel in list(times):
            start = time.perf_counter()
            try:
                kernel(x, weight, None)
            except (RuntimeError, AttributeError):  # not in this build, or not for this shape or dtype
                if kernel is F.linear:
                    raise
                del times[kernel]
                continue
            times[kernel] = min(times[kernel], time.perf_counter() - start)
        if attempt and time.perf_counter() > deadline:
            break
    times[F.linear] *= CLEAR_WIN
    return min(times, key=times.__getitem__)
