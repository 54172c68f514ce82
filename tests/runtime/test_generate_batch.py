"""`generate_batch`, and the manager from `init_continuous_batching`."""

import asyncio
import time

import accelerate
import pytest
import tiny
import torch
from alone import by_itself
from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_mod import MoDError

PROMPTS, NEW = [tiny.token_ids(1, length, length)[0].tolist() for length in (70, 3, 41)], 12
GREEDY = GenerationConfig(do_sample=False, max_new_tokens=NEW, eos_token_id=-1)
MODEL = tiny.routed(prompt_budget=0.6, prompt_tail=4)


def test_each_request_has_its_own_budgets():
    sizes = ContinuousBatchingConfig(page_size=8, num_blocks=12, max_batch_tokens=48)
    manager, budgets = MODEL.init_continuous_batching(GREEDY, sizes), [{"budget": 1.0}, {"prompt_budget": 0.5}, {}]
    for index, (ids, own) in enumerate(zip(PROMPTS, budgets, strict=True)):
        assert manager.add_request(ids, str(index), **own) == str(index)
    manager.start()
    manager.stop()
    assert {each.request_id: each.generated_tokens for each in manager} == {
        str(index): by_itself(MODEL, ids, NEW, **own)[0]
        for index, (ids, own) in enumerate(zip(PROMPTS, budgets, strict=True))
    }
    assert (manager.runtime.max_tokens, manager.is_running(), manager.get_result()) == (96, False, None)


def test_generate_batch_takes_budgets_and_returns_several_sequences():
    model, twice = tiny.prompts_alone(), GenerationConfig(**GREEDY.to_diff_dict() | {"do_sample": True, "top_k": 1})
    twice.num_return_sequences = 2
    results = model.generate_batch(PROMPTS, twice, prompt_budget=0.45)
    expected = [by_itself(model, ids, NEW, prompt_budget=0.45)[0] for ids in PROMPTS for _ in range(2)]
    assert [result.generated_tokens for result in results.values()] == expected
    assert expected[0] != by_itself(model, PROMPTS[0], NEW, prompt_budget=1.0)[0]


def test_samples_differ_and_follow_the_seed():
    def sampled(seed=None):
        generation = GenerationConfig(do_sample=True, max_new_tokens=NEW, num_return_sequences=2)
        results = MODEL.generate_batch(PROMPTS[:1], generation, ContinuousBatchingConfig(seed=seed))
        return [result.generated_tokens for result in results.values()]

    first = sampled(3)
    assert first == sampled(3) != sampled(9)
    assert first[0] != first[1]
    assert (torch.manual_seed(0) and sampled()) == (torch.manual_seed(0) and sampled())


def test_a_stream_has_each_token_and_a_cancelled_request_no_result():
    tokens = by_itself(MODEL, PROMPTS[0], NEW)[0]
    config = ContinuousBatchingConfig(return_logprobs=True)
    with MODEL.continuous_batching_context_manager(GREEDY, continuous_batching_config=config) as manager:
        with manager.pause():
            manager.cancel_request(manager.add_request(PROMPTS[1]))
            name = manager.add_request(PROMPTS[0], streaming=True, record_timestamps=True, eos_token_id=tokens[5])
        results = list(manager.request_id_iter(name))
    end = tokens.index(tokens[5]) + 1
    assert [each.generated_tokens for each in results] == [tokens[:count] for count in range(1, end + 1)]
    assert len(results[-1].logprobs) == len(results[-1].timestamps) == end
    assert list(manager) == []


def test_a_handler_gets_its_result_in_the_event_loop():
    async def ask(manager):
        done = asyncio.get_running_loop().create_future()
        manager.register_result_handler("mine", done.set_result)
        manager.add_request(PROMPTS[1], "mine")
        return await asyncio.wait_for(done, 200)

    with MODEL.continuous_batching_context_manager(GREEDY) as manager:
        assert asyncio.run(ask(manager)).generated_tokens == by_itself(MODEL, PROMPTS[1], NEW)[0]


def test_weights_that_change_in_a_pause_meet_no_stale_keys(no_grad):
    model = tiny.routed()
    with model.continuous_batching_context_manager(GREEDY) as manager:
        manager.add_request(PROMPTS[0])
        before = manager.get_result(timeout=200).generated_tokens
        with manager.pause():
            model.model.backbone.layers[0].self_attn.v_proj.weight.neg_()
        manager.add_request(PROMPTS[0])
        assert manager.get_result(timeout=200).generated_tokens == by_itself(model, PROMPTS[0], NEW)[0] != before


def test_a_hard_stop_fails_what_is_left():
    manager = MODEL.init_continuous_batching(GREEDY)
    manager.add_request(PROMPTS[0], max_new_tokens=900)
    manager.start()
    manager.stop(hard_stop=True)
    assert [(each.is_finished(), each.error) for each in manager] == [(True, "The manager was stopped.")]


def test_a_cancelled_requests_id_can_be_used_again():
    manager = MODEL.init_continuous_batching(GREEDY)
    manager.cancel_request(manager.add_request(PROMPTS[0], "mine"))
    manager.add_request(PROMPTS[1], "mine")
    manager.start()
    manager.stop()
    assert [(each.generated_tokens, each.error) for each in manager] == [(by_itself(MODEL, PROMPTS[1], NEW)[0], None)]


def test_streams_can_be_read_one_after_the_other():
    with MODEL.continuous_batching_context_manager(GREEDY) as manager:
        with manager.pause():
            names = manager.add_requests(PROMPTS[1:], streaming=True)
        for name in reversed(names):
            assert [len(each.generated_tokens) for each in manager.request_id_iter(name)] == [*range(1, NEW + 1)]


@pytest.mark.parametrize("stops", [[{}, {"hard_stop": True}], [{"block": False}]])
def test_a_manager_starts_again_however_it_was_stopped(stops):
    manager = MODEL.init_continuous_batching(GREEDY)
    manager.add_request(PROMPTS[1])
    manager.start()
    for options in stops:
        manager.stop(**options)
    manager.add_request(PROMPTS[1])
    manager.start()
    assert [manager.get_result(timeout=200).error for _ in range(2)] == [None, None]
    time.sleep(0.05)  # for a thread that would end
    manager.add_request(PROMPTS[1])
    assert (manager.is_running(), manager.get_result(timeout=200).error) == (True, None)
    manager.stop()


def test_a_generation_config_without_an_end_token_takes_the_models():
    model, tokens = tiny.routed(), by_itself(tiny.routed(), PROMPTS[0], NEW)[0]
    model.generation_config.eos_token_id = tokens[3]
    (result,) = model.generate_batch(PROMPTS[:1], GenerationConfig(max_new_tokens=NEW)).values()
    assert result.generated_tokens == tokens[: tokens.index(tokens[3]) + 1]


def test_a_model_that_is_offloaded_whole(tmp_path):
    (model := tiny.routed()).save_pretrained(tmp_path / "model")
    accelerate.cpu_offload(offloaded := type(model).from_pretrained(tmp_path / "model"), torch.device("cpu"))
    (result,) = offloaded.generate_batch(PROMPTS[1:2], GREEDY).values()
    assert (offloaded.device.type, result.generated_tokens) == ("meta", by_itself(model, PROMPTS[1], NEW)[0])


def test_an_answer_ends_with_the_context():
    model = tiny.wrap(tiny.dense("gpt2", max_position_embeddings=75))
    (result,) = model.generate_batch(PROMPTS[:1], GREEDY).values()
    assert (len(result.generated_tokens), result.error) == (5, None)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "empty"),
        ([1] * 1024, {}, "1,024 in all"),
        ([1, 259], {}, "vocabulary"),
        ([1], {"budget": 0.5}, "prompts alone"),
        ([1], {"prompt_budget": 0.01}, "lowest"),
    ],
)
def test_bad_requests_are_refused(prompt, options, cause):
    with pytest.raises(MoDError, match=cause):
        tiny.prompts_alone().generate_batch([[1, 2], prompt], GREEDY, **options)
