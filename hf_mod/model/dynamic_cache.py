"""The KV cache that `generate()` carries: Transformers' `Cache`, over layers that own their storage."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, StaticCache
from transformers.cache_utils import DynamicLayer

from .batch import Batch, Tokens
from .configuration_mod import MoDConfig
from .errors import MoDError
from .families import Shape
from .kv_cache import Keys, KVLayer, Slots
from .kv_dtypes import cast, stored_size


class Skim(NamedTuple):
    """What a cache remembers of skimmed prompts, so as to deepen them on demand or read them again."""

    ids: Tensor  # [rows, tokens]
    readings: list[Any]  # each row's `Reading`
    follows: bool  # whether the cache still ends with the answers to those prompts

    def of_rows(self, rows: Tensor) -> "Skim":
        rows = torch.arange(len(self.ids))[rows.cpu()]
        return self._replace(ids=self.ids[rows], readings=[copy.copy(self.readings[row]) for row in rows])


def _with_spare(entries: int) -> int:
    return entries + max(min(entries // 8, 16), entries // 32)


def _front(index: int) -> Any:
    """The used part of one of a layer's two buffers, as an attribute. Setting it gives the buffers up."""

    def read(layer: "ContiguousLayer") -> Tensor | None:
        return layer._set[index] if layer._buffers is None else layer._buffers[index].narrow(2, 0, layer._used)

    def write(layer: "ContiguousLayer", value: Tensor | None) -> None:
        layer._release_buffers()
        layer._set = (layer._set[0], value) if index else (value, layer._set[1])

    return property(read, write)


class ContiguousLayer(DynamicLayer, KVLayer):
    """Keys and values, [rows, heads, tokens, head_dim], at the front of buffers with a little spare capacity."""

    keys: Tensor = _front(0)
    values: Tensor = _front(1)
    debts: Tensor | None = None  # in the first layer, with `hold_budget`: [rows, tokens, units], on the CPU
    settled: int | None = None  # in the first layer, with a prompt budget: see `prompts.note_prompt`
    skim: Skim | None = None  # in the first layer, with question routing
    _buffers: tuple[Tensor, Tensor] | None = None
    _used = 0
    _set: tuple[Tensor | None, Tensor | None] = None, None  # keys and values while there are no buffers

    @property
    def stored(self) -> int:
        if self._buffers is not None:
            return self._used
        return self.keys.shape[2] if self.is_initialized and self.keys.ndim == 4 else 0

    def get_seq_length(self) -> int:
        return self.stored

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        used, added = self.stored, key_states.shape[2]
        # Autograd needs earlier steps left as they were, even for a query's gradient.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            if used:
                self.keys, self.values = cast(self.keys, key_states.dtype), cast(self.values, key_states.dtype)
            return super().update(key_states, value_states)
        keys, values = self._grow(key_states.shape, key_states.dtype, key_states.device)
        keys.narrow(2, used, added).copy_(key_states)
        values.narrow(2, used, added).copy_(value_states)
        self._used += added
        return self.keys, self.values

    def _grow(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, ahead: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The whole buffers, with capacity for new keys of this shape, and if they have to grow, for `ahead` more."""
        buffers, used = self._buffers, self.stored
        rows, heads, added, head_dim = shape
        if buffers is not None and buffers[0].dtype == dtype and buffers[0].device == device:
            held = buffers[0].shape
            writable = torch.is_inference_mode_enabled() or not buffers[0].is_inference()
            if held[2] >= used + added and (held[0], held[1], held[3]) == (rows, heads, head_dim) and writable:
                return buffers
        if used and self.keys.dtype != dtype:
            self.keys, self.values = cast(self.keys, dtype), cast(self.values, dtype)
        if used and (self.keys.shape[:2], self.keys.shape[3]) != ((rows, heads), head_dim):
            raise MoDError(f"The cache holds keys of shape {list(self.keys.shape)}, which {list(shape)} cannot follow.")
        size = rows, heads, _with_spare(used + added) + ahead, head_dim
        keys, values = (torch.empty(size, dtype=dtype, device=device) for _ in range(2))
        if used:
            keys[:, :, :used], values[:, :, :used] = self.keys, self.values
        self._buffers, self._used, self._set = (keys, values), used, (None, None)
        self.device, self.is_initialized = device, True
        return keys, values

    def write(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        self.update(*(tokens.batch.unflatten(each).transpose(1, 2) for each in self._as_stored(keys, values)))

    def _as_stored(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        dtype = self.kv_dtype or keys.dtype
        return cast(keys, dtype), cast(values, dtype)

    def read(self, batch: Batch, rows: Tensor | None) -> Keys:
        return Keys(self.keys, self.values, batch.column_order, rows)

    def reserve(self, batch: Batch, shape: Shape, dtype: torch.dtype, ahead: int = 0) -> Slots:
        self._check_length(batch)
        size = batch.rows, shape.kv_heads, batch.length, stored_size(shape.head_dim, dtype)
        buffers = self._grow(size, dtype, batch.device, ahead)
        if batch.cells is not None:  # padding gets no share of attention, but no share of NaN is NaN
            for buffer in buffers:
                buffer.narrow(2, batch.past, batch.length).zero_()
        return Slots(*buffers)

    def commit(self, batch: Batch, slots: Slots) -> None:
        self._used += batch.length

    def buffers(self) -> tuple[Tensor, Tensor]:
        """The whole buffers, after a pass, or after `reserve`."""
        assert self._buffers is not None
        return self._buffers

    def _check_length(self, batch: Batch) -> None:
        if self.get_seq_length() != batch.past:
            raise MoDError(
                "The cache's layers hold different numbers of tokens: a pass was cut short. Start a new one."
            )

    def _release_buffers(self) -> None:
        self._set, self._buffers = (self.keys, self.values), None

    def __copy__(self) -> "ContiguousLayer":
        twin = object.__new__(type(self))
        twin.__dict__ = dict(self.__dict__)
        twin._release_buffers()  # two layers must not write into one buffer
        twin.skim = self.skim and self.skim.of_rows(torch.arange(len(self.skim.ids)))
        return twin

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def last_debts(self, batch: Batch, units: int) -> Tensor:
        last = batch.column_order[:, : batch.past].argmax(1).cpu()
        return self._debts_up_to(batch.past, batch.rows, units)[torch.arange(batch.rows), last]

    def add_debts(self, batch: Batch, debts: Tensor) -> None:
        new = debts.new_zeros(batch.rows * batch.length, debts.shape[1])
        new[batch.tokens.cells.cpu()] = debts
        earlier = self._debts_up_to(batch.past, batch.rows, debts.shape[1])
        self.debts = torch.cat([earlier, new.unflatten(0, (batch.rows, batch.length))], 1)

    def _debts_up_to(self, tokens: int, rows: int, units: int) -> Tensor:
        """`debts`, with zeros for the tokens that ran while the budget was not held."""
        debts = torch.zeros(rows, 0, units, dtype=torch.float64) if self.debts is None else self.debts
        return debts if debts.shape[1] == tokens else torch.constant_pad_nd(debts, (0, 0, 0, tokens - debts.shape[1]))

    def crop(self, tokens_to_remove: int) -> None:
        self._crop(tokens_to_remove)
        if self.skim is not None and tokens_to_remove:
            self.skim = self.skim._replace(ids=self.skim.ids[:, : self.get_seq_length()], follows=False)
        if self.settled is not None:
            self.settled = min(self.settled, self.get_seq_length())
        if self.debts is not None:
            self.debts = self.debts[:, : self.get_seq_length()]

    def _crop(self, tokens_to_remove: int) -> None:
        if self._buffers is None or tokens_to_remove > 0:
            super().crop(tokens_to_remove)
        else:
            self._used = max(0, self._used + int(tokens_to_remove))

    def batch_select_indices(self, indices: Tensor) -> None:
        indices = torch.as_tensor(indices)
        self._select(indices)
        self.skim = self.skim and self.skim.of_rows(indices)
        if self.debts is not None:
            self.debts = self.debts[indices.cpu()]

    def _select(self, indices: Tensor) -> None:
        if self.is_initialized:
            indices = indices.to(self.keys.device)
            self.keys, self.values = self.keys[indices], self.values[indices]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._repeat(repeats)
        self.skim = self.skim and self.skim.of_rows(torch.arange(len(self.skim.ids)).repeat_interleave(repeats))
        if self.debts is not None:
            self.debts = self.debts.repeat_interleave(repeats, dim=0)

    def _repeat(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)

    def reset(self) -> None:
        self.debts = self.settled = self.skim = None
        super().reset()


class RaggedLayer(ContiguousLayer):
    """For dropped K/V. All rows draw on one pool, [1, heads, entries, head_dim], so a skipped token takes no memory.

    `entries`, [rows, tokens seen], says where in the pool each token is, or -1. Beams share their common past.
    """

    drops_tokens = True

    def write(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        batch = tokens.batch
        new = torch.full((batch.rows, batch.length), -1, dtype=torch.int32, device=keys.device)
        if tokens.count:
            keys, values = self._as_stored(keys, values)
            end = super().update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])[0].shape[2]
            new.view(-1)[tokens.cells] = torch.arange(end - tokens.count, end, dtype=torch.int32, device=keys.device)
        self.entries = new if self.entries is None else torch.cat([self.entries, new], 1)

    def read(self, batch: Batch, rows: Tensor | None) -> Keys:
        assert self.entries is not None
        order = batch.column_order
        if len(self.entries) == 1:
            return Keys(self.keys, self.values, order[self.entries >= 0][None])
        entries, order = (self.entries, order) if rows is None else (self.entries[rows], order[rows])
        stored = entries >= 0
        columns = stored.argsort(dim=1, descending=True, stable=True)[:, : int(stored.sum(1).max())]
        entries = entries.gather(1, columns)
        order = order.gather(1, columns).masked_fill(entries < 0, -1)
        index = entries.clamp(min=0)
        return Keys(self.keys[0][:, index].transpose(0, 1), self.values[0][:, index].transpose(0, 1), order)

    def reserve(self, batch: Batch, shape: Shape, dtype: torch.dtype, ahead: int = 0) -> Slots:
        self._check_length(batch)
        entries = torch.full((batch.rows, batch.past + batch.length), -1, dtype=torch.int32, device=batch.device)
        if self.entries is not None and batch.past:
            if len(self.entries) != batch.rows:
                raise MoDError(f"The cache holds {len(self.entries)} sequences, and the input has {batch.rows}.")
            entries[:, : batch.past] = self.entries
        size = 1, shape.kv_heads, len(batch.order), stored_size(shape.head_dim, dtype)
        return Slots(*self._grow(size, dtype, batch.device, ahead), entries, self.stored)

    def commit(self, batch: Batch, slots: Slots) -> None:
        assert slots.next_free is not None
        self.entries, self._used = slots.entries, slots.next_free
        if slots.keys.shape[2] > _with_spare(self._used):  # it was reserved for tokens that then skipped the layer
            self._release_buffers()
            self._grow((1, self.keys.shape[1], 0, self.keys.shape[3]), self.keys.dtype, self.keys.device)

    def _retain(self, entries: Tensor) -> None:
        """Take `entries` as the new table, and free whatever it no longer points to."""
        stored = entries >= 0
        live, renumbered = entries[stored].unique(return_inverse=True)
        self.entries = entries.masked_scatter(stored, renumbered.to(entries.dtype))
        if self.is_initialized and len(live) < self.keys.shape[2]:
            self.keys, self.values = self.keys[:, :, live], self.values[:, :, live]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raise MoDError("This cache holds only the tokens that a routed model kept. A dense model cannot continue it.")

    def get_seq_length(self) -> int:
        """Tokens seen, not entries stored: `generate` slices its input by this."""
        return 0 if self.entries is None else self.entries.shape[1]

    def _crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise MoDError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}.")
        if tokens_to_remove and self.entries is not None:
            self._retain(self.entries[:, : int(tokens_to_remove)])

    def _select(self, indices: Tensor) -> None:
        if self.entries is not None:
            self._retain(self.entries[indices.to(self.entries.device)])

    def _repeat(self, repeats: int) -> None:
        if self.entries is not None:
            self.entries = self.entries.repeat_interleave(repeats, dim=0)

    def reset(self) -> None:
        self.entries = None
        super().reset()


def prepare_cache(config: MoDConfig, cache: Cache | None) -> Cache:
    """A cache with the layers that this model needs. An empty `DynamicCache` is taken over in place."""
    ragged = () if config.keep_kv else config.routed_layers
    kinds = [RaggedLayer if i in ragged else ContiguousLayer for i in range(config.text_config.num_hidden_layers)]
    if cache is None:
        return Cache(layers=[kind() for kind in kinds])
    if isinstance(cache, Cache) and [type(layer) for layer in cache.layers] == kinds:
        return cache
    if not isinstance(cache, Cache) or cache.offloading or not all(isinstance(x, DynamicLayer) for x in cache.layers):
        raise MoDError(f"A routed model cannot use this {type(cache).__name__}. Pass an empty DynamicCache, or none.")
    if cache.get_seq_length():
        raise MoDError("This cache was filled by another kind of model. Pass one that this model returned, or none.")
    cache.layers, cache.layer_class_to_replicate = [kind() for kind in kinds], None
    return cache


def is_static(cache: Cache | None) -> bool:
    """Transformers' own `StaticCache` is not ours to fill: it goes to the backbone, with routing off."""
    return isinstance(cache, StaticCache)


def is_skimmed(cache: Cache | None) -> bool:
    return any(getattr(layer, "skim", None) is not None for layer in getattr(cache, "layers", [])[:1])
