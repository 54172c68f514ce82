"""`generate`, `bench` and Transformers' pipeline with a prompt budget."""

import pytest
import tiny
import torch
from transformers import pipeline

from hf_mod.bench import bench
from hf_mod.generate import generate
from hf_mod.model.trace import Trace

PROMPT = "A prompt that is a good deal longer than its tail, with 1 or 2 digits."
IDS = tiny.tokenizer()(PROMPT, return_tensors="pt").input_ids
ROUTED = len(PROMPT) - 16


def prompts_alone():
    return tiny.routed(budget=1.0, budgets=[1.0], prompt_budget=0.6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts") / "small"
    prompts_alone().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("budget", [1.0, 0.8])
def test_generate_reports_the_prompt_apart_from_the_answer(budget, no_grad):
    model, tokenizer = tiny.routed(prompt_budget=0.8), tiny.tokenizer()
    budgets = {"budget": budget, "prompt_budget": 0.5}
    result = generate(model, PROMPT, max_new_tokens=12, chat=False, tokenizer=tokenizer, **budgets)
    ids = model.generate(IDS, max_new_tokens=12, trace=(trace := Trace()), **budgets)
    assert result["text"] == tokenizer.decode(ids[0, len(PROMPT) :], skip_special_tokens=True)
    flops, dense = (torch.cat([getattr(r, name)[0] for r in trace.reports()]) for name in ("flops", "dense_flops"))
    for name, part in {"": slice(None), "prompt_": slice(ROUTED), "answer_": slice(ROUTED, None)}.items():
        assert result[f"realised_{name}budget"] == pytest.approx(float(flops[part].sum() / dense[part].sum()))
    assert (result["realised_answer_budget"] == 1) == (budget == 1)
    assert (result["routed_prompt_tokens"], model.config.prompt_budget) == (ROUTED, 0.8)


def test_the_generate_command_says_what_was_routed(run, saved):
    def said(prompt, *options):
        return run("generate", saved, prompt, "--no-chat", "--max-new-tokens", 3, *options).err

    spent = generate(saved, PROMPT, max_new_tokens=3, chat=False, prompt_budget=0.9)["realised_prompt_budget"]
    line = f"{ROUTED} of the prompt's {len(PROMPT)} tokens at a realised prompt budget of {spent:.2f}; the rest and 3"
    assert line in said(PROMPT, "--prompt-budget", 0.9)
    assert line not in said(PROMPT)
    assert said(PROMPT, "--prompt-budget", 1).startswith("[3 tokens at a realised budget of 1.00")
    assert "too short to route" in said("Hi")


@pytest.mark.parametrize("command", [["generate", "Hi"], ["bench"], ["routes", "--text", "Hi"]])
def test_a_prompt_budget_is_refused_before_the_weights_load(command, run, saved, converted, monkeypatch):
    monkeypatch.setattr("hf_mod.checkpoint.loading.load_model", lambda *_: pytest.fail("The weights were loaded."))
    for model, budget, words in (converted, 0.5, "Add them with"), (saved, 0.01, "Its lowest is"), (saved, 2, "most 1"):
        result = run(command[0], model, *command[1:], "--prompt-budget", budget)
        assert (result.status, result.err.count("\n")) == (1, 1)
        assert words in result.err


def test_bench_routes_one_sides_prompt_and_leaves_out_its_dense_decode():
    model, routed, fed = prompts_alone(), [], []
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


def test_the_bench_command_tells_routings_gain_from_the_engines(run, saved):
    options = "bench", saved, "--new-tokens", 2, "--runs", 1, "--prompt-budget", 0.7, "--prompt-tokens"
    prefill = run(*options, 60, "--json").json()["prefill"]
    gains = [prefill[name]["median"] for name in ("speedup", "speedup_from_tuning", "speedup_from_routing")]
    assert gains[0] == pytest.approx(gains[1] * gains[2])
    out = " ".join(run(*options, 60).out.split())
    assert f"routed prompt {prefill['realised_prompt_budget']:.3f} prompt's tail 1.000" in out
    assert ("prompt 0.7" in out, "x from the engine, and" in out, out.count("routing alone")) == (True, True, 1)
    short = run(*options, 10, "--no-stock").out
    assert "too short to route" in short
    assert "stock" not in short


def test_the_pipeline_takes_a_prompt_budget(saved, no_grad):
    def written(pipe, **options):
        return pipe(PROMPT, max_new_tokens=12, do_sample=False, return_tensors=True, **options)[0][
            "generated_token_ids"
        ]

    model = prompts_alone()
    expected = {b: model.generate(IDS, max_new_tokens=12, prompt_budget=b)[0].tolist() for b in (0.4, 0.7, 1.0)}
    assert len(set(map(str, expected.values()))) == 3
    plain = pipeline("text-generation", str(saved))
    for budget, ids in expected.items():
        assert written(plain, prompt_budget=budget) == ids
        assert written(pipeline("text-generation", str(saved), prompt_budget=budget)) == ids
        assert written(pipeline("text-generation", str(saved), model_kwargs={"prompt_budget": budget})) == ids
