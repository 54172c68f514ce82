"""Coordinates in which one learning rate suits every router and bypass.

Their inputs have outlier dimensions, and their outputs differ a hundredfold in size from layer to layer. So a step is
taken on each layer as if its inputs were standardised and its outputs had a spread of 1, and then mapped back.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from hf_mod.model.routers import Affine

BIAS_GAIN = 3.0
GAINS = {"router": 2.0, "up": 2.0}


class Coordinates:
    """`step` is [outputs, inputs + 1]: the move of a layer's weight and bias, in the scaled coordinates."""

    def __init__(self, layer: Affine) -> None:
        outputs, inputs = layer.weight.shape
        self.layer, self.step = layer, nn.Parameter(layer.weight.new_zeros(outputs, inputs + 1))
        self.mean, self.spread = layer.weight.new_zeros(inputs), layer.weight.new_ones(inputs)
        self.scale = layer.weight.new_zeros(())

    def fit(self, x: Tensor, y: Tensor, gain: float) -> None:
        spread, size = x.std(0), y.var(0).mean().sqrt()
        self.mean, self.spread = x.mean(0), spread + 0.05 * spread.mean() + 1e-6
        self.scale = gain * torch.where(size > 0, size, 0.1)

    @property
    def frame(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "spread": self.spread, "scale": self.scale}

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


@torch.no_grad()
def find_coordinates(routes: nn.Module, probe: Callable[[], object]) -> dict[str, Coordinates]:
    """`probe` runs the model on a little text. A layer that it misses keeps a scale of 0, and so is not trained."""
    names = {module: name for name, module in routes.named_modules() if isinstance(module, Affine)}
    found = {name: Coordinates(layer) for layer, name in names.items()}

    def watch(layer: Affine, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if len(output) > 1:
            gain = GAINS.get(names[layer].rpartition(".")[2], 1.0)
            found[names[layer]].fit(inputs[0].to(output.dtype), output, gain)

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(watch))
        probe()
    return found
