"""Cache layers: one that grows in place, and one that holds only the tokens that ran."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .batch import Tokens
from .configuration_mod import MoDConfig
from .errors import MoDError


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


class ContiguousLayer(DynamicLayer):
    """Keys and values, [rows, heads, tokens, head_dim], at the front of buffers that have a little room to spare."""

    keys: Tensor = _front(0)
    values: Tensor = _front(1)
    debts: Tensor | None = None  # in the first layer, with `hold_budget`: [rows, tokens, units], on the CPU
    settled: int | None = None  # in the first layer, with a prompt budget: see `prompts.note_prompt`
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
                self.keys, self.values = self.keys.to(key_states.dtype), self.values.to(key_states.dtype)
            return super().update(key_states, value_states)
        keys, values = self.reserve(key_states.shape, key_states.dtype, key_states.device)
        keys.narrow(2, used, added).copy_(key_states)
        values.narrow(2, used, added).copy_(value_states)
        self.advance(added)
        return self.keys, self.values

    def reserve(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, ahead: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The whole, contiguous buffers, with room for new keys of this shape. Whoever fills it calls `advance`.

        If they have to grow, they get room for `ahead` more tokens than usual.
        """
        room, used = self._buffers, self.stored
        rows, heads, added, head_dim = shape
        if room is not None and room[0].dtype == dtype and room[0].device == device:
            held = room[0].shape
            writable = torch.is_inference_mode_enabled() or not room[0].is_inference()
            if held[2] >= used + added and (held[0], held[1], held[3]) == (rows, heads, head_dim) and writable:
                return room
        if used and (self.keys.shape[:2], self.keys.shape[3]) != ((rows, heads), head_dim):
            raise MoDError(f"The cache holds keys of shape {list(self.keys.shape)}, which {list(shape)} cannot follow.")
        size = rows, heads, _with_spare(used + added) + ahead, head_dim
        keys, values = (torch.empty(size, dtype=dtype, device=device) for _ in range(2))
        if used:
            keys[:, :, :used], values[:, :, :used] = self.keys, self.values
        self._buffers, self._used, self._set = (keys, values), used, (None, None)
        self.device, self.is_initialized = device, True
        return keys, values

    def advance(self, added: int) -> None:
        self._used += added

    def _release_buffers(self) -> None:
        self._set, self._buffers = (self.keys, self.values), None

    def __copy__(self) -> "ContiguousLayer":
        twin = object.__new__(type(self))
        twin.__dict__ = dict(self.__dict__)
        twin._release_buffers()  # two layers must not write into one buffer
        return twin

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def debts_up_to(self, tokens: int, rows: int, units: int) -> Tensor:
        """`debts`, with zeros for the tokens that ran while the budget was not held."""
        debts = torch.zeros(rows, 0, units, dtype=torch.float64) if self.debts is None else self.debts
        return debts if debts.shape[1] == tokens else torch.constant_pad_nd(debts, (0, 0, 0, tokens - debts.shape[1]))

    def crop(self, tokens_to_remove: int) -> None:
        self._crop(tokens_to_remove)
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
        if self.debts is not None:
            self.debts = self.debts[indices.cpu()]

    def _select(self, indices: Tensor) -> None:
        if self.is_initialized:
            indices = indices.to(self.keys.device)
            self.keys, self.values = self.keys[indices], self.values[indices]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._repeat(repeats)
        if self.debts is not None:
            self.debts = self.debts.repeat_interleave(repeats, dim=0)

    def _repeat(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)

    def reset(self) -> None:
        self.debts = self.settled = None
        super().reset()


class RaggedLayer(ContiguousLayer):
    """For dropped K/V. All rows draw on one pool, [1, heads, entries, head_dim], so a skipped token takes no room.

    `entries`, [rows, tokens seen], says where in the pool each token is, or -1. Beams share their common past.
    """

    entries: Tensor | None = None

    def append(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        """Note a step's tokens, and store `keys` and `values`, [count, heads, head_dim], for those that ran."""
        batch = tokens.batch
        new = torch.full((batch.rows, batch.length), -1, dtype=torch.int32, device=keys.device)
        if tokens.count:
            end = super().update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])[0].shape[2]
            new.view(-1)[tokens.cells] = torch.arange(end - tokens.count, end, dtype=torch.int32, device=keys.device)
        self.entries = new if self.entries is None else torch.cat([self.entries, new], 1)

    def trim(self) -> None:
        """Give back room that was reserved for tokens which then skipped the layer."""
        if self._buffers is not None and self._buffers[0].shape[2] > _with_spare(self._used):
            self._release_buffers()
            self.reserve((1, self.keys.shape[1], 0, self.keys.shape[3]), self.keys.dtype, self.keys.device)

    def read(self, rows: Tensor | None, column_order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values of these rows, [rows, heads, longest, head_dim], and their order (-1 in an empty slot)."""
        assert self.entries is not None
        if len(self.entries) == 1:
            return self.keys, self.values, column_order[self.entries >= 0][None]
        entries, order = (self.entries, column_order) if rows is None else (self.entries[rows], column_order[rows])
        stored = entries >= 0
        columns = stored.argsort(dim=1, descending=True, stable=True)[:, : int(stored.sum(1).max())]
        entries = entries.gather(1, columns)
        order = order.gather(1, columns).masked_fill(entries < 0, -1)
        index = entries.clamp(min=0)
        return self.keys[0][:, index].transpose(0, 1), self.values[0][:, index].transpose(0, 1), order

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


def cache_bytes(cache: Cache) -> int:
    """The memory that a cache, routed or stock, has allocated."""
    names = "keys", "values", "entries", "debts"
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in names]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)
