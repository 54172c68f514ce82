"""The cache: what it holds, what it frees, and what it accepts."""

import copy

import pytest
import tiny
import torch
from cases import PRESETS, build, check_cached, close, each_pair, each_preset, mask_of, single
from transformers import Cache, DynamicCache, StaticCache

from hf_mod import MoDError
from hf_mod.model.kv_cache import cache_bytes

ENTRY = 2 * 2 * 8 * 8  # bytes for a token of the tiny Llama in a layer: K and V, heads, head size, float64


def allocated(layer):
    return layer.keys.untyped_storage().nbytes() + layer.values.untyped_storage().nbytes()


def check_size(layer, tokens):
    assert tokens * ENTRY <= allocated(layer) <= (tokens + tokens // 8) * ENTRY


def dropping():
    return build(preset="paper", capacity=0.25, routed_layers=[0, 1, 3])


def routed_layers(model, cache):
    return [cache.layers[index] for index in model.config.routed_layers]


@torch.no_grad()
def test_dropped_kv_takes_no_room_in_a_ragged_batch():
    model, ids = dropping(), tiny.token_ids(3, 60)
    mask = mask_of("x" * 60, "." * 45 + "x" * 15, "." * 20 + "x" * 40)
    kept = model(ids, mask, output_routing=True).routing.decisions
    cache = check_cached(model, ids, [50] + [1] * 10, mask)
    for layer, decisions in zip(routed_layers(model, cache), kept, strict=True):
        assert torch.equal(layer.entries >= 0, decisions)
        check_size(layer, int(decisions.sum()))
    assert cache_bytes(cache) < 0.6 * cache_bytes(tiny.dense(dtype=torch.float64)(ids).cache)


@torch.no_grad()
def test_kept_kv_takes_about_the_room_of_a_dense_cache():
    for layer in check_cached(build(), tiny.token_ids(2, 40), [30] + [1] * 10).layers:
        check_size(layer, 2 * 40)


@torch.no_grad()
def test_crop_frees_what_it_removes():
    model = dropping()
    output = model(tiny.token_ids(2, 60), output_routing=True)
    output.cache.crop(-40)
    for layer, decisions in zip(routed_layers(model, output.cache), output.routing.decisions, strict=True):
        check_size(layer, int(decisions[:, :20].sum()))


@torch.no_grad()
def test_beams_share_their_past_and_free_the_rows_that_lost():
    model = dropping()
    output = model(tiny.token_ids(3, 40), output_routing=True)
    output.cache.reorder_cache(torch.tensor([2, 2, 0]))
    for layer, decisions in zip(routed_layers(model, output.cache), output.routing.decisions, strict=True):
        check_size(layer, int(decisions[[0, 2]].sum()))


@torch.no_grad()
def test_beam_search_leaves_no_dead_entries():
    model = dropping()
    options = {"num_beams": 3, "max_new_tokens": 20, "min_new_tokens": 20, "return_dict_in_generate": True}
    for layer in routed_layers(model, model.generate(tiny.token_ids(2, 6), **options).cache):
        check_size(layer, len(layer.entries[layer.entries >= 0].unique()))


@each_pair(preset=PRESETS, rows=[1, 3], removed=[0, 1, 7, 12])
@torch.no_grad()
def test_another_text_continues_a_cropped_cache(preset, rows, removed):
    model, ids, other = build(preset=preset), tiny.token_ids(rows, 12), tiny.token_ids(rows, 5, seed=1)
    cache = model(ids).cache
    cache.crop(-removed)
    assert [layer.get_seq_length() for layer in cache.layers] == [12 - removed] * tiny.DEPTH
    close(model(other, cache=cache).logits, model(torch.cat([ids[:, : 12 - removed], other], 1)).logits[:, -5:])


@each_preset
@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([2, 0, 0]), [2, 0, 0]),
        ("batch_select_indices", torch.tensor([1]), [1]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ],
)
@torch.no_grad()
def test_rows_go_their_own_way_after_a_rearrangement(preset, method, argument, rows):
    model, ids, more = build(preset=preset), tiny.token_ids(3, 16), tiny.token_ids(len(rows), 2, seed=1)
    cache = model(ids).cache
    getattr(cache, method)(argument)
    close(model(more, cache=cache).logits, model(torch.cat([ids[rows], more], 1)).logits[:, 16:])


@each_preset
@torch.no_grad()
def test_a_copy_of_a_prompts_cache_is_independent(preset):
    model, ids = build(preset=preset), tiny.token_ids(1, 26)
    cache = model(ids[:, :24]).cache
    twin = copy.deepcopy(cache)
    model(ids[:, 24:25], cache=cache)
    model(tiny.token_ids(1, 2, seed=1), cache=twin)
    close(model(ids[:, 25:], cache=cache).logits, model(ids).logits[:, 25:])


@each_preset
@torch.no_grad()
def test_a_reset_cache_serves_another_batch(preset):
    model, ids = build(preset=preset), tiny.token_ids(3, 6, seed=1)
    cache = model(tiny.token_ids(2, 9)).cache
    cache.reset()
    close(model(ids, cache=cache).logits, model(ids).logits)


@each_preset
@torch.no_grad()
def test_the_budget_may_change_between_steps(preset):
    source, ids = tiny.dense(dtype=torch.float64), tiny.token_ids(1, 12)
    model = tiny.wrap(source, preset=preset)
    cache = model(ids[:, :8], budget=1.0).cache
    assert not model(ids[:, 8:], cache=cache, output_routing=True).routing.decisions.all()
    cache.crop(-4)
    close(model(ids[:, 8:], cache=cache, budget=1.0).logits, source(ids).logits[:, 8:])


@pytest.mark.parametrize("keep_kv", [True, False])
@torch.no_grad()
def test_a_cached_token_that_is_masked_later_is_not_attended_to(keep_kv):
    """As when a finished row's filler becomes padding in the next turn."""
    model, ids = build(keep_kv=keep_kv, budget=1.0), tiny.token_ids(1, 9)
    mask = mask_of("xxxxx...x")
    close(model(ids[:, 8:], mask, cache=model(ids[:, :8]).cache).logits, model(ids, mask).logits[:, 8:])


@each_preset
@pytest.mark.parametrize("trained", ["", "layers.0.self_attn.q_proj"], ids=["everything", "first queries"])
def test_gradients_flow_through_a_cache(preset, trained):
    model, ids = build(preset=preset), tiny.token_ids(2, 20)
    parameters = [p for name, p in model.named_parameters() if p.requires_grad_(trained in name).requires_grad]
    first = model(ids[:, :18])
    logits = [first.logits, *(model(ids[:, i : i + 1], cache=first.cache).logits for i in (18, 19))]

    def gradients(logits):
        return torch.autograd.grad(logits.square().mean(), parameters, materialize_grads=True)

    close(gradients(torch.cat(logits, 1)), gradients(model(ids, use_cache=False).logits))


@each_preset
def test_a_cache_crosses_gradient_modes(preset):
    model, ids = build(preset=preset), tiny.token_ids(2, 30)
    whole = model(ids).logits.detach()
    with torch.inference_mode():
        cache = model(ids[:, :24]).cache
    modes = [torch.no_grad, torch.inference_mode, torch.enable_grad, torch.inference_mode, torch.enable_grad]
    for column, mode in enumerate([*modes, torch.no_grad], 24):
        with mode():
            close(model(ids[:, column : column + 1], cache=cache).logits[:, 0], whole[:, column])


@each_preset
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.filterwarnings("ignore:.*past_key_values")
@torch.no_grad()
def test_an_empty_dynamic_cache_is_filled_in_place(preset, keyword):
    model, ids = build("gemma3_text", preset), tiny.token_ids(2, 12)
    for cache in (DynamicCache(), DynamicCache(config=model.config)):
        assert model(ids[:, :9], **{keyword: cache}).cache is cache
        close(model(ids[:, 9:], **{keyword: cache}).logits, model(ids).logits[:, 9:])


@torch.no_grad()
def test_foreign_caches_are_refused():
    model, source, ids = single(preset="paper"), tiny.dense(), tiny.token_ids(1, 4)
    with pytest.raises(MoDError, match="StaticCache"):
        model(ids, cache=StaticCache(source.config, max_cache_len=16))
    with pytest.raises(MoDError, match="tuple"):
        model(ids, cache=())
    with pytest.raises(MoDError, match="another kind of model"):
        model(ids, cache=source(ids).cache)
    with pytest.raises(MoDError, match="dense model cannot continue"):
        source(ids[:, :1], cache=model(ids).cache)
    with pytest.raises(MoDError, match="later tokens"):
        model(ids, cache=model(ids).cache, routing="topk")


@each_preset
def test_shallow_copies_of_the_layers_branch_apart(preset):
    model, ids = build(preset=preset), tiny.token_ids(1, 40)
    cache = model(ids[:, :38]).cache
    branch = Cache(layers=[copy.copy(layer) for layer in cache.layers])
    model(ids[:, 38:39], cache=cache)
    model(ids[:, :1], cache=branch)
    close(model(ids[:, 39:], cache=cache).logits, model(ids).logits[:, 39:])
