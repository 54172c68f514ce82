"""A request's way in: its budgets are checked, and they become part of its blocks' hashes.

vLLM has no hook for either, so `install` wraps three of its functions. They leave other models' requests alone.
"""

import copy
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core import block_pool, kv_cache_utils
from vllm.v1.engine.core import EngineCore

from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.vllm.budgets import Budgets
from hf_mod.vllm.coverage import routes_tokens

_KEY = "hf_mod"  # of a request's `Budgets` in its `extra_args`, and the tag of its blocks' keys


@cache
def install() -> None:
    SamplingParams.verify = _checking(SamplingParams.verify)
    EngineCore.preprocess_add_request = _noting(EngineCore.preprocess_add_request)
    for module in kv_cache_utils, block_pool:
        module.generate_block_hash_extra_keys = _keying(module.generate_block_hash_extra_keys)


def _checking(verify: Callable[..., None]) -> Callable[..., None]:
    """In the front end, where an error fails its own request with a 400. In a step it would end the engine."""

    @wraps(verify)
    def wrapper(params: SamplingParams, model_config: Any, *args: Any, **kwargs: Any) -> None:
        verify(params, model_config, *args, **kwargs)
        if isinstance(model_config.hf_config, MoDConfig):
            try:
                Budgets.of(model_config.hf_config, params, 0)
            except MoDError as error:
                raise VLLMValidationError(str(error), parameter="vllm_xargs") from None

    return wrapper


def _noting(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """In the engine, which every front end's requests pass before they are hashed."""

    @wraps(preprocess)
    def wrapper(core: EngineCore, request: Any) -> Any:
        if isinstance(config := core.vllm_config.model_config.hf_config, MoDConfig):
            request.sampling_params = params = copy.copy(request.sampling_params)
            budgets = Budgets.of(config, params, len(request.prompt_token_ids))
            params.extra_args = {**(params.extra_args or {}), _KEY: budgets}
            request.block_hashes = None  # a front end that hashes knows of no budget
            if request.resumable and routes_tokens(config):  # a streamed prompt and its budgets change once hashed
                request.cache_salt = request.request_id
        return preprocess(core, request)

    return wrapper


def _keying(extra_keys: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(extra_keys)
    def wrapper(request: Any, start: int, end: int, start_mm_idx: int) -> tuple[Any, int]:
        keys, next_mm_idx = extra_keys(request, start, end, start_mm_idx)
        budgets = ((request.sampling_params and request.sampling_params.extra_args) or {}).get(_KEY)
        key = budgets.block_key(start, end) if isinstance(budgets, Budgets) else None
        return keys if key is None else (*(keys or ()), (_KEY, key)), next_mm_idx

    return wrapper
