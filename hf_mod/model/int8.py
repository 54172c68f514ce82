"""Layers with 8-bit weights, on the FBGEMM kernel that PyTorch ships for 8-bit embedding bags.

A matrix-vector product is a weighted sum of the matrix's columns, which is what an embedding bag computes. Unlike the
int8 matrix kernels, this one takes float32 activations, and keeps up with memory.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .errors import MoDError
from .products import linear

GROUP = 64  # outputs that share a scale and an offset, for each input
KERNEL_ROWS = 6  # with more tokens than this, it is faster to unpack the weights for a float product
UNPACKED_AT_ONCE = 1 << 22  # weights
_kernel: Any = getattr(torch.ops.quantized, "embedding_bag_byte_rowwise_offsets", None)


@lru_cache(64)
def _bags(groups: int, inputs: int, rows: int) -> tuple[Tensor, Tensor]:
    """A bag for each token and group, that holds all of the group's inputs."""
    with torch.inference_mode(False):
        every = torch.arange(groups * inputs, dtype=torch.int32)
        return every.repeat(rows), torch.arange(0, rows * len(every) + 1, inputs, dtype=torch.int32)


def _summing(packed: Tensor, repeated: Tensor) -> Callable[[], Tensor]:
    """`repeated` is [tokens, groups, inputs]. The function gives [tokens * groups, GROUP]."""
    rows, groups, inputs = repeated.shape
    bags = _bags(groups, inputs, rows)
    return partial(_kernel.default, packed.flatten(0, 1), *bags, False, 0, False, repeated.view(-1), None, True)


def _fields(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and offsets."""
    floats = packed.view(torch.float32)
    return packed[..., :GROUP], floats[..., -2:-1], floats[..., -1:]


class Int8Linear(nn.Module):
    """`packed` is [groups, inputs, GROUP + 8] bytes: the codes, then a float32 scale and offset."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.outputs, weight = len(weight), weight.detach()
        filled = torch.cat([weight, weight[-1:].expand(-len(weight) % GROUP, -1)])
        groups = filled.float().unflatten(0, (-1, GROUP)).mT
        low, high = groups.aminmax(dim=-1, keepdim=True)
        self.packed = nn.Buffer(weight.new_empty(*groups.shape[:2], GROUP + 8, dtype=torch.uint8))
        codes, scales, offsets = _fields(self.packed)
        scales.copy_(((high - low) / 255).clamp(min=1e-30))
        offsets.copy_(low)
        codes.copy_(groups.sub_(low).div_(scales).round_())
        self.bias = None if bias is None else nn.Buffer(bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        flat, (groups, inputs, _) = x.flatten(0, -2), self.packed.shape
        if _kernel is not None and x.is_cpu and 0 < len(flat) <= KERNEL_ROWS and not x.requires_grad:
            y = _summing(self.packed, flat.float()[:, None].repeat(1, groups, 1))().view(len(flat), -1)
        else:
            size = max(1, UNPACKED_AT_ONCE // (GROUP * inputs))
            parts = [linear(flat, self._unpack(part).to(x.dtype), None) for part in self.packed.split(size)]
            y = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        y = y[:, : self.outputs]
        return (y if self.bias is None else y + self.bias).to(x.dtype).unflatten(0, x.shape[:-1])

    @staticmethod
    def _unpack(packed: Tensor) -> Tensor:
        codes, scales, offsets = _fields(packed.transpose(0, 1))
        weight = codes.to(torch.float32, memory_format=torch.contiguous_format)
        return weight.mul_(scales).add_(offsets).flatten(1).t()

    def bind_vectors(self, x: Tensor, y: Tensor, outputs: slice) -> Callable[[], Any]:
        """For the lean step: a function that sets `y` to `self(x)[outputs]`."""
        start, end, _ = outputs.indices(self.outputs)
        if _kernel is None or start % GROUP or end % GROUP:
            return lambda: y.copy_(self(x[None])[0, outputs])
        packed = self.packed[start // GROUP : end // GROUP]
        repeated, out = torch.empty(1, *packed.shape[:2], dtype=torch.float32), y.view(-1, GROUP)
        summed, bias = _summing(packed, repeated), None if self.bias is None else self.bias[outputs].view(-1, GROUP)

        def product() -> None:
            repeated.copy_(x)
            if bias is None:
                out.copy_(summed())
            else:
                torch.add(summed(), bias, out=out)

        return product

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise MoDError("A quantised model cannot be saved. Save the original, and quantise it after loading.")


class Int8Embedding(nn.Module):
    """An embedding that is tied to a quantised head."""

    def __init__(self, head: Int8Linear, original: nn.Embedding) -> None:
        super().__init__()
        self.head = head
        self.scale = nn.Buffer(torch.as_tensor(getattr(original, "embed_scale", 1.0)).to(original.weight))  # Gemma's

    def forward(self, ids: Tensor) -> Tensor:
        (codes, scales, offsets), group = _fields(self.head.packed), ids // GROUP
        rows = codes[group, :, ids % GROUP] * scales[group, :, 0] + offsets[group, :, 0]
        return rows.to(self.scale.dtype) * self.scale
