"""Matrix products with the backbone's weights, by the fastest kernel that this machine has.

PyTorch's default CPU kernels can leave half of a processor idle: some run a matrix-vector product on one core, or
miss its vector instructions. The alternatives are timed once for each shape, and used only where they clearly win.
`torch.use_deterministic_algorithms(True)` keeps to the default kernels, and so to the same bits in every process.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers.pytorch_utils import Conv1D

T = TypeVar("T")
Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # ([rows, in], [out, in], [out]) -> [rows, out]

SMALLEST_TUNED = 1 << 16  # weights
CLEAR_WIN = 0.9  # of the default's time
TRIAL_BYTES = 48 << 20  # more than a processor's cache
_STOCK_PACKAGES = "transformers.models.", "transformers.activations", "transformers.pytorch_utils", "torch.nn.modules."
_chosen: dict[tuple[Any, ...], Any] = {}


def is_stock(module: nn.Module) -> bool:
    """Whether computing a module's function ourselves would bypass nothing: no adapter, hook or offloading."""
    return (
        type(module).__module__.startswith(_STOCK_PACKAGES)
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
        return fastest(len(x), weight)(x, weight, bias).detach()  # autograd would forbid changing a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            linear(grad, weight.t(), None) if ctx.needs_input_grad[0] else None,
            grad.t() @ x if ctx.needs_input_grad[1] else None,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _has_gaps(weight: Tensor) -> bool:
    return not (weight.is_contiguous() or weight.t().is_contiguous())


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN compiles for a millisecond or two at each new shape, and routing gives every unit its own number of rows.
    rows = len(x)
    if spare := -rows % (1 if rows <= 64 else max(8, 1 << (rows.bit_length() - 7))):
        x = torch.cat([x, x[:spare]])  # padding would first fill all of the result
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")[:rows]


def _rows_by_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One product as a batch of them: each core reads its own part of the weight."""
    parts, (outputs, inputs) = torch.get_num_threads(), weight.shape
    if weight.stride(1) == 1:
        y = torch.bmm(x.expand(parts, -1, -1), weight.view(parts, -1, inputs).mT).transpose(0, 1).flatten(1)
    else:
        y = torch.bmm(x.unflatten(1, (parts, -1)).transpose(0, 1), weight.t().view(parts, -1, outputs)).sum(0)
    return y if bias is None else y.add_(bias)


def _by_parts(weight: Tensor, bias: Tensor | None, x: Tensor, y: Tensor, upright: bool = False) -> Callable[[], Any]:
    """`_rows_by_parts`, bound to two vectors. Which way up the vector is faster depends on the processor."""
    parts, (outputs, inputs) = torch.get_num_threads(), weight.shape
    if weight.stride(1) == 1:
        blocks, row = weight.view(parts, -1, inputs), x.view(1, 1, inputs).expand(parts, -1, -1)
        operands = (blocks, x.view(1, inputs, 1).expand(parts, -1, -1)) if upright else (row, blocks.mT)
        shape = (parts, -1, 1) if upright else (parts, 1, -1)
        if bias is None:
            return partial(torch.bmm, *operands, out=y.view(shape))
        return partial(torch.baddbmm, bias.view(shape), *operands, out=y.view(shape))
    pieces, rows, columns = y.new_empty(parts, 1, outputs), x.view(parts, 1, -1), weight.t().view(parts, -1, outputs)

    def summed() -> None:
        torch.sum(torch.bmm(rows, columns, out=pieces), (0, 1), out=y)
        if bias is not None:
            y.add_(bias)

    return summed


def _through(kernel: Kernel, weight: Tensor, bias: Tensor | None, x: Tensor, y: Tensor) -> Callable[[], Any]:
    row, out = x[None], y[None]
    return lambda: out.copy_(kernel(row, weight, bias))


def _one_row_by_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty(1, len(weight))
    _by_parts(weight, bias, x[0].contiguous(), y[0], upright=True)()
    return y


def _as_columns(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With the weight on the left, a few tokens need no repacking of it. They go in whole vector registers."""
    rows = len(x)
    if spare := -rows % (4 if rows <= 4 else 8):
        x = torch.constant_pad_nd(x, (0, 0, 0, spare))
    y = torch.mm(weight, x.t()).t()[:rows].contiguous()
    return y if bias is None else y.add_(bias)


def _pieces(weight: Tensor, size: int) -> Sequence[Tensor]:
    """Contiguous pieces of about `size` numbers."""
    axis = int(weight.stride(1) != 1)
    return weight.split(max(1, size // weight.shape[1 - axis]), axis)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For half precision on a processor that has no instructions for it, where the default can be 100 times slower."""
    pieces, wide = _pieces(weight, 1 << 21), x.float()
    if weight.stride(1) == 1:
        y = torch.cat([F.linear(wide, piece.float()) for piece in pieces], 1)
    else:
        y = wide.new_zeros(len(x), len(weight))
        for part, piece in zip(wide.split(pieces[0].shape[1], 1), pieces, strict=True):
            y.addmm_(part, piece.t().float())
    return (y if bias is None else y.add_(bias)).to(x.dtype)


_KERNELS: tuple[Kernel, ...] = F.linear, _onednn, _rows_by_parts
_BINDERS: tuple[Callable[..., Callable[[], Any]], ...] = (
    partial(_through, F.linear),
    partial(_through, _onednn),
    _by_parts,
    partial(_by_parts, upright=True),
)


def bind(weight: Tensor, bias: Tensor | None, x: Tensor, y: Tensor, alike: Iterable[Tensor] = ()) -> Callable[[], Any]:
    """A function that sets the vector `y` to `weight @ x + bias`, for whatever is in them by then.

    Kernels are timed on the weights `alike` in turn. One weight alone would stay in the processor's cache.
    """
    if weight.numel() < SMALLEST_TUNED:
        return _BINDERS[0](weight, bias, x, y)

    others: list[Tensor] = []

    def trial(binder: Callable[..., Callable[[], Any]]) -> Callable[[], Any]:
        if not others:
            others.extend(islice(alike, 1 + TRIAL_BYTES // weight.nbytes))
        products = [binder(other, None, x, y) for other in others or [weight]]
        return lambda: [product() for product in products]

    return _choose("bound", weight, _BINDERS, trial)(weight, bias, x, y)


def fastest(rows: int, weight: Tensor) -> Kernel:
    rows = 1 if rows == 1 else 6 if rows <= 12 else 28 if rows <= 64 else 256
    if (known := _chosen.get(_key(rows, weight))) is not None:
        return known
    kernels = _KERNELS[:2] if rows > 64 else (*_KERNELS, _one_row_by_parts if rows == 1 else _as_columns)
    samples = [weight.detach()]
    if weight.element_size() == 2 and rows > 1:
        kernels = *kernels, _in_float32
        if rows > 64:  # a kernel that lacks the instructions would take minutes over a large weight
            samples = [_pieces(samples[0], 1 << 19)[0]]
    elif 1 < rows <= 64 and not _has_gaps(weight):  # reading it is most of the work, so it must not stay in cache
        samples += [samples[0].clone() for _ in range(min(TRIAL_BYTES // weight.nbytes, 64))]
    x = weight.new_ones(rows, samples[0].shape[1])
    return _choose(rows, weight, kernels, lambda kernel: lambda: [kernel(x, sample, None) for sample in samples])


def _key(use: object, weight: Tensor) -> tuple[Any, ...]:
    return use, weight.shape, weight.stride(), weight.dtype, torch.get_num_threads()


def _choose(use: object, weight: Tensor, options: Sequence[T], trial: Callable[[T], Callable[[], Any]]) -> T:
    """The first option, unless another's trial is clearly faster. The answer is kept for all weights like this one."""
    key = _key(use, weight)
    if key not in _chosen:
        if _has_gaps(weight):  # a slice of a fused weight, over which oneDNN's reference code would take seconds
            options = [option for option in options if option not in (_onednn, _BINDERS[1])]
        _chosen[key] = options[0] if weight.dtype == torch.float64 else _race(options, trial)
    return _chosen[key]


def _race(options: Sequence[T], trial: Callable[[T], Callable[[], Any]]) -> T:
    runs = {options[0]: trial(options[0])}
    for option in options[1:]:
        with suppress(RuntimeError, AttributeError):  # not in this build, or not for this shape or dtype
            (run := trial(option))()
            runs[option] = run
    times, deadline = dict.fromkeys(runs, float("inf")), time.perf_counter() + 0.05
    for attempt in range(20):
        for option, run in runs.items():
            start = time.perf_counter()
            run()
            times[option] = min(times[option], time.perf_counter() - start)
        runs = {option: run for option, run in runs.items() if times[option] < 10 * min(times.values())}
        if attempt > 1 and time.perf_counter() > deadline:
            break
    times[options[0]] *= CLEAR_WIN
    return min(times, key=times.__getitem__)
