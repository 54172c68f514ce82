"""Layers with 8-bit weights. Here they are unpacked for each product; an engine reads them as they are stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .decoder import Decoder
from .modules import plain_weights

GROUP = 64  # outputs that share a scale and an offset, for each input
UNPACKED_AT_ONCE = 1 << 22  # weights


def _fields(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and offsets."""
    floats = packed.view(torch.float32)
    return packed[..., :GROUP], floats[..., -2:-1], floats[..., -1:]


def _pack(weight: Tensor) -> nn.Parameter:
    """[outputs, inputs] -> [groups, inputs, GROUP + 8] bytes: the codes, then a float32 scale and offset."""
    packed = weight.new_empty(-(-len(weight) // GROUP), weight.shape[1], GROUP + 8, dtype=torch.uint8)
    if not weight.is_meta:
        filled = torch.cat([weight, weight[-1:].expand(-len(weight) % GROUP, -1)]).detach()
        groups = filled.float().unflatten(0, (-1, GROUP)).mT
        low, high = groups.aminmax(dim=-1, keepdim=True)
        codes, scales, offsets = _fields(packed)
        scales.copy_(((high - low) / 255).clamp(min=1e-30))
        offsets.copy_(low)
        codes.copy_(groups.sub_(low).div_(scales).round_())
    return nn.Parameter(packed, requires_grad=False)


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.outputs, self.packed = len(weight), _pack(weight)
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)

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


class Int8Embedding(nn.Module):
    """An embedding that a quantised head is tied to. Its vectors are float32."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.packed, self.scale = _pack(original.weight), getattr(original, "scalar_embed_scale", 1.0)  # Gemma's

    def forward(self, ids: Tensor) -> Tensor:
        (codes, scales, offsets), group = _fields(self.packed), ids // GROUP
        return (codes[group, :, ids % GROUP] * scales[group, :, 0] + offsets[group, :, 0]) * self.scale


def quantize_decoder(decoder: Decoder) -> None:
    """Put int8 layers in the place of its plain projections, and of an embedding that the head is tied to."""
    for parent in list(getattr(decoder.backbone, decoder.family.layers).modules()):
        for name, child in parent.named_children():
            if (weights := plain_weights(child)) is not None:
                setattr(parent, name, Int8Linear(*weights))
    if decoder.config.tie_word_embeddings:
        decoder.set_input_embeddings(Int8Embedding(decoder.get_input_embeddings()))
