"""What a vLLM worker keeps of each request, and how a step's tokens get their thresholds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from hf_mod.model.flops import Unit
from hf_mod.model.question_pass import why_not_covered
from hf_mod.vllm import logger
from hf_mod.vllm.backbone import NO_ROUTER, Backbone, Skipping
from hf_mod.vllm.budgets import Budgets
from hf_mod.vllm.coverage import routes_tokens, why_not_skimmed
from hf_mod.vllm.paging import Pages
from hf_mod.vllm.skimming import LONGEST, Skimmer


class Part(NamedTuple):
    """The `tokens` of a step that question routing leaves to run, their attention's context, and the output."""

    tokens: Tensor
    context: AbstractContextManager[None]
    hidden: Tensor


class _Request(NamedTuple):
    routed: int
    units: frozenset[Unit]
    prompt_units: frozenset[Unit]


class RoutingState(DefaultModelState):
    supports_prompt_embeds = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backbone: Backbone = self.model.model
        self.config, units = self.model.config, len(self.backbone.columns)
        self.requests: dict[str, _Request] = {}
        self.part: tuple[Tensor, AbstractContextManager[None]] | None = None
        self.settings = lru_cache(256)(self._settings)
        # For each request: how many tokens follow the prompt budget, and thresholds for the others and for those.
        self.routed = torch.zeros(self.max_num_reqs, dtype=torch.long, device=self.device)
        self.by_request = torch.full((self.max_num_reqs, 2, units), NO_ROUTER, dtype=torch.float32, device=self.device)
        self.by_token = self.by_request.new_full((self.max_num_tokens, units), NO_ROUTER)  # a graph reads it in place
        self.skimmer = None if self.config.skim_layers is None else self._skimmer()

    def _skimmer(self) -> Skimmer | None:
        backend = self.backbone.layers[self.backbone.start_layer].attn.attn_backend.get_name()
        reason = why_not_skimmed(self.config, self.vllm_config, backend)
        if reason := reason or why_not_covered(self.backbone.reference):
            logger.warning('prompt_budget="auto" runs every prompt at full depth, because %s.', reason)
            return None
        skimmer = Skimmer(self.backbone, self.max_num_tokens, self.max_model_len, self.device)
        message = 'prompt_budget="auto" skims look-ups of %d to %d tokens, at most %d x --max-num-batched-tokens.'
        logger.info(message, self.config.shortest_skim, skimmer.longest, LONGEST)
        return skimmer

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        self.block_size = block_tables.block_sizes[0]
        if self.skimmer is not None:
            self.skimmer.start(kv_cache_config.num_blocks * self.block_size)

    def _settings(self, budget: float | None, prompt: bool) -> tuple[frozenset[Unit], Tensor]:
        """The units that are routed at this budget, and all units' thresholds."""
        reference = self.backbone.reference
        settings = reference.prompt_settings(budget) if prompt else reference.settings(budget)
        thresholds = [settings[unit].threshold if unit in settings else NO_ROUTER for unit in reference.costs.units]
        return frozenset(settings), self.by_request.new_tensor(thresholds)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        budgets = Budgets.of(self.config, new_req_data.sampling_params, new_req_data.prompt_len)
        units, self.by_request[req_index, 0] = self.settings(budgets.budget, False)
        prompt_units, self.by_request[req_index, 1] = self.settings(budgets.prompt_budget or 1.0, True)
        self.routed[req_index] = budgets.routed
        self.requests[new_req_data.req_id] = _Request(budgets.routed, units, prompt_units)
        if self.skimmer is not None and budgets.is_dense:
            self.skimmer.add(new_req_data, budgets.skims)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.requests.pop(req_id, None)
        if self.skimmer is not None:
            self.skimmer.texts.pop(req_id, None)

    def prompt_units(self, batch: Any) -> set[Unit]:
        """Those that route any prompt's tokens in this step."""
        pairs = zip(map(self.requests.__getitem__, batch.req_ids), batch.num_computed_prefill_tokens_np, strict=True)
        return set().union(*(request.prompt_units for request, start in pairs if start < request.routed))

    def _is_real(self, batch: Any) -> bool:
        """vLLM also runs made-up batches, to profile and to capture graphs."""
        return batch.req_ids[0] in self.requests

    def prepare_attn(
        self, batch: Any, mode: Any, tables: Any, slots: Tensor, groups: Any, cache: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        if self.skimmer is not None and self._is_real(batch):
            pages = Pages(self.vllm_config, cache, groups, tables[0], self.block_size)
            if (spans := self.skimmer.prepare(batch, pages, slots[0, : batch.num_tokens])) is not None:
                ends = batch.query_start_loc_np[1:].tolist()
                kept = [token for row, start, end in spans for token in range(ends[row] + start - end, ends[row])]
                tokens = slots.new_tensor(kept)
                self.part = tokens, pages.attending(spans, batch.positions[tokens], slots[0, tokens])
        return super().prepare_attn(batch, mode, tables, slots, groups, cache, *args, **kwargs)

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return {"thresholds": self.by_token[:num_tokens]} if routes_tokens(self.config) else {}

    def prepare_inputs(self, batch: Any, req_states: Any) -> dict[str, Any]:
        tokens, inputs = torch.arange(batch.num_tokens_after_padding, device=self.device), {}
        if self.part is not None:
            (tokens, context), self.part = self.part, None
            hidden = tokens.new_zeros((batch.num_tokens_after_padding, self.config.hidden_size), dtype=self.dtype)
            inputs = {"input_ids": batch.input_ids[tokens], "positions": batch.positions[tokens]}
            inputs["part"] = Part(tokens, context, hidden)
        inputs |= self.prepare_dummy_inputs(batch.num_reqs, len(tokens))
        if "thresholds" in inputs and self._is_real(batch):
            rows = torch.searchsorted(batch.query_start_loc[1 : batch.num_reqs], tokens, right=True)
            requests = batch.idx_mapping[rows]
            in_prompt = batch.positions[tokens] < self.routed[requests]
            inputs["thresholds"].copy_(self.by_request[requests, in_prompt.long()])
            units = set().union(*(self.requests[name].units for name in batch.req_ids))
            if (prompt_units := self.prompt_units(batch)) or units:
                inputs["skipping"] = Skipping(units, prompt_units, in_prompt)
        return inputs


def _without_graphs_for_prompts(gather: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM would replay a decode graph for a prompt's chunk of one token, but a graph lacks the prompt's routers."""

    @wraps(gather)
    def wrapper(runner: GPUModelRunner, *args: Any, **kwargs: Any) -> tuple[Any, int | None]:
        batch, tokens_each = gather(runner, *args, **kwargs)
        state = runner.model_state
        if isinstance(state, RoutingState) and batch is not None and batch.has_prefill and state.prompt_units(batch):
            return batch._replace(decode_graph_eligible=False), None
        return batch, tokens_each

    return wrapper


GPUModelRunner.gather_batch_req_state = _without_graphs_for_prompts(GPUModelRunner.gather_batch_req_state)
