"""The stock `generate()` and `pipeline` on a routed model."""

import pytest
import reference
import tiny
import torch
from cases import PRESETS, build, close, each_backbone, each_pair, each_preset, llama_and_gpt2, mask_of
from transformers import DynamicCache, TextStreamer, pipeline

from hf_mod import MoDError

pytestmark = pytest.mark.usefixtures("no_grad")
NEW = 8


def generate(model, ids, new=NEW, **options):
    return model.generate(ids, max_new_tokens=new, eos_token_id=None, **options)


def record(model, ids, new=NEW, **options):
    """With the logits of each step: a tiny random model's greedy text alone can hide an error."""
    output = generate(model, ids, new, return_dict_in_generate=True, output_logits=True, **options)
    return output, torch.stack(output.logits, 1)


def check_greedy(model, prompt, text, logits):
    """Each step of one row is what the reference predicts from all the text before it."""
    text = torch.cat([prompt, text[-len(logits) :]])
    ends = range(len(prompt), len(text))
    if model.config.text_config.model_type == "phi3":  # LongRoPE depends on the length so far
        expected = torch.stack([reference.forward(model, text[:end]).logits[-1] for end in ends])
    else:
        expected = reference.forward(model, text[:-1]).logits[len(prompt) - 1 :]
    close(logits, expected.float())
    assert text[len(prompt) :].tolist() == expected.argmax(-1).tolist()


@each_backbone
@each_preset
def test_greedy_with_left_padding(name, preset):
    model, ids, mask = build(name, preset), tiny.token_ids(2, 7), mask_of("xxxxxxx", "....xxx")
    output, logits = record(model, ids, attention_mask=mask)
    for row in range(2):
        check_greedy(model, ids[row, mask[row].bool()], output.sequences[row], logits[row])


@each_pair(
    name=["llama", "gpt2"],
    preset=PRESETS,
    options=[{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3, "num_return_sequences": 2}],
)
def test_the_cache_changes_no_text(name, preset, options):
    model, ids, mask = build(name, preset), tiny.token_ids(2, 6), mask_of("xxxxxx", "...xxx")
    results = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        results.append(record(model, ids, attention_mask=mask, use_cache=use_cache, **options))
    (cached, cached_logits), (plain, plain_logits) = results
    assert cached.cache is not None
    assert plain.cache is None
    assert torch.equal(cached.sequences, plain.sequences)
    close(cached_logits, plain_logits)


@llama_and_gpt2
def test_a_budget_for_one_call(name):
    source, ids = tiny.dense(name, dtype=torch.float64), tiny.token_ids(2, 5)
    model, expected = tiny.wrap(source), record(source, ids)[1]
    close(record(model, ids, budget=1.0)[1], expected)
    assert not torch.allclose(record(model, ids)[1], expected, atol=1e-2)


@each_preset
def test_a_prompt_of_embeddings(preset):
    model, ids = build(preset=preset), tiny.token_ids(2, 5)
    close(record(model, None, inputs_embeds=model.get_input_embeddings()(ids))[1], record(model, ids)[1])


@each_preset
def test_a_prompt_read_in_chunks(preset):
    model, ids, mask = build(preset=preset), tiny.token_ids(2, 9), mask_of("xxxxxxxxx", ".....xxxx")
    close(record(model, ids, attention_mask=mask, prefill_chunk_size=4)[1], record(model, ids, attention_mask=mask)[1])


@each_preset
def test_streaming(preset):
    pieces = []

    class Collector(TextStreamer):
        def on_finalized_text(self, text, stream_end=False):
            pieces.append(text)

    model, tokenizer, ids = build(preset=preset), tiny.tokenizer(), tiny.token_ids(1, 5)
    generate(model, ids, streamer=Collector(tokenizer, skip_prompt=True))
    assert len(pieces) > NEW
    assert "".join(pieces) == tokenizer.decode(generate(model, ids)[0, 5:])


@each_preset
def test_pipeline_with_batches_and_chats(preset, tmp_path):
    model, tokenizer = tiny.routed(preset=preset), tiny.tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    writer = pipeline("text-generation", str(tmp_path), device="cpu")
    options = {"max_new_tokens": NEW, "do_sample": False}

    def alone(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return model.generate(ids, **options)[0].tolist()

    prompts = ["The first prompt", "Next"]
    for prompt, [result] in zip(prompts, writer(prompts, batch_size=2, return_tensors=True, **options), strict=True):
        assert [token for token in result["generated_token_ids"] if token != tiny.PAD] == alone(prompt)
    [result] = writer([{"role": "user", "content": "Hi"}], return_tensors=True, **options)
    assert result["generated_token_ids"] == alone("<s>user\nHi</s>\n<s>assistant\n")


@each_pair(name=["llama", "gpt2", "mistral"], preset=PRESETS, keyword=["cache", "past_key_values"])
@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_a_second_batched_turn_continues_the_cache(name, preset, keyword):
    model, mask = build(name, preset), mask_of("xxxxx", "...xx")
    first, _ = record(model, tiny.token_ids(2, 5), 3, attention_mask=mask)
    ids = torch.cat([first.sequences, tiny.token_ids(2, 4, seed=1)], 1)
    mask = torch.cat([mask, mask_of("xxx...x", "xxxxxxx")], 1)
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[-1]))
    second, logits = record(model, ids, 3, attention_mask=mask, **{keyword: first.cache})
    assert lengths == [5 + 2, 1, 1]  # the real tokens of both rows that are not cached, and then steps
    for row in range(2):
        check_greedy(model, ids[row, mask[row].bool()], second.sequences[row], logits[row])


@each_preset
def test_a_users_dynamic_cache_is_filled_and_reused(preset):
    model, cache = build(preset=preset), DynamicCache()
    ids = torch.cat([generate(model, tiny.token_ids(1, 5), cache=cache), tiny.token_ids(1, 3, seed=1)], 1)
    assert cache.get_seq_length() == 5 + NEW - 1
    output, logits = record(model, ids, cache=cache)
    check_greedy(model, ids[0], output.sequences[0], logits[0])


@each_preset
@pytest.mark.parametrize("padding", [0, 3])
def test_longrope_switches_in_the_middle_of_a_reply(preset, padding):
    model, ids = build("phi3-longrope", preset), tiny.token_ids(1, padding + tiny.SHORT_CONTEXT - 4)
    mask = (torch.arange(ids.shape[1]) >= padding).long()[None]
    output, logits = record(model, ids, attention_mask=mask)
    check_greedy(model, ids[0, padding:], output.sequences[0], logits[0])


@each_preset
def test_longrope_switches_between_turns(preset):
    model = build("phi3-longrope", preset)
    first, _ = record(model, tiny.token_ids(1, 4))
    ids = torch.cat([first.sequences, tiny.token_ids(1, 8, seed=1)], 1)
    output, logits = record(model, ids, 3, cache=first.cache)
    check_greedy(model, ids[0], output.sequences[0], logits[0])


@pytest.mark.parametrize("cached", [0, 5])
def test_longrope_gives_a_chunked_prompt_one_set_of_angles(cached):
    model, ids = build("phi3-longrope"), tiny.token_ids(1, 2 * tiny.SHORT_CONTEXT + 9)
    mask = (torch.arange(ids.shape[1]) >= 3).long()[None]
    options = {"cache": model(ids[:, :cached], mask[:, :cached]).cache} if cached else {}
    output, logits = record(model, ids, 2, attention_mask=mask, prefill_chunk_size=4, **options)
    check_greedy(model, ids[0, 3:], output.sequences[0], logits[0])


def test_longrope_is_refused_where_the_text_cannot_run_again():
    model, ids = build("phi3-longrope"), tiny.token_ids(1, tiny.SHORT_CONTEXT - 2)
    expected = generate(model, ids, 3)[0, -3:]
    for inputs in (
        {"inputs_embeds": model.get_input_embeddings()(ids)},
        {"input_ids": ids, "prompt_lookup_num_tokens": 2},
    ):
        assert torch.equal(model.generate(**inputs, max_new_tokens=3, min_new_tokens=3)[0, -3:], expected)
        with pytest.raises(MoDError, match="at most 3 new tokens"):
            model.generate(**inputs, max_new_tokens=4)
    with pytest.raises(MoDError, match="Pass the whole text again"):
        model(ids[:, :3], cache=model(ids).cache)


@each_pair(name=["llama-biased", "gpt2", "mistral"], preset=PRESETS, routed=["target", "draft", "both"])
def test_assisted_decoding_gives_the_targets_text(name, preset, routed):
    source, ids = tiny.dense(name, dtype=torch.float64), tiny.token_ids(1, 6)
    target = source if routed == "draft" else tiny.wrap(source, preset=preset, budget=0.9)
    draft = source if routed == "target" else tiny.wrap(source, preset=preset, budget=0.8)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    (assisted, assisted_logits), (plain, logits) = record(target, ids, assistant_model=draft), record(target, ids)
    assert torch.equal(assisted.sequences, plain.sequences)
    close(assisted_logits.float(), logits)


@llama_and_gpt2
@each_preset
def test_prompt_lookup_gives_the_greedy_text(name, preset):
    model, ids = build(name, preset), tiny.token_ids(1, 4).repeat(1, 3)
    (looked_up, looked_up_logits), (plain, logits) = record(model, ids, prompt_lookup_num_tokens=3), record(model, ids)
    assert torch.equal(looked_up.sequences, plain.sequences)
    close(looked_up_logits.float(), logits)


@pytest.mark.parametrize("kind", ["static", "offloaded", "quantized", "paged"])
def test_other_caches_are_refused(kind):
    with pytest.raises(MoDError, match="not work with routing"):
        generate(tiny.routed(), tiny.token_ids(1, 4), cache_implementation=kind)


def test_the_hybrid_default_of_gemma_checkpoints_is_no_obstacle():
    model, ids = tiny.routed("gemma2"), tiny.token_ids(1, 4)
    expected = generate(model, ids)
    model.generation_config.cache_implementation = "hybrid"
    assert torch.equal(generate(model, ids), expected)


def test_topk_cannot_decode():
    with pytest.raises(MoDError, match="later tokens"):
        generate(tiny.routed(preset="paper"), tiny.token_ids(1, 4), routing="topk")


@pytest.mark.parametrize("draft", ["stock", "itself"])
def test_a_budget_in_assisted_decoding_is_the_targets_alone(draft):
    model, ids, routed = build(), tiny.token_ids(1, 6), []
    plain = record(model, ids, budget=1.0)[0]
    model.model.routes["mlp_1"].router.register_forward_hook(lambda *_: routed.append(1))
    assistant = model if draft == "itself" else tiny.dense(dtype=torch.float64, seed=1)
    assert torch.equal(record(model, ids, budget=1.0, assistant_model=assistant)[0].sequences, plain.sequences)
    assert bool(routed) == (draft == "itself")
