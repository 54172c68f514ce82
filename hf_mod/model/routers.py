"""The routing weights of one unit: what scores a token, and what stands in for the unit when it is skipped."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_mod import MoDConfig
from .flops import Unit


def full_precision(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class FullPrecision(nn.Module):
    """Stays in float32 under `model.half()` and `model.to(torch.bfloat16)`: rounding would move the thresholds."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def guarded(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            halved = result.dtype != tensor.dtype and result.dtype != full_precision(result.dtype)
            return tensor.to(result.device, torch.float32) if halved else result

        return super()._apply(guarded, recurse)


class Affine(FullPrecision):
    """A linear layer that is no `nn.Linear`, so that quantisers and LoRA's "all-linear" leave it alone."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        dtype = full_precision(torch.get_default_dtype())
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, dtype=dtype))
        self.initial_std = gain * inputs**-0.5

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):
                return F.linear(x.to(self.weight.dtype), self.weight, self.bias)
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class Predictor(nn.Module):
    """Guesses from one token whether top-k would choose it. No gradient flows back into the language model."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.hidden = Affine(width, hidden)
        self.output = Affine(hidden, 1, gain=1.7)  # SiLU leaves a spread of about 0.6

    def forward(self, z: Tensor) -> Tensor:
        return self.output(F.silu(self.hidden(z.detach())))


class Bypass(nn.Module):
    """A low-rank stand-in for a unit's update. A fresh one adds nothing."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = Affine(width, rank)
        self.up = Affine(rank, width, gain=0.0)

    def forward(self, z: Tensor) -> Tensor:
        return self.up(self.down(z))


class Route(nn.Module):
    """All three read `z`: the unit's input, normalised without the learned scale. Scores start with a spread of 1.

    For no-op experts, `router` has their rows of the mixture's router: one for each expert that a token picks.
    """

    def __init__(self, config: MoDConfig, unit: Unit) -> None:
        super().__init__()
        width = config.text_config.hidden_size
        self.random_seed = 2 * unit.layer + unit.attends if config.random_routing else None
        self.router = Affine(width, config.text_config.num_experts_per_tok if unit.kind == "experts" else 1)
        self.predictor = Predictor(width, config.predictor_width) if config.predictor_width else None
        self.bypass = Bypass(width, config.bypass_rank) if config.bypass_rank else None
