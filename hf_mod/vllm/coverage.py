"""Which checkpoints and which of vLLM's settings the plugin covers."""

from typing import Any

from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.families import Shape

# Their metadata can be built several times in a step. FlashInfer plans into buffers that a pass may still be reading.
SKIMMING_BACKENDS = "FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN"


def routes_tokens(config: MoDConfig) -> bool:
    return config.is_calibrated or config.prompt_budgets is not None


def windows(config: MoDConfig, max_model_len: int) -> list[int | None]:
    """For each layer. A window that holds the longest text is none."""
    return [window if window and window < max_model_len else None for window in Shape.of(config.text_config).windows]


def why_not_loaded(config: MoDConfig) -> str | None:
    """What the checkpoint has that the plugin does not cover, if anything."""
    lacks = {
        "a mixture of experts": Shape.of(config.text_config).sparse_layers,
        "keep_kv=false": not config.keep_kv,
        "random routing": config.random_routing,
        "hf-mod's int8 or int4": config.is_quantized,
        "hold_budget": config.hold_budget,
    }
    return _first(lacks)


def check_checkpoint(config: MoDConfig) -> None:
    config.check()
    if lack := why_not_loaded(config):
        raise MoDError(f"hf-mod's vLLM plugin does not cover {lack}. Use `hf-mod serve` for this checkpoint.")


def check_settings(config: MoDConfig, vllm_config: Any, breakable_graphs: bool) -> None:
    model, parallel, offload = vllm_config.model_config, vllm_config.parallel_config, vllm_config.offload_config
    has_connector = vllm_config.kv_transfer_config or vllm_config.cache_config.kv_offloading_size is not None
    lacks = {
        "--quantization": model.quantization,
        "--runner pooling": model.runner_type == "pooling",
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-lora": vllm_config.lora_config,
        "offloading of weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "micro-batches, as with --enable-dbo": parallel.use_ubatching,
        "VLLM_USE_BREAKABLE_CUDAGRAPH": breakable_graphs,
        # A connector may go by the tokens alone, and would then hand one budget's keys to another.
        "a KV connector, for a checkpoint that routes tokens": has_connector and routes_tokens(config),
    }
    if lack := _first(lacks):
        raise MoDError(f"hf-mod's vLLM plugin does not cover {lack}.")
    shape, ranks = Shape.of(config.text_config), parallel.tensor_parallel_size
    if max(shape.kv_heads, ranks) % min(shape.kv_heads, ranks) or shape.mlp_width % ranks:
        raise MoDError(
            f"--tensor-parallel-size {ranks} does not fit {shape.kv_heads} KV heads and an MLP of {shape.mlp_width}."
        )


def why_not_skimmed(config: MoDConfig, vllm_config: Any, backend: str) -> str | None:
    """Which of vLLM's settings keeps question routing from running, if any."""
    reasons = {
        "a pipeline's first stage cannot wait for the gate": vllm_config.parallel_config.pipeline_parallel_size > 1,
        "vLLM frees the keys that leave a sliding window": any(windows(config, vllm_config.model_config.max_model_len)),
        "vLLM checks its drafts without deepening for them": vllm_config.speculative_config,
        "a KV connector would pass estimates on as if they were exact": vllm_config.kv_transfer_config,
        f"the attention backend is {backend}, and not FLASH_ATTN or TRITON_ATTN": backend not in SKIMMING_BACKENDS,
    }
    return _first(reasons)


def _first(conditions: dict[str, Any]) -> str | None:
    return next((name for name, holds in conditions.items() if holds), None)
