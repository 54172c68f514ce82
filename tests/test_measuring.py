import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from hf_mod import MoDError
from hf_mod.bench import bench, stock_twin
from hf_mod.evaluate import evaluate
from hf_mod.generate import generate
from hf_mod.memory import peak_bytes
from hf_mod.model.int8 import Int8Linear
from hf_mod.quantize import quantized
from hf_mod.timing import speedup, time_generation


def test_eval_matches_a_plain_computation(run, converted, source, text):
    figures = run("eval", converted, "--data", text, "--windows", 5, "--json").json()
    ids = tiny.tokenizer()(text.read_text("utf-8"), return_tensors="pt").input_ids[0]
    windows = ids[: len(ids) // 128 * 128].view(-1, 128)
    windows = windows[:: len(windows) // 5][:5]
    with torch.no_grad():
        routed = AutoModelForCausalLM.from_pretrained(converted)(windows, labels=windows, output_routing=True)
        dense = AutoModelForCausalLM.from_pretrained(source)(windows, labels=windows)
    ours, theirs = (output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (routed, dense))
    expected = {
        "perplexity": math.exp(routed.loss),
        "dense_perplexity": math.exp(dense.loss),
        "kl": float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean")),
        "top1_agreement": float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()),
        "realised_budget": routed.routing.budget,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert figures["realised_budget"] < figures["model_flop_share"] < 1
    assert figures["cache_bytes"] == figures["dense_cache_bytes"]
    table = run("eval", converted, "--data", text, "--windows", 5).out
    assert f"{expected['perplexity']:.2f}" in table


def test_eval_compares_with_the_reference_that_it_is_given(converted, source, text, tmp_path):
    own = evaluate(converted, text, windows=2)
    assert evaluate(converted, text, windows=2, reference=source)["kl"] == pytest.approx(own["kl"], rel=1e-4)
    other = tiny.save_dense(tmp_path / "other", seed=1)
    assert evaluate(converted, text, windows=2, reference=other)["kl"] > 2 * own["kl"]


def test_eval_is_causal_and_leaves_a_model_in_memory_as_it_was(text):
    model, options = tiny.routed(preset="paper").train(), {"tokenizer": tiny.tokenizer(), "windows": 2}
    figures = evaluate(model, text, **options)
    assert figures["cache_bytes"] < 0.9 * figures["dense_cache_bytes"]
    assert evaluate(model, text, budget=1.0, **options)["kl"] == pytest.approx(0, abs=1e-6)
    assert (model.training, model.config.budget) == (True, None)
    assert figures == evaluate(model.eval(), text, **options)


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


def test_a_half_precision_checkpoint_stays_so_with_the_figures_of_float32(run, converted, text, tmp_path):
    AutoModelForCausalLM.from_pretrained(converted, dtype="bfloat16").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    ours, plain = (
        run("eval", tmp_path, "--data", text, "--windows", 2, "--json", "--engine", engine).json()
        for engine in ("auto", "torch")
    )
    assert (ours["dtype"], plain["dtype"]) == ("bfloat16", "float32")
    for name in ("perplexity", "dense_perplexity", "kl", "realised_budget"):
        assert ours[name] == pytest.approx(plain[name], rel=1e-5)


def test_each_command_takes_an_engine_and_says_which_ran(run, converted, text):
    assert "on the cpu engine]" in run("generate", converted, "Hello", "--max-new-tokens", 2).err
    assert "on the torch engine]" in run("generate", converted, "Hello", "--max-new-tokens", 2, "--engine", "torch").err
    assert "on the torch engine." in run("bench", converted, "--new-tokens", 2, "--runs", 1, "--engine", "torch").out
    for command in (["generate", "Hi"], ["bench"], ["eval", "--data", text], ["routes", "--text", "Hi"]):
        result = run(command[0], converted, *command[1:], "--engine", "fast")
        assert (result.status, result.err) == (1, 'error: The engine must be auto, torch, cpu or cuda, not "fast".\n')
    mixture, options = tiny.routed("mixtral"), {"tokenizer": tiny.tokenizer(), "max_new_tokens": 2}
    assert "mixtures of experts" in generate(mixture, "Hello", **options)["fallback"]
    with pytest.raises(MoDError, match="mixtures of experts"):
        generate(mixture, "Hello", engine="cpu", **options)
    assert mixture.model.engine == "auto"


def test_a_saved_int8_checkpoint_is_compared_with_the_original(run, converted, source, text):
    small = source.parent / "int8"
    quantized(AutoModelForCausalLM.from_pretrained(converted)).save_pretrained(small)
    tiny.tokenizer().save_pretrained(small)
    saved, made = evaluate(small, text, windows=2), evaluate(converted, text, windows=2, quantize="int8")
    assert saved["kl"] == pytest.approx(made["kl"], rel=1e-4)
    assert "original checkpoint with --quantize int8" in run("bench", small).err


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


def test_peak_memory_is_the_most_held_at_once():
    def work():
        for size in (1_000_000, 3_000_000, 2_000_000):
            torch.empty(size, dtype=torch.uint8)

    assert peak_bytes(work, torch.device("cpu")) == 3_000_000


def test_each_command_quantises(run, converted, text, monkeypatch):
    options = "--data", text, "--json", "--quantize", "int8"
    figures = run("eval", converted, "--windows", 2, "--budget", 1, *options).json()
    assert 1e-6 < figures["kl"] < 0.01  # from the unquantised model
    weights = run("bench", converted, "--new-tokens", 2, "--runs", 1, *options).json()["weight_bytes"]
    assert weights["routed"] < 0.8 * weights["stock"]
    calls, forward = [], Int8Linear.forward
    monkeypatch.setattr(Int8Linear, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    assert (
        run("generate", converted, "Hello", "--max-new-tokens", 3, "--quantize", "int8", "--engine", "torch").status
        == 0
    )
    assert calls
