"""Transformers' manager of continuous batching, with routed passes in place of paged attention."""

import copy
import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

from hf_mod.batching.job import Job, Processor
from hf_mod.batching.passes import Row, Together, alone, why_alone
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.trace import Trace
from hf_mod.terminal.progress import note

OLDEST_TRANSFORMERS = "5.27.1"
STEP_TOKENS = 1024  # a longer prompt takes several steps, and running answers gain a token in each
CACHE_TOKENS = 32_768
# Routing gives each step its own shapes. A shared prefix would have the keys and values of another request's budget.
FIXED = {
    **{"use_cuda_graph": False, "use_async_batching": False, "default_compile_level": 0, "max_blocks_per_request": 0},
    **{"varlen_compile_config": None, "decode_compile_config": None, "allow_block_sharing": False},
}


class Manager(ContinuousBatchingManager):
    """`budgets` are for a request that names none."""

    def __init__(
        self, model: MoDForCausalLM, generation: GenerationConfig, config: ContinuousBatchingConfig | None, hints: Any
    ) -> None:
        if Version(transformers.__version__) < Version(OLDEST_TRANSFORMERS):
            raise MoDError(f"Continuous batching needs Transformers {OLDEST_TRANSFORMERS} or later. Upgrade it.")
        config, self.alone = replace(config or ContinuousBatchingConfig(), **FIXED), why_alone(model)
        context = model.config.max_position_embeddings
        config.max_batch_tokens = config.max_batch_tokens or STEP_TOKENS
        self._tokens = max(CACHE_TOKENS, min(context, 4 * CACHE_TOKENS))
        if hints is not None and hints.num_requests and hints.max_generated_length:
            longest = hints.max_prompt_length + hints.max_generated_length + config.page_size
            self._tokens = max(longest, min(self._tokens, 2 * hints.num_requests * longest))
        if self.alone:
            if (generation.num_return_sequences or 1) > 1:
                raise MoDError(f"num_return_sequences needs the paged cache, and here {self.alone}. Use generate().")
            note(f"Requests run one at a time, because {self.alone}.")
            config.max_requests_per_batch, config.max_batch_tokens, self._tokens = 1, context, 2 * context
        generation = copy.deepcopy(generation)
        generation.eos_token_id = -1 if generation.eos_token_id is None else generation.eos_token_id
        super().__init__(model, generation, config, hints)
        self.budgets: dict[str, float | None] = {}
        self.logit_processor.supported_keys["job"] = Job

    def switch_to_cb_friendly_attn(self, *arguments: Any) -> None:
        """A routed pass reads the pages itself."""

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        *arguments: Any,
        budget: float | None = None,
        prompt_budget: float | None = None,
        trace: Trace | None = None,
        logits_processor: Processor | None = None,
        **options: Any,
    ) -> str | None:
        """As in Transformers, and with budgets, a trace and a logits processor for this request alone."""
        self.model._check_prompts([input_ids])
        budget = self.budgets.get("budget") if budget is None else budget
        prompt_budget = self.budgets.get("prompt_budget") if prompt_budget is None else prompt_budget
        job = Job(self.model.model, len(input_ids), budget, prompt_budget, trace, logits_processor)
        wanted = self.generation_config.max_new_tokens if max_new_tokens is None else max_new_tokens
        room = self.model.config.max_position_embeddings - len(input_ids)
        return super().add_request(input_ids, request_id, min(wanted or room, room), *arguments, job=job, **options)

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown

        model, config, shape = self.model, self.continuous_batching_config, self.model.model.costs.shape
        depth, dtype = len(shape.windows), torch.float32 if model.device.type == "cpu" else model.dtype
        heads, head_dim = (1, 1) if self.alone else (shape.kv_heads, shape.head_dim)  # alone, it only counts tokens
        if config.num_blocks is None and config.num_sectors is None:
            _, total, *used = get_device_and_memory_breakdown()
            fitting = config.max_memory_percent * (total - max(used)) / (2 * depth * heads * head_dim * dtype.itemsize)
            config.num_blocks = max(1, math.ceil(min(self._tokens, fitting) / config.page_size))
        # The cache is told of no sliding window, so that it keeps every token, and of no attention that needs a mask.
        layout = SimpleNamespace(num_hidden_layers=depth, _attn_implementation=None)
        layout.get_text_config = lambda: layout
        builder = copy.copy(self)
        builder.model = SimpleNamespace(config=layout, device=model.device, dtype=dtype)
        cached = [(torch.Size((1, heads, 1, head_dim)), dtype, model.device)] * 2
        processor = builder._build_cache_and_batch_processor(dict.fromkeys(range(depth), cached), config)
        processor.together = None if self.alone else Together(model, processor.cache, config.page_size)
        return processor

    def _generation_step(self) -> None:
        self.batch_processor.model_runner._model_supports_logits_to_keep = True
        self.batch_processor._generation_step(self._forward)

    def _forward(self, logits_indices: Tensor, **unused: Any) -> Any:
        """In place of the model. Transformers takes the logits of each request's last token by `logits_indices`."""
        processor, rows, wanted = self.batch_processor, list[Row](), list[int]()
        (allocator,) = processor.cache.cache_allocators.values()
        for future in processor.inputs_and_outputs.requests_in_batch:
            if future.query_length:
                state, end = future.state, future.state.position_offset
                job, ids = state.logit_processor_kwargs["job"], state.initial_tokens + state.generated_tokens
                wanted += [len(rows)] * future.has_new_token
                rows.append(Row(job, ids, end - future.query_length, end, allocator.block_table[state.request_id]))
        logits = (alone(self.model, *rows) if self.alone else processor.together(rows)).float()
        for line in wanted:
            if (own := rows[line].job.processor) is not None:
                logits[line] = own(torch.tensor([rows[line].ids], device=logits.device), logits[line, None])[0]
        return SimpleNamespace(logits=logits[None, wanted + [0] * (len(logits_indices) - len(wanted))])
