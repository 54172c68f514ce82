"""Putting the tokens that run a unit first, so that cuBLAS can take them as one matrix."""

from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.routing import RUNS

RANKED_AT_ONCE = 2048  # tokens


@triton.jit
def slot(token: tl.tensor, runs: tl.tensor, rank: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Those that run keep their order. The others fill the rows from the end, so no total has to be known."""
    return tl.where(runs, rank - 1, tokens - 1 - token + rank).to(tl.int64)


@triton.jit(do_not_specialize=["tokens"])
def _rank(
    actions: tl.tensor, ranks: tl.tensor, index: tl.tensor, count: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    total = 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        runs = tl.load(actions + token, token < tokens, 0) == RUNS
        rank = total + tl.cumsum(runs.to(tl.int32), 0)
        tl.store(ranks + token, rank, token < tokens)
        tl.store(index + slot(token, runs, rank, tokens), token, token < tokens)
        total = tl.max(rank, 0)
    tl.store(count, total)


class Sorted:
    """Attributes:
    ranks: [tokens]: how many tokens run, up to and including each.
    index: [tokens]: the token in each sorted row.
    """

    _written: torch.cuda.Event | None = None

    def __init__(self, actions: Tensor) -> None:
        self.actions = actions
        self.ranks, self.index = (torch.empty_like(actions, dtype=torch.int32) for _ in range(2))
        self._count = torch.empty(
            1, dtype=torch.int32, device="cpu", pin_memory=actions.is_cuda
        )  # a GPU can write there
        _rank[(1,)](actions, self.ranks, self.index, self._count, len(actions), RANKED_AT_ONCE, num_warps=16)
        if actions.is_cuda:
            self._written = torch.cuda.current_stream().record_event()

    @cached_property
    def count(self) -> int:
        """How many run. This is the host's one read, and it does not wait for work that was queued after the sort."""
        self.wait()
        return int(self._count)

    def wait(self) -> None:
        if self._written is not None:
            self._written.synchronize()

    __del__ = wait  # after an error, the pinned memory must not be given out again before the kernel has written it
