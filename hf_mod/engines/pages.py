"""A layer of the cache whose keys and values lie in pages that many requests draw on."""

import torch
from torch import Tensor

from hf_mod.model.batch import Tokens
from hf_mod.model.kv_cache import RaggedLayer


class PagedLayer(RaggedLayer):
    """It lasts for one pass. `entries`, [rows, columns], has each token's slot, the new ones' too, or -1 for padding.

    `pools` are the keys' and the values', each [slots, head_dim]. A head's vector is at `slot + head * page`.
    """

    entries: Tensor

    def __init__(self, pools: tuple[Tensor, Tensor], heads: int, page: int) -> None:
        super().__init__()
        self.pools, self.page = pools, page
        self._heads = torch.arange(heads, device=pools[0].device) * page

    def append(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        places = self.entries[:, tokens.batch.past :].flatten()[tokens.cells, None] + self._heads
        for pool, new in zip(self.pools, (keys, values), strict=True):
            pool[places] = new.to(pool.dtype)

    def read(self, rows: Tensor | None, column_order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        entries, order = (self.entries, column_order) if rows is None else (self.entries[rows], column_order[rows])
        places = entries.clamp(min=0)[:, None] + self._heads[:, None]
        return self.pools[0][places], self.pools[1][places], order
