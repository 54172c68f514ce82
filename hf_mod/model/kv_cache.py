"""The one interface to a layer's keys and values. The reference, the engines and the runtime go through it."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import Cache

from .batch import Batch, Tokens
from .families import Shape


class Slots(NamedTuple):
    """Where an engine's kernels find one layer's keys and values, with capacity for a pass's new tokens.

    Without `entries`, the buffers are [rows, heads, capacity, head_dim], and a token lies at its column. With them,
    they are [1, heads, capacity, head_dim] for all rows together. For int8, see `kv_dtypes`.
    """

    keys: Tensor
    values: Tensor
    entries: Tensor | None = None  # [rows, columns] of int32: each token's slot, or -1
    next_free: int | None = None  # the slot for the next token that runs; None if `entries` has the new tokens' already


class Keys(NamedTuple):
    """What attention reads: keys and values as stored, [lines, heads, longest, head_dim], and their order, or -1."""

    keys: Tensor
    values: Tensor
    order: Tensor
    lines: Tensor | None = None  # which of them were asked for, if not all


class KVLayer(ABC):
    """The reference calls `write` and `read`. An engine calls `reserve`, fills the slots, and calls `commit`."""

    kv_dtype: torch.dtype | None = None  # what the next pass stores. None leaves that to its engine.
    drops_tokens = False  # whether a token that skips attention leaves nothing here
    entries: Tensor | None = None  # [rows, columns]: each token's slot, or -1. None if a token lies at its column.

    @abstractmethod
    def write(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        """Take a pass's keys and values, [count, heads, head_dim] in any dtype, which are those of `tokens`."""

    @abstractmethod
    def read(self, batch: Batch, rows: Tensor | None) -> Keys:
        """All that these rows hold, or every row for None. Unless the layer `drops_tokens`, a key is at its column."""

    @abstractmethod
    def reserve(self, batch: Batch, shape: Shape, dtype: torch.dtype, ahead: int = 0) -> Slots:
        """Buffers that must grow get `ahead` more slots."""

    @abstractmethod
    def commit(self, batch: Batch, slots: Slots) -> None:
        """The pass has filled `slots`, and has moved their `next_free` on."""


class Ledger(Protocol):
    """With `hold_budget`, a cache's first layer also keeps the accounts."""

    def last_debts(self, batch: Batch, units: int) -> Tensor:
        """[rows, units]: each row's debts after its cached tokens."""

    def add_debts(self, batch: Batch, debts: Tensor) -> None:
        """Keep the debts after each of the pass's tokens, [tokens, units], so that a text can go on from any."""


def cache_bytes(cache: Cache, widest: torch.dtype = torch.float64) -> int:
    """The memory that a cache, routed or stock, has allocated, or would with keys and values no wider than `widest`."""
    total = 0
    for layer in cache.layers:
        for name in "keys", "values", "entries", "debts":
            if (tensor := getattr(layer, name, None)) is not None:
                size = min(tensor.itemsize, widest.itemsize) if name in ("keys", "values") else tensor.itemsize
                total += tensor.untyped_storage().nbytes() // tensor.itemsize * size
    return total
