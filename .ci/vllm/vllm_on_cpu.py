"""PyTorch stand-ins for the CPU kernels that vLLM's CUDA wheel lacks. They show its behaviour, and not its speed."""

import torch


def store(key, value, key_cache, value_cache, slot_mapping, *args, **kwargs):
    """The caches are [blocks, heads, block size, dim]."""
    real = (slot_mapping >= 0).nonzero()[:, 0]
    blocks, places = slot_mapping[real] // key_cache.shape[2], slot_mapping[real] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = key[real], value[real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    starts, size, window = query_start_loc.tolist(), key_cache.shape[2], options["sliding_window"]
    for row, length in enumerate(seq_lens.tolist()):
        own = slice(starts[row], starts[row + 1])
        newest = torch.arange(length - (own.stop - own.start), length)[:, None]
        oldest = (newest - window + 1).clamp(min=0) if window > 0 else torch.zeros_like(newest)
        columns = torch.arange(int(oldest.min()), length)
        blocks, group = block_table[row, columns // size], query.shape[1] // key_cache.shape[1]
        k, v = (
            each[blocks, :, columns % size].float().repeat_interleave(group, 1) for each in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[own].float(), k) * options["scale"]
        if cap := options["softcap"]:
            scores = cap * torch.tanh(scores / cap)
        scores.masked_fill_((columns > newest) | (columns < oldest), -torch.inf)
        output[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def register():
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils

    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store, attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **shapes: None
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    utils.check_cpu_sgl_kernel = lambda *shape: False

    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    _cpu_ops.cpu_topk_topp_exact = lambda logits, k, p: logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))
