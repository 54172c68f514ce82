"""AdamW in coordinates in which one learning rate suits every router and bypass.

Their inputs have outlier dimensions, and their outputs differ a hundredfold in size from layer to layer. So a step is
taken on each layer as if its inputs were standardised and its outputs had a spread of 1, and then mapped back.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_mod.routers import Affine

BIAS_GAIN = 10.0
UP_GAIN = 3.0
CLIP = 1.0


@dataclass
class _Coordinates:
    """`step` is [outputs, inputs + 1]: the move of the weight and the bias, in the scaled coordinates."""

    layer: Affine
    mean: Tensor
    spread: Tensor
    scale: float
    step: nn.Parameter

    def pull_gradient(self) -> None:
        weight, bias = self.layer.weight.grad, self.layer.bias.grad
        if weight is not None and bias is not None:
            centred = (weight - bias[:, None] * self.mean) / self.spread
            self.step.grad = self.scale * torch.cat([centred, BIAS_GAIN * bias[:, None]], 1)

    def push_step(self) -> None:
        weight = self.scale * self.step[:, :-1] / self.spread
        self.layer.weight.add_(weight)
        self.layer.bias.add_(self.scale * BIAS_GAIN * self.step[:, -1] - weight @ self.mean)
        self.step.zero_()
        self.step.grad = self.layer.weight.grad = self.layer.bias.grad = None


class ScaledAdam:
    def __init__(self, routes: nn.Module, probe: Callable[[], object], rate: float) -> None:
        """`probe` runs the model on a little text, which sets the coordinates. A layer that it misses is left."""
        seen: dict[Affine, tuple[Tensor, Tensor, float]] = {}

        def watch(layer: Affine, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            x = inputs[0].to(output.dtype)
            if len(x) > 1:
                spread = x.std(0)
                seen[layer] = x.mean(0), spread + 0.05 * spread.mean() + 1e-6, float(output.var(0).mean().sqrt())

        layers = {name: module for name, module in routes.named_modules() if isinstance(module, Affine)}
        hooks = [layer.register_forward_hook(watch) for layer in layers.values()]
        try:
            with torch.no_grad():
                probe()
        finally:
            for hook in hooks:
                hook.remove()
        self.coordinates = []
        for name, layer in layers.items():
            if layer in seen:
                mean, spread, size = seen[layer]
                scale = (size or 0.1) * (UP_GAIN if name.endswith(".up") else 1.0)
                step = nn.Parameter(layer.weight.new_zeros(len(layer.weight), len(mean) + 1))
                self.coordinates.append(_Coordinates(layer, mean, spread, scale, step))
        self.adam = torch.optim.Adam([c.step for c in self.coordinates], rate, betas=(0.9, 0.98))
        self.rate = rate

    @torch.no_grad()
    def step(self, share_of_rate: float) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        for coordinates in self.coordinates:
            coordinates.pull_gradient()
        norm = nn.utils.clip_grad_norm_([c.step for c in self.coordinates], CLIP)
        self.adam.param_groups[0]["lr"] = self.rate * share_of_rate
        self.adam.step()
        for coordinates in self.coordinates:
            coordinates.push_step()
        return float(norm)
