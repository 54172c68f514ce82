"""One text with a slot for each token's keys and values, so that any of its tokens can run any layers, in any order."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache

from .attention import rotate
from .batch import Batch
from .decoder import Decoder
from .engine import Engine, ForwardPass
from .engine_registry import choose


class CachedText:
    """`cache` has a `TableLayer` for each layer, and `slots`, [tokens] of int32, says where each token lies in them."""

    def __init__(self, decoder: Decoder, cache: Cache, ids: Sequence[int], slots: Tensor, engine: str) -> None:
        self.decoder, self.cache, self.ids, self.slots, self.engine = decoder, cache, ids, slots, engine
        self.layers = decoder.layer_adapters()
        self.ran_on: tuple[Engine, str | None] | None = None  # the engine of its last pass, and why if it fell back

    def span(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.slots.device)

    def embed(self, columns: Tensor, apart: bool = False) -> tuple[Batch, Tensor]:
        """A batch of the tokens at these rising columns, at their true positions, and their embeddings."""
        batch = Batch.of_columns(columns)
        start, end = batch.past, batch.past + batch.length
        batch.ids = torch.tensor([self.ids[start:end]], device=columns.device)
        for layer in () if apart else self.cache.layers:
            layer.point_at(self.slots[None, :end], start)
        engine = choose(self.engine, self.decoder, ForwardPass(batch, [], {}, None if apart else self.cache))
        self.ran_on = engine
        return batch, self.decoder.embed(batch, torch.float32 if engine.engine.name == "cpu" else None)

    def run(
        self, columns: Tensor, layers: range, x: Tensor | None = None, wanted: int = 0, apart: bool = False
    ) -> Tensor:
        """The stream of these tokens after `layers`, from `x` or their embeddings.

        Of the model's last layer, all but the `wanted` last tokens need only their keys and values. The text's
        first tokens can run `apart`, which leaves the cache alone.
        """
        batch, embedded = self.embed(columns, apart)
        units = [unit for unit in self.decoder.units(()) if unit.layer in layers]
        forward = ForwardPass(batch, units, {}, None if apart else self.cache, stream=embedded if x is None else x)
        if layers.stop == len(self.layers) and wanted < len(columns):
            forward.wanted = (self.span(0, len(columns)) >= len(columns) - wanted) | batch.first
        assert self.ran_on is not None
        return self.ran_on[0].run(self.decoder, forward).hidden

    def estimate(self, columns: Tensor, layers: range, states: Tensor) -> None:
        """Give these tokens estimated keys and values in `layers`, from their `states` after the skim."""
        batch, skimmed = self.embed(columns)[0], self.decoder.config.skim_layers
        z = self.layers[0].normalise(states)
        if z.is_cuda:  # its tensor cores take half precision only
            z = z.to(self.decoder.backbone_dtype())
        for index in layers:
            keys, values = self.decoder.question_router.estimator(z, index - skimmed)
            if (layer := self.layers[index]).rotates:
                keys = rotate(keys, *batch.rotary[layer.rotary_kind])
            self.cache.layers[index].write(keys, values, batch.tokens)
