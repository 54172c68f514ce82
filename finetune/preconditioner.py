"""Preconditioner in which one learning rate suits every router and bypass.

Their inputs have outlier dimensions, and their outputs differ a hundredfold in size from layer to layer. So a step is
taken on each layer as if its inputs were standardised and its outputs had unit variance, and then mapped back.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_mod.calibration.stream import batch_of
from hf_mod.data.samples import Samples
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.model.routers import Affine, Route

BIAS_GAIN = 3.0
GAINS = {"router": 2.0, "bypass.up": 2.0}


class Preconditioner:
    """`step` is [outputs, inputs + 1]: the move of a layer's weight and bias, for standardised inputs."""

    def __init__(self, layer: Affine) -> None:
        outputs, inputs = layer.weight.shape
        self.layer, self.step = layer, nn.Parameter(layer.weight.new_zeros(outputs, inputs + 1))
        self.mean, self.std = layer.weight.new_zeros(inputs), layer.weight.new_ones(inputs)
        self.scale = layer.weight.new_zeros(())

    def fit(self, x: Tensor, gain: float) -> None:
        std, size = x.std(0), self.layer(x).var(0).mean().sqrt()
        self.mean, self.std = x.mean(0), std + 0.05 * std.mean() + 1e-6
        self.scale = gain * torch.where(size > 0, size, 0.1)

    @property
    def frame(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "spread": self.std, "scale": self.scale}  # saved runs have these names

    def pull_gradient(self) -> None:
        weight, bias = self.layer.weight.grad, self.layer.bias.grad
        if weight is not None and bias is not None:
            centred = (weight - bias[:, None] * self.mean) / self.std
            self.step.grad = self.scale * torch.cat([centred, BIAS_GAIN * bias[:, None]], 1)

    def push_step(self) -> None:
        weight = self.scale * self.step[:, :-1] / self.std
        self.layer.weight.add_(weight)
        self.layer.bias.add_(self.scale * BIAS_GAIN * self.step[:, -1] - weight @ self.mean)
        self.step.zero_()


def _inputs(route: Route, z: Tensor) -> dict[str, Tensor]:
    """What each layer of a unit's routing reads, by its name."""
    inputs = {"router": z}
    if route.predictor is not None:
        inputs |= {"predictor.hidden": z, "predictor.output": F.silu(route.predictor.hidden(z))}
    if route.bypass is not None:
        inputs |= {"bypass.down": z, "bypass.up": route.bypass.down(z)}
    return inputs


@torch.no_grad()
def fit_preconditioners(
    decoder: MoDModel, samples: Samples, prompt: bool, budget: float | None
) -> dict[str, Preconditioner]:
    """From a pass over `samples`. A unit that runs dense at `budget` keeps a scale of 0, and so is not trained."""
    routes, prefix = decoder.routing(prompt)[0], "prompt." if prompt else ""
    found = {name: Preconditioner(layer) for name, layer in routes.named_modules() if isinstance(layer, Affine)}
    hooks: dict[str, RemovableHandle] = {}

    def fit(unit: str, router: Affine, inputs: tuple[Tensor]) -> None:
        hooks[unit].remove()  # fitting calls the router too
        for name, x in _inputs(routes[unit], inputs[0].float()).items():
            found[f"{unit}.{name}"].fit(x, GAINS.get(name, 1.0))

    hooks |= {unit: route.router.register_forward_pre_hook(partial(fit, unit)) for unit, route in routes.items()}
    options = {"budget": 1.0, "prompt_budget": budget, "prompt_mask": samples.prompt} if prompt else {"budget": budget}
    try:
        decoder.decode(batch_of(decoder, samples), use_cache=False, engine="torch", **options)
    finally:
        for hook in hooks.values():
            hook.remove()
    return {prefix + name: each for name, each in found.items()}
