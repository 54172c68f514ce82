"""Every family, preset and attention function: the PyTorch reference against the stock model and the slow reference."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from cases import (
    NAMED_MIXES,
    NAMES,
    NO_OP_PRESETS,
    build,
    check_batch,
    check_cached,
    check_row,
    close,
    each_backbone,
    each_preset,
    mask_of,
    mix_id,
    plain,
    single,
    with_attentions,
)

from hf_mod import MoDError
from hf_mod.model.families import FAMILIES

LENGTH = 14  # nearly three windows
PADDING = mask_of("xxxxxxxxxxxxxx", ".....xxxxxxxxx", "xxxxxxxx......", "..xxx....xxxxx", ".............x")
PIECES = {
    "one row": (1, [1] * 8 + [4, 2], None),
    "batch": (3, [3, 1, 7, 1, 2], None),
    "padded": (5, [4, 1, 1, 5, 1, 1, 1], PADDING),
}

pytestmark = pytest.mark.usefixtures("no_grad")


def models_with(**factors):
    return with_attentions(NAMES, **factors) + with_attentions(tiny.MIXTURES, NO_OP_PRESETS, **factors)


def each_family_in(*dtypes):
    cases = with_attentions(tiny.BACKBONES, dtype=dtypes)
    return pytest.mark.parametrize(("name", "preset", "attention", "dtype"), cases, ids=str)


@pytest.fixture(scope="module", params=models_with(), ids="-".join)
def shared(request):
    name, preset, attention = request.param
    model = build(name, preset, attention=attention)
    assert model.model.backbone.config._attn_implementation == attention
    return model


@pytest.fixture
def model(shared):
    return shared.eval()


def test_every_family_has_a_tiny_backbone():
    assert {tiny.backbone_config(name).model_type for name in NAMES} == set(FAMILIES)


@each_family_in(torch.float64, torch.float32)
def test_budget_one_is_the_source_model(name, preset, attention, dtype):
    ids, mask = tiny.token_ids(2, 20), mask_of("x" * 20, "..." + "x" * 17)
    positions, real = (mask.cumsum(1) - 1).clamp(min=0), mask.bool()
    source = tiny.dense(name, attention=attention, dtype=dtype)
    model, theirs = plain(tiny.wrap(source, preset=preset)), source(ids, output_hidden_states=True)
    assert not torch.allclose(model(ids).logits, theirs.logits, atol=1e-2)
    model.set_budget(1.0)
    ours = model(ids, output_hidden_states=True)
    close(ours.logits, theirs.logits)
    close(ours.hidden_states, theirs.hidden_states)
    close(model(ids, mask, positions).logits[1, real[1]], source(ids[1:, real[1]]).logits[0])


def test_causal_routing_equals_the_reference(model):
    shares = check_batch(model, tiny.token_ids(2, LENGTH)).routing.shares
    assert 0.1 < shares[..., 1:].mean() < 0.9


def test_topk_routing_equals_the_reference(model):
    no_ops = model.config.units == ["experts"]
    with pytest.raises(MoDError, match="each token picks for itself") if no_ops else nullcontext():
        assert not check_batch(model, tiny.token_ids(2, LENGTH), topk=True, routing="topk").routing.decisions.all()


def test_training_equals_the_reference(model):
    check_batch(model.train(), tiny.token_ids(3, LENGTH), PADDING[:3], topk=model.config.selection == "topk")


def test_padded_rows_equal_each_alone(model):
    report = check_batch(model, tiny.token_ids(5, LENGTH), PADDING).routing
    padding = PADDING == 0
    assert not report.decisions[:, padding].any()
    assert not report.flops[padding].any()
    assert report.scores[:, padding].isnan().all()


@pytest.mark.parametrize(("name", "preset", "attention", "pieces"), models_with(pieces=PIECES))
def test_cached_equals_uncached(name, preset, attention, pieces):
    rows, sizes, mask = PIECES[pieces]
    check_cached(build(name, preset, attention=attention), tiny.token_ids(rows, LENGTH), sizes, mask)


@pytest.mark.parametrize(("name", "preset", "attention", "training"), models_with(training=[False, True]))
def test_packed_documents_equal_each_alone(name, preset, attention, training):
    model = build(name, preset, attention=attention)
    ids, rows = tiny.token_ids(2, LENGTH), [[8, 1, 5], [LENGTH]]
    positions = torch.stack([torch.cat([torch.arange(size) for size in sizes]) for sizes in rows])
    output = model.train(training)(ids, position_ids=positions, output_routing=True)
    for row, sizes in enumerate(rows):
        for columns in torch.arange(LENGTH).split(sizes):
            check_row(model, output, row, ids, columns, topk=training and model.config.selection == "topk")


def test_later_tokens_never_change_earlier_logits(model):
    ids = tiny.token_ids(2, LENGTH)
    logits = model(ids).logits
    for cut in (1, 8):
        changed = model(torch.cat([ids[:, :cut], tiny.token_ids(2, LENGTH - cut, seed=1)], 1)).logits
        close(changed[:, :cut], logits[:, :cut])
        assert not torch.allclose(changed[:, cut:], logits[:, cut:], atol=1e-2)


@pytest.mark.parametrize(("name", "mix"), NAMED_MIXES, ids=[f"{name}-{mix_id(mix)}" for name, mix in NAMED_MIXES])
def test_mixes_of_settings(name, mix):
    threshold = mix["selection"] == "threshold"
    model = build(name, **mix, **({"budget": 0.85} if threshold else {}))
    ids, mask = tiny.token_ids(2, 9), mask_of("xxxxxxxxx", "..xxxx.xx")
    assert not check_batch(model, ids, mask).routing.decisions[:, 0].all()
    check_cached(model, ids, [5, 1, 3], mask)
    check_batch(model.train(), ids, mask, topk=not threshold)


@pytest.mark.parametrize("name", ["mistral", "gemma3_text"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_windows_count_true_positions_when_every_layer_drops_kv(name, attention):
    model, ids = build(name, attention=attention, keep_kv=False, budget=0.6), tiny.token_ids(5, LENGTH)
    check_batch(model, ids, PADDING)
    check_cached(model, ids, [1] * LENGTH, PADDING)
    check_batch(model.train(), ids, PADDING)


@each_preset
@pytest.mark.parametrize("length", [tiny.SHORT_CONTEXT, tiny.SHORT_CONTEXT + 1])
def test_longrope_on_each_side_of_its_switch(preset, length):
    check_batch(build("phi3-longrope", preset), tiny.token_ids(2, length))


@each_family_in(torch.bfloat16, torch.float16)
def test_half_precision_is_finite(name, preset, attention, dtype):
    ids, mask = tiny.token_ids(3, LENGTH), PADDING[[0, 1, 3]]
    model = plain(tiny.routed(name, preset, attention=attention, dtype=dtype))
    prefill = model(ids[:, :-1], mask[:, :-1])
    for logits in (prefill.logits, model(ids[:, -1:], mask, cache=prefill.cache).logits):
        assert logits.dtype == dtype
        assert logits.isfinite().all()


@each_backbone
def test_float32_shortcuts_match_float64(name):
    """Below float64, a routed unit finishes its norm from the router's input and does not call the stock norm."""
    ids = tiny.token_ids(2, LENGTH)
    torch.testing.assert_close(single(name)(ids).logits.double(), build(name)(ids).logits, atol=1e-4, rtol=1e-4)


def test_gemma3_ignores_an_attention_soft_cap_as_the_stock_model_does():
    source = tiny.dense("gemma3_text", attention="eager", attn_logit_softcapping=1.0)
    ids = tiny.token_ids(1, LENGTH)
    close(plain(tiny.wrap(source, budget=1.0))(ids).logits, source(ids).logits)


@each_preset
def test_gpt2_upcast_attention(preset):
    ids = tiny.token_ids(5, LENGTH)
    check_batch(single("gpt2-upcast", preset, attention="eager"), ids, PADDING)
    # The upcast shows only in half precision.
    source = tiny.dense("gpt2-upcast", activation_function="relu", attention="eager", dtype=torch.bfloat16)
    assert torch.equal(plain(tiny.wrap(source, preset=preset, budget=1.0))(ids).logits, source(ids).logits)


def test_gpt2_token_types_are_embedded():
    source, ids, types = tiny.dense("gpt2"), tiny.token_ids(2, 6), tiny.token_ids(2, 6, seed=1)
    model = plain(tiny.wrap(source, budget=1.0))
    close(model(ids, token_type_ids=types).logits, source(ids, token_type_ids=types).logits)
