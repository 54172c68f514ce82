import pytest
import tiny
import torch
from cases import NAMES, each_preset, llama_and_gpt2
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.evaluation.memory import weight_bytes
from hf_mod.model import int8
from hf_mod.quantize import quantized

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(1, 24)


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", [name for name in NAMES if name not in tiny.MIXTURES])
def test_prefill_and_decode_agree_and_are_close_to_the_original(name):
    model = tiny.routed(name)
    exact, small = model(IDS, budget=1.0).logits, quantized(model)
    whole = small(IDS, budget=1.0).logits
    start = small(IDS[:, :4], budget=1.0)
    steps = [small(token, cache=start.cache, budget=1.0).logits for token in IDS[:, 4:].split(1, 1)]
    assert 0 < error(whole, exact) < 0.1
    assert error(torch.cat([start.logits, *steps], 1), whole) < 1e-4
    assert torch.equal(model(IDS, budget=1.0).logits, exact)


@llama_and_gpt2
@each_preset
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_routing_stays_in_full_precision_and_mostly_decides_the_same(name, preset, dtype):
    model, ids = tiny.routed(name, preset, dtype=dtype), tiny.token_ids(4, 40)
    small = quantized(model)
    torch.testing.assert_close(small.model.routes.state_dict(), model.model.routes.state_dict(), atol=0, rtol=0)
    ours, theirs = (each(ids, output_routing=True) for each in (small, model))
    assert ours.logits.dtype == dtype
    assert (ours.routing.decisions == theirs.routing.decisions).float().mean() > 0.9
    for rows in (1, 4):
        assert small.generate(ids[:rows], max_new_tokens=3, min_new_tokens=3).shape == (rows, 43)


@pytest.mark.parametrize("biased", [True, False])
def test_a_layer_gives_its_unpacked_product_in_any_pieces(biased, monkeypatch):
    dense, x = torch.nn.Linear(37, 200, bias=biased), torch.randn(20, 37)
    layer = int8.Int8Linear(dense.weight, dense.bias)
    expected = layer(x)
    assert error(expected, dense(x)) < 0.01
    monkeypatch.setattr(int8, "UNPACKED_AT_ONCE", 1)
    for rows in (0, 1, 20):
        torch.testing.assert_close(layer(x[:rows]), expected[:rows])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("llama-biased", torch.float32),
        ("gpt2", torch.float16),
        ("gemma3_text", torch.float32),
    ],
    ids=str,
)
def test_it_is_saved_and_loaded_bit_for_bit(name, dtype, tmp_path):
    tiny.routed(name).save_pretrained(tmp_path / "float")
    small = quantized(AutoModelForCausalLM.from_pretrained(tmp_path / "float", dtype=dtype))
    small.save_pretrained(tmp_path / "first")
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(loaded.state_dict(), small.state_dict(), atol=0, rtol=0)
    assert weight_bytes(loaded) == weight_bytes(small)
    assert torch.equal(loaded(IDS).logits, small(IDS).logits)
    loaded.save_pretrained(tmp_path / "second")
    decoder = AutoModel.from_pretrained(tmp_path / "second")
    assert torch.equal(decoder(IDS).last_hidden_state, small.model(IDS).last_hidden_state)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_tied_weights_shrink_too_and_survive_a_cast(name):
    model = tiny.wrap(tiny.dense(name, hidden_size=128, intermediate_size=128, vocab_size=2048), bypass_rank=0)
    small = quantized(model)
    assert weight_bytes(small) < 0.35 * weight_bytes(model)
    assert error(small.to(torch.float16)(IDS, budget=1.0).logits, model(IDS, budget=1.0).logits) < 0.1


def test_a_shift_of_all_logits_costs_no_precision():
    model = tiny.routed("llama-biased")
    model.lm_head.weight += 20
    expected = model(IDS, budget=1.0).logits.log_softmax(-1)
    assert error(quantized(model)(IDS, budget=1.0).logits.log_softmax(-1), expected) < 0.02


def test_what_cannot_work_is_refused():
    small = quantized(tiny.routed())
    with pytest.raises(MoDError, match="already"):
        quantized(small)
    with pytest.raises(MoDError, match="Merge any adapter"):
        quantized(get_peft_model(tiny.routed(), LoraConfig(target_modules=["q_proj"])))
