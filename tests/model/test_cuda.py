"""A GPU gives what the CPU gives."""

import copy

import pytest
import tiny
import torch

from hf_mod.bench import bench
from hf_mod.convert import convert
from hf_mod.quantize import quantized

from .cases import build, close, each_preset, llama_and_gpt2, mask_of

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
IDS, MASK = tiny.token_ids(2, 12), mask_of("xxxxxxxxxxxx", "....xxxxxxxx")


@llama_and_gpt2
@each_preset
def test_generation_and_gradients(name, preset):
    def results(model):
        ids, mask = IDS.to(model.device), MASK.to(model.device)
        text = model.generate(ids, attention_mask=mask, max_new_tokens=8, num_beams=2)
        gradients = torch.autograd.grad(model.train()(ids, mask, labels=ids).loss, list(model.parameters()))
        return [tensor.cpu() for tensor in (text, *gradients)]

    model = build(name, preset)
    close(results(copy.deepcopy(model).to(DEVICE)), results(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_int8_are_finite(dtype, no_grad):
    model = tiny.routed(dtype=dtype).to(DEVICE)
    for each in (model, quantized(model)):
        assert each(IDS.to(DEVICE), MASK.to(DEVICE)).logits.isfinite().all()


def test_converting_and_timing():
    tokenizer = tiny.tokenizer()
    model = convert(tiny.dense(max_position_embeddings=64).to(DEVICE), tokens=256, tokenizer=tokenizer)
    figures = bench(model, new_tokens=4, runs=1, tokenizer=tokenizer)
    assert figures["device"] == DEVICE
    assert figures["peak_bytes"]["routed"] > figures["weight_bytes"]["routed"]
