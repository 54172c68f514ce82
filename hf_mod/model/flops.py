"""What a token costs. A multiply-add is two FLOPs; norms, activations and biases are not counted."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from .families import Shape, family_named

CONTEXT = 512  # the length at which a budget is defined, unless the model reads fewer tokens


class Unit(NamedTuple):
    """A part of a layer that runs or is skipped as one: its "attention", its "mlp", or the whole "block".

    "experts" is an MLP that runs in part: each expert that a token picks may be a no-op.
    """

    layer: int
    kind: str

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.layer}"

    @property
    def attends(self) -> bool:
        return self.kind in ("attention", "block")


class Costs:
    """FLOPs for one token under a `MoDConfig`. The arguments may be numbers or tensors."""

    as_saved = False  # count a wrapped fused projection as a plain one, which it will be once training is over

    def __init__(self, config: PreTrainedConfig) -> None:
        self.shape = shape = Shape.of(config.text_config)
        self.units: list[Unit] = config.routed_units()
        self.keep_kv: bool = config.keep_kv
        self.query = 2 * shape.width * shape.heads * shape.head_dim  # the output projection costs the same
        self.kv = 4 * shape.width * shape.kv_heads * shape.head_dim
        self.per_key = 4 * shape.heads * shape.head_dim
        self.mlp = (6 if family_named(config.text_config.model_type).gated else 4) * shape.width * shape.mlp_width
        self.active_experts = 6 * shape.width * shape.expert_width * shape.experts_per_token
        self.expert_router = 2 * shape.width * shape.experts
        self.no_op_router = 2 * shape.width * shape.experts_per_token
        self.head = 2 * shape.width * config.text_config.vocab_size
        self.router = 2 * shape.width + 2 * (shape.width + 1) * config.predictor_width
        self.bypass = 4 * shape.width * config.bypass_rank
        self.context = context = min(CONTEXT, config.text_config.max_position_embeddings)
        by_window = {
            window: sum(min(seen, window or seen) for seen in range(1, context + 1)) / context
            for window in set(shape.windows)
        }
        self._mean_keys = [by_window[window] for window in shape.windows]
        self.dense = sum(self.at_capacity(Unit(layer, "block"), None) for layer in range(len(shape.windows)))

    def projections(self, unit: Unit, runs: Any = None, whole_qkv: bool = False) -> Any:
        """Matrix products of a unit for a token that `runs` it (1) or not (0). None: the unit has no router.

        `whole_qkv`: a fused projection could not be sliced, so it made a query for skipped tokens too.
        """
        if unit.kind == "experts" and runs is not None:  # here `runs` is the share of its picks that are real
            return self.expert_router + self.no_op_router + runs * self.active_experts
        routing = 0 if runs is None else self.router + (1 - runs) * self.bypass
        runs = 1 if runs is None else runs
        mlp = self.expert_router + self.active_experts if unit.layer in self.shape.sparse_layers else self.mlp
        total = routing + (0 if unit.kind == "attention" else runs * mlp)
        if unit.attends:
            stored = 1 if self.keep_kv else runs
            total = total + stored * self.kv + (stored if whole_qkv else runs) * self.query + runs * self.query
        return total

    def at_capacity(self, unit: Unit, capacity: float | None) -> float:
        """Mean cost of a unit at the budget's context, if the tokens that run it are spread evenly."""
        share = 1.0 if capacity is None else capacity
        keys = self._mean_keys[unit.layer] * (1.0 if self.keep_kv else share) if unit.attends else 0.0
        return self.projections(unit, capacity) + share * keys * self.per_key

    def budget(self, capacities: Sequence[float | None]) -> float:
        """The budget that these capacities, one for each routed unit, add up to."""
        pairs = zip(self.units, capacities, strict=True)
        return (
            1 - sum(self.at_capacity(unit, None) - self.at_capacity(unit, share) for unit, share in pairs) / self.dense
        )

    def lowest_budget(self) -> float:
        return self.budget([0.0] * len(self.units))

    def solve(self, budget: float, capacities: Callable[[float], list[float | None]]) -> list[float | None]:
        """The member of a family of capacities, rising over [0, 1], that spends `budget`."""
        low, high = 0.0, 1.0
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if self.budget(capacities(middle)) <= budget else (low, middle)
        return capacities(low)
