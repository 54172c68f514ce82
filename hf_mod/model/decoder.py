"""What passes and engines may use of `MoDModel`, which itself depends on them."""

from collections.abc import Callable, Container
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from .batch import Batch
from .budgets import Setting
from .configuration_mod import MoDConfig
from .families import Family
from .flops import Costs, Unit
from .layer_adapter import LayerAdapter


class Decoder(Protocol):
    config: MoDConfig
    backbone: PreTrainedModel
    family: Family
    costs: Costs
    routes: Any  # by a unit's name: its `Route`, or what an adapter has wrapped that in
    prompt_routes: Any
    question_router: Any
    engine: str
    kv_dtype: str
    training: bool
    gradient_checkpointing: bool
    _gradient_checkpointing_func: Callable[..., Any]

    def batch(
        self,
        input_ids: Tensor | None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Batch: ...

    def embed(
        self, batch: Batch, dtype: torch.dtype | None = None, rotary: bool = True, vectors: Tensor | None = None
    ) -> Tensor: ...

    def angles(self, x: Tensor, positions: Tensor) -> dict[str | None, tuple[Tensor, Tensor]]: ...

    def final_norm(self, x: Tensor) -> Tensor: ...

    def backbone_dtype(self) -> torch.dtype: ...

    def layer_adapters(self) -> list[LayerAdapter]: ...

    def settings(self, budget: float | None, topk: bool = False, decoding: bool = False) -> dict[Unit, Setting]: ...

    def prompt_settings(self, budget: float) -> dict[Unit, Setting]: ...

    def units(self, routed: Container[Unit]) -> list[Unit]: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def set_input_embeddings(self, value: nn.Module) -> None: ...
