"""`bench`, and the timing and memory measurements under it."""

import pytest
import tiny
import torch

from hf_mod.bench import bench
from hf_mod.checkpoint.views import stock_twin
from hf_mod.evaluation.memory import peak_bytes
from hf_mod.evaluation.timing import speedup, time_generation


def test_bench_reports_every_side(run, converted, text):
    figures = run(
        "bench", converted, "--data", text, "--new-tokens", 8, "--runs", 3, "--batch-size", 2, "--json"
    ).json()
    assert figures["decode"]["realised_budget"] == pytest.approx(0.75, abs=0.1)
    for phase in (figures["prefill"], figures["decode"]):  # neither side of a prefill runs the last of the four layers
        assert 0.65 < phase["realised_budget"] < 0.95
        assert 1 < phase["ideal_speedup"] < 1 / phase["realised_budget"]
    assert (figures["engine"], figures["fallback"]) == ("cpu", None)
    assert figures["cache_bytes"]["stock"] == 2 * (96 + 8) * tiny.DEPTH * 2 * 16 * 4
    for side, weights in figures["weight_bytes"].items():
        assert weights + 0.9 * figures["cache_bytes"][side] < figures["peak_bytes"][side]
    assert "routing alone" in run("bench", converted, "--new-tokens", 2, "--runs", 1).out


def test_each_ratio_of_bench_is_that_of_its_two_sides():
    model = tiny.routed(dtype=torch.bfloat16)
    figures = bench(model, prompt_tokens=10, new_tokens=3, runs=1, tokenizer=tiny.tokenizer())
    decode = {name: value["median"] for name, value in figures["decode"].items() if isinstance(value, dict)}
    stock, float32, dense, routed = (decode[f"{side}_ms"] for side in ("stock", "stock_float32", "dense", "routed"))
    assert decode["speedup"] == stock / routed
    assert decode["speedup_from_tuning"] == stock / dense
    assert decode["speedup_from_routing"] == dense / routed
    assert decode["speedup_over_float32"] == float32 / routed
    assert decode["speedup_from_tuning_over_float32"] == float32 / dense
    assert decode["share_of_memory_limit"] == decode["memory_ms"] / dense
    assert figures["cache_bytes"]["stock_float32"] == 2 * figures["cache_bytes"]["stock"]
    assert model.dtype == torch.bfloat16
    alone = bench(model, prompt_tokens=10, new_tokens=3, runs=1, tokenizer=tiny.tokenizer(), stock_float32=False)
    assert set(alone["peak_bytes"]) == {"stock", "dense", "routed"}


def test_a_speed_up_is_taken_within_each_run():
    slow, fast = ([{"decode": ms} for ms in times] for times in ((10, 40, 90), (10, 10, 45)))
    assert speedup(slow, fast, "decode") == {"median": 2, "min": 1, "max": 4}


def test_bench_decodes_the_real_text_on_a_stock_model():
    model, passage, fed = tiny.routed(), tiny.token_ids(2, 20), []
    passage[0, 12] = tiny.EOS
    stock = stock_twin(model)
    assert type(stock).__name__ == "LlamaForCausalLM"
    assert torch.equal(stock(passage).logits, tiny.dense()(passage).logits)
    stock.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0]))
    time_generation(stock.generate, passage, 10)
    assert [ids.shape[1] for ids in fed] == [10] + [1] * 9
    assert torch.equal(torch.cat(fed, 1), passage[:, :-1])


def test_bench_routes_only_the_routed_side():
    model, calls = tiny.routed(), []
    model.model.routes["mlp_0"].router.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    figures = bench(model, prompt_tokens=10, new_tokens=3, runs=2, tokenizer=tiny.tokenizer())
    assert calls == [10, 1, 1, 1] * 3 + [10, 1, 1]  # warm-up and two runs, then memory
    assert (figures["engine"], figures["fallback"]) == ("torch", "a module has a hook")


def test_peak_memory_is_the_most_held_at_once():
    def work():
        for size in (1_000_000, 3_000_000, 2_000_000):
            torch.empty(size, dtype=torch.uint8)

    assert peak_bytes(work, torch.device("cpu")) == 3_000_000


def test_bench_routes_one_sides_prompt_and_leaves_out_its_dense_decode():
    model, routed, fed = tiny.prompts_alone(), [], []
    model.model.prompt_routes["mlp_0"].router.register_forward_hook(lambda *_: routed.append(1))
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    figures = bench(model, prompt_budget=0.5, prompt_tokens=60, new_tokens=5, runs=2, tokenizer=tiny.tokenizer())
    prefill, decode = figures["prefill"], figures["decode"]
    assert len(routed) == 2 + 3  # the timed runs, and once each to warm up, for the cache and for memory
    assert fed.count(1) == 2 * 2 * 5 + 5 + 3 * (3 + 2)  # only stock and dense decode while they are timed
    assert prefill["realised_prompt_budget"] < prefill["realised_budget"] < prefill["realised_answer_budget"] == 1
    assert 1 < prefill["ideal_speedup"] < 1 / prefill["realised_budget"]
    assert {"speedup", "speedup_from_routing", "speedup_from_tuning"} <= prefill.keys()
    assert decode.keys() == {"stock_ms", "dense_ms", "memory_ms", "speedup_from_tuning", "share_of_memory_limit"}
    assert figures["cache_bytes"]["routed"] == figures["cache_bytes"]["dense"]
    assert figures["routing_weight_bytes"] > 0


def test_bench_times_a_routed_answer_too_and_can_leave_out_stock():
    model = tiny.routed(prompt_budget=0.5, dtype=torch.bfloat16)
    figures = bench(model, prompt_tokens=40, new_tokens=5, runs=1, tokenizer=tiny.tokenizer(), stock=False)
    assert figures["decode"]["realised_budget"] < 1
    assert figures["decode"]["realised_prompt_budget"] is None
    assert figures["peak_bytes"].keys() == {"stock_float32", "dense", "routed"}
    assert {"speedup", "speedup_over_float32"} & figures["prefill"].keys() == {"speedup_over_float32"}


def test_the_bench_command_tells_routings_gain_from_the_engines(run, routes_prompts):
    options = "bench", routes_prompts, "--new-tokens", 2, "--runs", 1, "--prompt-budget", 0.7, "--prompt-tokens"
    prefill = run(*options, 60, "--json").json()["prefill"]
    gains = [prefill[name]["median"] for name in ("speedup", "speedup_from_tuning", "speedup_from_routing")]
    assert gains[0] == pytest.approx(gains[1] * gains[2])
    out = " ".join(run(*options, 60).out.split())
    assert f"routed prompt {prefill['realised_prompt_budget']:.3f} prompt's tail 1.000" in out
    assert ("prompt 0.7" in out, "x from the engine, and" in out, out.count("routing alone")) == (True, True, 1)
    short = run(*options, 10, "--no-stock").out
    assert "too short to route" in short
    assert "stock" not in short
