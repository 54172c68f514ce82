"""Layers with 8-bit weights. Here they are unpacked for each product; an engine reads them as they are stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import MoDError

GROUP = 64  # outputs that share a scale and an offset, for each input
UNPACKED_AT_ONCE = 1 << 22  # weights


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
        flat, size = x.flatten(0, -2), max(1, UNPACKED_AT_ONCE // (GROUP * self.packed.shape[1]))
        y = torch.cat([F.linear(flat, self._unpack(part).to(x.dtype)) for part in self.packed.split(size)], 1)
        y = y[:, : self.outputs]
        return (y if self.bias is None else y + self.bias).to(x.dtype).unflatten(0, x.shape[:-1])

    @staticmethod
    def _unpack(packed: Tensor) -> Tensor:
        codes, scales, offsets = _fields(packed.transpose(0, 1))
        weight = codes.to(torch.float32, memory_format=torch.contiguous_format)
        return weight.mul_(scales).add_(offsets).flatten(1).t()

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
