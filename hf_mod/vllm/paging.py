"""Passes of our own over vLLM's paged KV cache, in which any of a text's tokens can run any layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer

from hf_mod.model.cached_text import CachedText
from hf_mod.vllm.backbone import Backbone


class Span(NamedTuple):
    """Neighbouring tokens of the request in one row of a step. To attention, each span is a request of its own."""

    row: int
    start: int
    end: int


@dataclass
class Pages:
    """One step's view of the KV cache, which has a single group of layers."""

    vllm_config: VllmConfig
    kv_cache_config: Any
    attn_groups: Any
    block_table: Tensor  # [rows, blocks]
    block_size: int

    def slots(self, row: int, length: int) -> Tensor:
        columns = torch.arange(length, device=self.block_table.device)
        return self.block_table[row, columns // self.block_size].long() * self.block_size + columns % self.block_size

    @contextmanager
    def attending(self, spans: Sequence[Span], positions: Tensor, slots: Tensor, writes: bool = True) -> Iterator[None]:
        """Within it, attention takes the tokens of these spans. It stores their keys and values only if it `writes`."""
        rows, _, ends = zip(*spans, strict=True)
        counts, device = [end - start for _, start, end in spans], self.block_table.device
        starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        lengths = torch.tensor(ends, dtype=torch.int32)
        metadata = build_attn_metadata(
            attn_groups=self.attn_groups,
            num_reqs=len(spans),
            num_tokens=len(positions),
            query_start_loc_gpu=starts.to(device),
            query_start_loc_cpu=starts,
            max_query_len=max(counts),
            seq_lens=lengths.to(device),
            max_seq_len=max(ends),
            block_tables=[self.block_table[list(rows)]],
            slot_mappings=slots[None],
            kv_cache_config=self.kv_cache_config,
            seq_lens_cpu_upper_bound=lengths,
            positions=positions,
            is_prefilling=torch.tensor(counts) > 1,
        )
        by_layer = build_slot_mappings_by_layer(slots[None], self.kv_cache_config) if writes else {}
        with set_forward_context(metadata, self.vllm_config, num_tokens=len(positions), slot_mapping=by_layer):
            yield


class PagedText(CachedText):
    """The first `len(ids)` tokens of one row. Columns are on the host, so that a prompt's states can wait there."""

    def __init__(self, backbone: Backbone, pages: Pages, row: int, ids: Sequence[int]) -> None:
        self.backbone, self.pages, self.row, self.ids = backbone, pages, row, ids
        self.decoder, self.layers = backbone.reference, backbone.reference.layer_adapters()
        self.slots = pages.slots(row, len(ids)).cpu()

    def run(
        self, columns: Tensor, layers: range, x: Tensor | None = None, wanted: int = 0, apart: bool = False
    ) -> Tensor:
        """Tokens that run `apart` must have their keys and values in these layers already."""
        streams = []
        for piece, positions in self._passes(columns, writes=not apart):
            if x is None:
                ids = torch.tensor([self.ids[column] for column in columns[piece].tolist()])
                own = self.backbone.embed(ids.to(positions.device), positions)
            else:
                own = x[piece].to(positions.device)
            angles = self.backbone.angles(positions)
            for index in layers:
                own = own + self.backbone.layers[index].update("block", own, angles)
            streams.append(own)
        return torch.cat(streams)

    def estimate(self, columns: Tensor, layers: range, states: Tensor) -> None:
        estimator, skimmed = self.decoder.question_router.estimator, self.decoder.config.skim_layers
        for piece, positions in self._passes(columns):
            z, angles = self.backbone.normalise(states[piece]).to(states.dtype), self.backbone.angles(positions)
            for index in layers:
                self.backbone.layers[index].store(*estimator(z, index - skimmed), angles)

    def _passes(self, columns: Tensor, writes: bool = True) -> Iterator[tuple[slice, Tensor]]:
        """Pieces of the columns, each within the limits of a step and with attention set up, and their positions."""
        limits, device, start = self.pages.vllm_config.scheduler_config, self.pages.block_table.device, 0
        while start < len(columns):
            own = columns[start : start + limits.max_num_batched_tokens].numpy()
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)[: limits.max_num_seqs]
            piece = slice(start, start := start + sum(map(len, runs)))
            spans = [Span(self.row, int(run[0]), int(run[-1]) + 1) for run in runs]
            positions = columns[piece].to(device)
            with self.pages.attending(spans, positions, self.slots[columns[piece]].to(device), writes):
                yield piece, positions
