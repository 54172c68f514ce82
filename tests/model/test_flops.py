"""Reported FLOPs against PyTorch's own counter. The equality tests compare attention's part with the reference."""

import pytest
import tiny
import torch
from cases import MIXES, each_backbone, each_preset, llama_and_gpt2, mask_of, mix_id, pairwise, single
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("no_grad")


def counted(model, ids, *arguments, **options):
    """The output, and the FLOPs of the decoder's projections. Attention and RoPE use batched products, left out.

    The counter sees only PyTorch's operators, so the pass takes the PyTorch reference.
    """
    with FlopCounterMode(display=False) as counter:
        output = model(ids, *arguments, output_routing=True, engine="torch", **options)
    counts = counter.get_flop_counts()["Global"]
    head = 2 * ids.numel() * tiny.WIDTH * tiny.VOCABULARY
    return output, counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0) - head


@each_backbone
@each_preset
def test_projection_flops_in_prefill_and_decode(name, preset):
    model, ids, mask = single(name, preset), tiny.token_ids(2, 12), mask_of("x" * 12, "...." + "x" * 8)
    prefill, flops = counted(model, ids[:, :-1], mask[:, :-1])
    assert flops == prefill.routing.projection_flops.sum()
    step, flops = counted(model, ids[:, -1:], mask, cache=prefill.cache)
    assert flops == step.routing.projection_flops.sum()


@pytest.mark.parametrize("mix", pairwise([mix for mix in MIXES if mix["selection"] == "topk"]), ids=mix_id)
def test_projection_flops_of_other_mixes(mix):
    output, flops = counted(single("gpt2", **mix), tiny.token_ids(2, 12), routing="topk")
    assert flops == output.routing.projection_flops.sum()


@llama_and_gpt2
@each_preset
def test_decode_really_skips(name, preset):
    model, ids = single(name, preset, budget=0.6), tiny.token_ids(1, 13)
    cache, tokens = model(ids[:, :1]).cache, ids[:, 1:].split(1, 1)
    spent = sum(counted(model, token, cache=cache)[1] for token in tokens)
    _, dense_step = counted(model, tokens[0], cache=cache, budget=1.0)
    assert spent < 0.8 * len(tokens) * dense_step


@pytest.mark.parametrize(("name", "fused"), [("gpt2", "c_attn"), ("phi3", "qkv_proj")])
@pytest.mark.parametrize("keep_kv", [True, False])
def test_a_fused_projection_under_lora_is_counted_whole(name, fused, keep_kv):
    model, ids = single(name, keep_kv=keep_kv), tiny.token_ids(1, 12)
    sliced = model(ids, output_routing=True).routing.projection_flops.sum()
    model = get_peft_model(model, LoraConfig(r=2, target_modules=[fused], fan_in_fan_out=name == "gpt2")).eval()
    adapters = []
    for path, module in model.named_modules():
        if ".lora_" in path and isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, inputs, y: adapters.append(2 * inputs[0].numel() * y.shape[-1]))
    output, flops = counted(model, ids)
    assert flops - sum(adapters) == output.routing.projection_flops.sum()
    assert (output.routing.projection_flops.sum() > sliced) == keep_kv
