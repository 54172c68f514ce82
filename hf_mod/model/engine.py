"""What an engine is given, and what it gives back. The reference is one engine; the package registers the others."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor, nn
from transformers import Cache

from .batch import Batch
from .budget_controller import BudgetController
from .budgets import Setting
from .decoder import Decoder
from .flops import Unit
from .prompts import Prompt
from .report import Work
from .selection import Decision


@dataclass
class ForwardPass:
    """One pass through a decoder. The engine embeds the batch, runs the units, and applies the last norm."""

    batch: Batch
    units: list[Unit]
    settings: dict[Unit, Setting]  # for those of the units that are routed; a `prompt` has its own
    cache: Cache | None = None
    budget: float | None = None
    hold: BudgetController | None = None
    topk: bool = False
    learning: bool = False  # whether the routing loss is wanted
    masked: bool = False  # threshold training, which computes what is skipped too
    wants_states: bool = False
    wants_router_logits: bool = False
    replay: dict[Unit, Tensor] | None = None  # decisions, [tokens], to follow in place of the routers' own
    stream: Tensor | None = None  # if given, start from it and leave it unchanged; neither embed nor apply the norm
    prompt: Prompt | None = None
    wanted: Tensor | None = None  # [tokens], bool. In the last layer, the others need only their keys and values.
    thresholds: Tensor | None = None  # [units, tokens], added to the settings'. Rows can then differ in budget.

    @property
    def routed(self) -> Collection[Unit]:
        """The units in which any token has a router."""
        return self.settings if self.prompt is None else self.settings | self.prompt.settings

    def is_routed(self, unit: Unit) -> bool:
        """Whether any token has a router in this unit."""
        return unit in self.settings or (self.prompt is not None and unit in self.prompt.settings)


@dataclass
class Result:
    """A decision has any finite score for a token that met no router. It keeps that token, unless it was spared."""

    hidden: Tensor  # [tokens, width], in the model's dtype or a wider one
    decisions: Callable[[], dict[Unit, Decision]]  # a decode step seldom needs them, so they are built on demand
    states: list[Tensor] = field(default_factory=list)
    router_logits: list[Tensor] = field(default_factory=list)
    work: Callable[[Unit, Tensor], Work] | None = (
        None  # from a unit's decisions, if more than they ask for was computed
    )
    spared: bool = False  # whether the last layer left out the tokens that are not `wanted`
    keeps: np.ndarray | None = None  # [units, tokens]: in the routed units' rows, the decisions' `keep`, if at hand


class Engine(Protocol):
    name: str
    device_type: str | None  # "auto" does not ask an engine about tensors on another kind of device

    def refusal(self, decoder: Decoder, forward: ForwardPass, named: bool) -> str | None:
        """Why it cannot take this request, or None. Unless it was `named`, being slower is a reason too."""

    def run(self, decoder: Decoder, forward: ForwardPass) -> Result: ...

    def matmul(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """A linear layer, such as the head, on [rows, inputs]. None leaves it to the PyTorch reference."""

    def forget(self, decoder: Decoder) -> None:
        """Let go of all that would keep the decoder's weights alive: they are about to be moved or cast."""
