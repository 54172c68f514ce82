"""The lean decode step gives what the plain modules give, and stands aside when it could not."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from cases import MIXES, NAMES, NO_OPS, build, close, each_preset, llama_and_gpt2, mix_id
from peft import LoraConfig, get_peft_model

from hf_mod.model import step
from hf_mod.model.cache import cache_bytes

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(1, 24)


@pytest.fixture
def taken(monkeypatch):
    """Grows with each lean step."""
    calls, original = [], step.Step.__call__
    monkeypatch.setattr(step.Step, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


def decode(model, ids=IDS, **options):
    output = model(ids[:, :2], use_cache=True, **options)
    steps = [model(token, cache=output.cache, **options).logits for token in ids[:, 2:].split(1, 1)]
    return torch.cat([output.logits, *steps], 1), output.cache


def check(model, **options):
    logits, cache = decode(model, **options)
    plain, plain_cache = decode(model, output_routing=True, **options)
    close(logits, plain)
    close(logits, model(IDS, use_cache=False, **options).logits)
    assert cache_bytes(cache) == cache_bytes(plain_cache)


@each_preset
@pytest.mark.parametrize("name", [name for name in NAMES if name != "gemma2"])
@pytest.mark.parametrize("budget", [None, 1.0])
def test_every_family(name, preset, budget, taken):
    check(build(name, preset), budget=budget)
    assert len(taken) == 22


@pytest.mark.parametrize(("name", "preset"), NO_OPS)
def test_no_op_experts(name, preset, taken):
    check(build(name, preset))
    assert len(taken) == 22


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
@pytest.mark.parametrize("mix", MIXES[::5], ids=mix_id)
def test_every_kind_of_routing(name, mix, taken):
    check(build(name, **mix))
    assert taken


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_other_dtypes_differ_by_rounding_only(name, dtype, taken):
    exact, model = build(name)(IDS, budget=1.0).logits, tiny.routed(name, dtype=dtype)
    error = (decode(model, budget=1.0)[0] - exact).norm()
    assert error < 2 * (model(IDS, budget=1.0).logits - exact).norm() + 1e-4
    assert decode(model)[0].isfinite().all()
    assert taken


@llama_and_gpt2
@each_preset
def test_a_skipped_unit_is_not_computed(name, preset, taken, monkeypatch):
    model, ran = build(name, preset), []
    for half in ("attend", "mlp"):
        original = getattr(step._Layer, half)
        monkeypatch.setattr(step._Layer, half, lambda *a, original=original: ran.append(1) or original(*a))
    decode(model)
    skipped = int((~model(IDS, output_routing=True).routing.decisions[..., 2:]).sum()) * (2 if preset == "paper" else 1)
    assert skipped > 0
    assert len(ran) == 2 * tiny.DEPTH * len(taken) - skipped


def double_output(module, inputs, output):
    return 2 * output


CHANGES = {
    "hook on a projection": lambda layer, route: layer.mlp.up_proj.register_forward_hook(double_output),
    "hook on a norm": lambda layer, route: layer.input_layernorm.register_forward_hook(double_output),
    "hook on a bypass": lambda layer, route: route.bypass.register_forward_hook(double_output),
    "replaced forward": lambda layer, route: setattr(layer.mlp, "forward", torch.tanh),
    "replaced module": lambda layer, route: setattr(layer, "mlp", torch.nn.Linear(32, 32).double()),
    "replaced weight": lambda layer, route: setattr(layer.mlp.up_proj.weight, "data", -layer.mlp.up_proj.weight),
    "weight changed in place": lambda layer, route: layer.self_attn.v_proj.weight.neg_(),
    "router changed in place": lambda layer, route: route.router.bias.sub_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_step_takes_effect(change):
    model = build()
    before = decode(model)[0]
    CHANGES[change](model.model.backbone.layers[1], model.model.routes["mlp_1"])
    assert not torch.allclose(decode(model)[0], before, atol=1e-3)
    check(model)


def test_an_adapter_is_used_and_the_lean_step_returns_once_it_is_merged(taken):
    model = build()
    decode(model)
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)).eval()
    taken.clear()
    logits = decode(adapted)[0]
    assert not taken
    close(decode(adapted.merge_and_unload())[0], logits)
    assert taken


def test_a_model_that_has_decoded_can_be_copied_cast_and_used_in_any_mode():
    model = build()
    with torch.inference_mode():
        expected = decode(model)[0]
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    twin.model.backbone.layers[0].mlp.up_proj.weight.zero_()
    check(twin)
    assert torch.equal(decode(model)[0], expected)
    assert decode(model.float())[0].dtype == torch.float32


def test_threads_do_not_share_vectors():
    model, texts = build(), tiny.token_ids(4, 40).split(1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda ids: decode(model, ids)[0]), texts))
    close(torch.cat(results), model(torch.cat(texts)).logits)
