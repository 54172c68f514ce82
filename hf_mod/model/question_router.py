"""The weights of question routing: the estimates of keys and values, the router over chunks, and the gate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_mod import MoDConfig
from .families import Shape
from .routers import Affine, FullPrecision

CHUNK = 16  # tokens that are deepened together
GATE_TOKENS = 12  # at the prompt's end


class Estimator(nn.Module):
    """One linear map for each upper layer, from a skimmed token's normalised state to its values and unrotated keys.

    It is as large as the layers' own key and value projections, so it is kept in the backbone's dtype.
    """

    def __init__(self, layers: int, shape: Shape) -> None:
        super().__init__()
        self.heads = 2, shape.kv_heads, shape.head_dim
        self.weight = nn.Parameter(torch.empty(layers, 2 * shape.kv_heads * shape.head_dim, shape.width))
        self.bias = nn.Parameter(torch.empty(self.weight.shape[:2]))

    def forward(self, z: Tensor, upper_layer: int) -> tuple[Tensor, ...]:
        """Keys and values, each [tokens, heads, head_dim]."""
        both = F.linear(z, self.weight[upper_layer].to(z), self.bias[upper_layer].to(z))
        return both.unflatten(1, self.heads).unbind(1)


class HeadWeights(FullPrecision):
    """A weight for each head of each upper layer. A layer whose weights are all 0 is not looked at."""

    def __init__(self, layers: int, heads: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(layers, heads, dtype=torch.float32))

    def by_layer(self, first: int) -> dict[int, Tensor]:
        return {first + upper: self.weight[upper] for upper in self.weight.any(1).nonzero()[:, 0].tolist()}


class Gate(FullPrecision):
    """Whether a prompt is a look-up. A linear probe can give any score to a state unlike all that it was fitted on, so
    a state must also lie within `radius` of the look-ups' `centre`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.probe = Affine(2 * width, 1)
        self.centre = nn.Parameter(torch.empty(2 * width, dtype=torch.float32))
        self.radius = nn.Parameter(torch.empty((), dtype=torch.float32))

    @staticmethod
    def state(z: Tensor) -> Tensor:
        """[2 * width], from the scout's normalised stream: its last token, and the mean of its last few."""
        return torch.cat([z[-1], z[-GATE_TOKENS:].mean(0)]).float()

    def forward(self, states: Tensor) -> Tensor:
        """Above 0 where skimming is safe."""
        familiar = (states.to(self.centre) - self.centre).norm(dim=-1) < self.radius
        return self.probe(states)[..., 0].masked_fill(~familiar, -1)

    def shut(self) -> None:
        self.radius.data.zero_()


class QuestionRouter(nn.Module):
    """Attributes:
    router: Scores a chunk by how much the prompt's tail attends to it.
    readers: The heads by whose attention an answer asks for more chunks. Their weights add up to 1.
    gate: It reads the scout after `config.gate_layer` layers.
    """

    def __init__(self, config: MoDConfig) -> None:
        super().__init__()
        shape = Shape.of(config.text_config)
        upper = len(shape.windows) - config.skim_layers
        self.estimator, self.gate = Estimator(upper, shape), Gate(shape.width)
        self.router, self.readers = HeadWeights(upper, shape.heads), HeadWeights(upper, shape.heads)


def chunk_features(attention: Tensor) -> Tensor:
    """From the tail's attention on each chunk, [heads, queries, chunks], to what the router weighs, [heads, chunks]."""
    peaks = attention.square().sum(1).sqrt().sqrt()
    peaks = F.pad(peaks - peaks.median(1, keepdim=True).values, (1, 1))
    return (peaks[:, :-2] + 2 * peaks[:, 1:-1] + peaks[:, 2:]) / 4
