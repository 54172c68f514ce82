"""The `generate` command and function, and Transformers' pipeline."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, pipeline

from hf_mod.bench import bench
from hf_mod.generate import generate
from hf_mod.model.trace import Trace

PROMPT = "A prompt that is a good deal longer than its tail, with 1 or 2 digits."
IDS = tiny.tokenizer()(PROMPT, return_tensors="pt").input_ids
ROUTED = len(PROMPT) - 16


def continued(model, **options):
    return generate(model, "hello there", max_new_tokens=12, tokenizer=tiny.tokenizer(), chat=False, **options)


def test_generate_gives_the_models_own_continuation(run, converted):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(converted, budget=0.5), tiny.tokenizer()
    ids = model.generate(**tokenizer("[b]Hello", return_tensors="pt"), max_new_tokens=12)
    result = run("generate", converted, "[b]Hello", "--budget", 0.5, "--max-new-tokens", 12, "--no-chat")
    assert result.out == tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"
    assert "realised budget" in result.err


def test_generate_options_change_the_text(converted):
    settings = [{}, {"chat": False}, {"temperature": 1.0}, {"temperature": 1.0, "seed": 1}, {"repetition_penalty": 0.2}]
    texts = [generate(converted, "Hello", max_new_tokens=16, **options)["text"] for options in settings]
    assert len(set(texts)) == len(settings)
    assert generate(converted, "Hello", max_new_tokens=16, temperature=1.0)["text"] == texts[2]


@pytest.mark.parametrize("budget", [1.0, 0.8])
def test_generate_reports_the_prompt_apart_from_the_answer(budget, no_grad):
    model, tokenizer = tiny.routed(prompt_budget=0.8, prompt_tail=16), tiny.tokenizer()
    budgets = {"budget": budget, "prompt_budget": 0.5}
    result = generate(model, PROMPT, max_new_tokens=12, chat=False, tokenizer=tokenizer, **budgets)
    ids = model.generate(IDS, max_new_tokens=12, trace=(trace := Trace()), **budgets)
    assert result["text"] == tokenizer.decode(ids[0, len(PROMPT) :], skip_special_tokens=True)
    flops, dense = (torch.cat([getattr(r, name)[0] for r in trace.reports()]) for name in ("flops", "dense_flops"))
    for name, part in {"": slice(None), "prompt_": slice(ROUTED), "answer_": slice(ROUTED, None)}.items():
        assert result[f"realised_{name}budget"] == pytest.approx(float(flops[part].sum() / dense[part].sum()))
    assert (result["realised_answer_budget"] == 1) == (budget == 1)
    assert (result["routed_prompt_tokens"], model.config.prompt_budget) == (ROUTED, 0.8)


def test_the_generate_command_says_what_was_routed(run, routes_prompts):
    def said(prompt, *options):
        return run("generate", routes_prompts, prompt, "--no-chat", "--max-new-tokens", 3, *options).err

    spent = generate(routes_prompts, PROMPT, max_new_tokens=3, chat=False, prompt_budget=0.9)["realised_prompt_budget"]
    line = f"{ROUTED} of the prompt's {len(PROMPT)} tokens at a realised prompt budget of {spent:.2f}; the rest and 3"
    assert line in said(PROMPT, "--prompt-budget", 0.9)
    assert line not in said(PROMPT)
    assert said(PROMPT, "--prompt-budget", 1).startswith("[3 tokens at a realised budget of 1.00")
    assert "too short to route" in said("Hi")


def test_the_pipeline_takes_a_prompt_budget(routes_prompts, no_grad):
    def written(pipe, **options):
        return pipe(PROMPT, max_new_tokens=12, do_sample=False, return_tensors=True, **options)[0][
            "generated_token_ids"
        ]

    model = tiny.prompts_alone()
    expected = {b: model.generate(IDS, max_new_tokens=12, prompt_budget=b)[0].tolist() for b in (0.4, 0.7, 1.0)}
    assert len(set(map(str, expected.values()))) == 3
    plain = pipeline("text-generation", str(routes_prompts))
    for budget, ids in expected.items():
        assert written(plain, prompt_budget=budget) == ids
        assert written(pipeline("text-generation", str(routes_prompts), prompt_budget=budget)) == ids
        assert written(pipeline("text-generation", str(routes_prompts), model_kwargs={"prompt_budget": budget})) == ids


def test_sampling_is_that_of_transformers_with_the_checkpoints_settings():
    model, tokenizer = tiny.routed(), tiny.tokenizer()
    model.generation_config.update(do_sample=True, top_k=20, top_p=0.8)
    inputs = tokenizer("hello there", return_tensors="pt")
    torch.manual_seed(5)
    ids = model.generate(**inputs, max_new_tokens=12, temperature=0.7)[0, 11:]
    assert continued(model, temperature=0.7, seed=5)["text"] == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "inherited",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"return_dict_in_generate": True, "output_attentions": True},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 3, "prefill_chunk_size": 2},
    ],
)
def test_inherited_generation_settings_leave_the_loop_as_it_is(inherited):
    model, lengths = tiny.routed(), []
    expected = continued(model)
    model.generation_config = GenerationConfig(**model.generation_config.to_diff_dict() | inherited)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].numel()))
    assert continued(model, speculate="off")["text"] == expected["text"]
    assert lengths == [11] + [1] * 11
    lengths.clear()
    bench(model, prompt_tokens=8, new_tokens=2, runs=1, tokenizer=tiny.tokenizer())
    assert set(lengths) == {8, 1}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_inherited_stop_strings_end_the_text(temperature):
    model = tiny.routed()
    model.generation_config.suppress_tokens = list(range(94, 259))  # the rest is printable
    whole = continued(model, temperature=temperature)["text"]
    model.generation_config.stop_strings = stop = whole[5]
    assert continued(model, temperature=temperature)["text"] == whole[: whole.index(stop) + 1]


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32), ("olmoe", torch.float32)]
)
def test_a_model_that_was_never_converted_runs_as_it_is(name, dtype, run, tmp_path):
    folder = tiny.save_dense(tmp_path / "dense", name, dtype=dtype)
    ids = tiny.dense(name, dtype=dtype).float().generate(IDS, max_new_tokens=8)[0, len(PROMPT) :]
    result = generate(folder, PROMPT, max_new_tokens=8, chat=False)
    assert (result["text"], result["realised_budget"]) == (tiny.tokenizer().decode(ids, skip_special_tokens=True), 1)
    assert result["engine"] == ("torch" if name == "olmoe" else "cpu")
    for flag in "--budget", "--prompt-budget":
        assert f"hf-mod convert MODEL OUT {flag} 0.7" in run("generate", folder, "Hi", flag, 0.7).err
