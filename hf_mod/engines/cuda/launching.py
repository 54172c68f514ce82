"""What all the kernels share: tile sizes, uploads, and launches that overlap."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

TILE = 4096  # elements for one program of a kernel that is bound by memory


def padded(size: int, least: int = 1) -> int:
    """Triton's tiles have sides that are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def upload(values: Sequence[float], into: torch.Tensor) -> None:
    """Copy numbers to the device, without waiting for the work that is queued there."""
    into.copy_(torch.tensor(values, dtype=into.dtype, device="cpu", pin_memory=into.is_cuda), non_blocking=True)


def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """With `launch_pdl` (Hopper and later), a kernel starts while the one before it ends. Until it has come here, it
    may read only what no kernel of the pass writes, and may write nothing."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
