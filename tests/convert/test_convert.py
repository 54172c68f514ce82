import json
import re
import time

import pytest
import tiny
import torch
from commands import Witness, start_command
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_mod import MoDError, MoDForCausalLM
from hf_mod.calibration.thresholds import cuts
from hf_mod.checkpoint import writing
from hf_mod.convert import convert, output
from hf_mod.evaluate import evaluate

IDS = tiny.token_ids(2, 40)
# The tiny model's windows realise budgets 0.055 apart, so means over 48 and over 32 of them differ by about 0.013.
SAMPLING_ERROR = 0.04


def load(folder, **options):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("name", tiny.BACKBONES)
def test_every_family_converts_and_equals_its_source_at_budget_one(name, text, tmp_path):
    source = tiny.save_dense(tmp_path / "dense", name, max_position_embeddings=64)
    convert(source, tmp_path / "out", data=text, tokens=128, tokenizer=tiny.tokenizer(), budget=0.75)
    expected = load(source)(IDS).logits
    torch.testing.assert_close(load(tmp_path / "out", budget=1.0)(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(load(tmp_path / "out")(IDS).logits, expected, atol=1e-2)


def test_the_checkpoint_is_complete_and_keeps_the_source_dtype(text, tmp_path):
    dense = tiny.dense(dtype=torch.bfloat16, max_position_embeddings=64)
    dense.generation_config.update(do_sample=True, temperature=0.3)
    tiny.save(tmp_path / "dense", dense)
    model = convert(tmp_path / "dense", tmp_path / "out", data=text, tokens=512, budget=0.75)

    saved = load_file(tmp_path / "out" / "model.safetensors")
    for name, tensor in dense.model.state_dict().items():
        assert saved[f"model.backbone.{name}"].dtype == torch.bfloat16
        assert torch.equal(saved.pop(f"model.backbone.{name}"), tensor)
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["model_type"], config["format_version"], config["source"]) == ("mod", 3, "dense")
    assert (type(model), model.dtype, model.generation_config.temperature) == (MoDForCausalLM, torch.bfloat16, 0.3)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHAT_TEMPLATE
    for file in (tmp_path / "out").iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
        assert file.stat().st_mode == (tmp_path / "out" / "config.json").stat().st_mode, file


@pytest.mark.parametrize("routing", [{"gate": "raw"}, {"random_routing": True}], ids=str)
def test_each_layer_realises_its_capacity(routing, source, text):
    model = convert(source, data=text, preset="paper", capacity=[0.5, 0.25], routing=routing, tokens=16_384)
    shares = model(tiny.token_ids(32, 128) % 94, output_routing=True).routing.shares.mean((1, 2))
    assert shares.tolist() == pytest.approx([0.5, 0.25], abs=0.04)


def test_a_threshold_stays_at_its_quantile_among_very_many_scores():
    scores = torch.randn(60_000, 8, generator=torch.Generator().manual_seed(0))
    (threshold,) = cuts(scores, torch.zeros(60_000, dtype=torch.bool), torch.tensor([0.4]))
    assert (scores > threshold).float().mean() == pytest.approx(0.4, abs=0.003)


@pytest.mark.parametrize("budget", [0.33, 0.5, 0.66, 0.75, 0.875, 0.98])
def test_one_checkpoint_realises_every_budget(converted, text, budget):
    assert evaluate(converted, text, budget=budget)["realised_budget"] == pytest.approx(budget, abs=SAMPLING_ERROR)


def test_calibration_beats_fresh_routers(converted, source, text):
    fitted = evaluate(converted, text)
    fresh = tiny.wrap(load(source), bypass_rank=0)
    fresh = evaluate(fresh, text, tokenizer=tiny.tokenizer())
    assert fitted["realised_budget"] < fresh["realised_budget"] + 0.02
    assert fitted["kl"] < 0.5 * fresh["kl"]


@pytest.mark.parametrize(("name", "causal"), [("llama", "predictor"), ("gpt2", "router")])
def test_the_paper_preset_realises_its_capacity_causally(name, causal, text, capsys):
    dense, tokenizer = tiny.dense(name, max_position_embeddings=128), tiny.tokenizer()
    options = {"preset": "paper", "capacity": 0.25, "routing": {"causal": causal}, "tokens": 16_384}
    model = convert(dense, data=text, tokenizer=tokenizer, **options)
    assert "far from the dense model" in capsys.readouterr().err
    ids = tokenizer(text.read_text("utf-8"), return_tensors="pt").input_ids[0, : 128 * 400].view(400, 128)[::8]
    shares = model(ids, output_routing=True).routing.decisions.float().mean((1, 2))
    assert shares.tolist() == pytest.approx([0.25, 0.25], abs=0.03)
    assert evaluate(model, text, budget=0.8, tokenizer=tokenizer)["realised_budget"] == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(
    "routing",
    [{"units": "block"}, {"units": "mlp"}, {"keep_kv": False}, {"bypass_rank": 0}, {"gate": "sigmoid"}],
    ids=str,
)
def test_other_mixes_calibrate_to_the_budget(routing, source, text):
    model = convert(source, data=text, routing=routing, budget=0.8, mix=0)
    assert evaluate(model, text, tokenizer=tiny.tokenizer())["realised_budget"] == pytest.approx(0.8, abs=0.02)


def test_a_model_in_memory_converts_like_its_folder_and_is_left_alone(source, converted, text):
    dense = load(source).train()
    before = dense.eval()(IDS).logits
    model = convert(dense.train(), data=text, budget=0.75)
    assert dense.training
    assert all(parameter.requires_grad for parameter in dense.parameters())
    assert torch.equal(model(IDS).logits, load(converted)(IDS).logits)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    assert torch.equal(dense.eval()(IDS).logits, before)


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_without_data_the_model_samples_its_own(with_tokenizer, tmp_path):
    dense = tiny.dense(max_position_embeddings=64)
    model = convert(
        dense, tmp_path / "out", tokenizer=tiny.tokenizer() if with_tokenizer else None, tokens=2048, budget=0.75
    )
    step = json.loads((tmp_path / "out" / "recipe.json").read_text())["steps"][0]
    assert "sampled" in step["data"]
    assert step["results"]["held_out"]
    assert step["results"]["realised_budget"] == pytest.approx(0.75, abs=0.06)
    assert model.config.budget == 0.75


@pytest.mark.parametrize("name", ["gpt2", "llama-biased"])
def test_no_calibrate_copies_shards_and_runs_only_at_budget_one(name, tmp_path, monkeypatch):
    dense = tiny.dense(name)
    dense.save_pretrained(tmp_path / "dense", max_shard_size="40KB")
    monkeypatch.setattr(writing, "SHARD_BYTES", 50_000)
    convert(tmp_path / "dense", tmp_path / "out", calibrate=False)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    model = load(tmp_path / "out")
    torch.testing.assert_close(model(IDS).logits, dense(IDS).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(MoDError, match="without calibration"):
        model.set_budget(0.75)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_old_pickled_checkpoint_converts(zipped, text, tmp_path):
    dense = tiny.dense("gpt2", max_position_embeddings=64)
    dense.config.save_pretrained(tmp_path / "dense")
    state = dense.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    torch.save(state, tmp_path / "dense" / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    model = convert(tmp_path / "dense", tmp_path / "out", data=text, tokens=64, tokenizer=tiny.tokenizer(), budget=0.75)
    torch.testing.assert_close(model(IDS, budget=1.0).logits, dense(IDS).logits, atol=1e-4, rtol=1e-4)


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_pickle_is_never_run(calibrate, tmp_path):
    tiny.backbone_config().save_pretrained(tmp_path / "dense")
    torch.save({"weight": Touches(tmp_path / "ran")}, tmp_path / "dense" / "pytorch_model.bin")
    with pytest.raises(MoDError, match="not safe to unpickle"):
        convert(tmp_path / "dense", tmp_path / "out", calibrate=calibrate)
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


def test_a_sources_code_runs_only_when_trusted(run, tmp_path):
    source = tiny.save_dense(tmp_path / "dense")
    (source / "own.py").write_text(
        "from transformers import LlamaConfig, PreTrainedTokenizerFast\n"
        "class Config(LlamaConfig): pass\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    changes = {
        "config.json": {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": [None, "own.Own"]}, "tokenizer_class": "Own"},
    }
    for file, change in changes.items():
        (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | change))
    run("convert", source, tmp_path / "careful", "--tokens", 64, "--budget", 0.75)
    assert not (tmp_path / "ran").exists()
    assert run("convert", source, tmp_path / "trusting", "--no-calibrate", "--trust-remote-code").status == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_missing_tensor_is_refused(calibrate, tmp_path):
    file = tiny.save_dense(tmp_path / "dense") / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if "1.mlp.up_proj" not in name}, file)
    with pytest.raises(MoDError, match=r"layers\.1\.mlp\.up_proj\.weight is missing"):
        convert(tmp_path / "dense", tmp_path / "out", calibrate=calibrate)


def test_a_faulty_copy_is_noticed(source, tmp_path, monkeypatch):
    monkeypatch.setattr(
        writing, "save_file", lambda shard, *a, **k: save_file({n: t + 1 for n, t in shard.items()}, *a, **k)
    )
    with pytest.raises(MoDError, match="differ from the source"):
        convert(source, tmp_path / "out", calibrate=False)


def test_a_model_that_computes_something_else_is_noticed(text):
    dense = tiny.dense(max_position_embeddings=64)
    dense.model.layers[1].register_forward_hook(lambda module, inputs, output: output.flip(-1))
    with pytest.raises(MoDError, match="differs from its source"):
        convert(dense, data=text, tokens=128, tokenizer=tiny.tokenizer(), budget=0.75)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_late_failure_leaves_nothing(failure, run, source, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise failure

    monkeypatch.setattr(output, "record", fail)
    result = run("convert", source, tmp_path / "new" / "out", "--no-calibrate")
    assert result.status != 0
    assert result.err.splitlines()[-1].startswith("error: ")
    assert not list(tmp_path.iterdir())


def test_sigterm_leaves_nothing(source, tmp_path):
    log, folder = tmp_path / "log", tmp_path / "work"
    folder.mkdir()
    process = start_command(log, "convert", source, folder / "out", "--tokens", 2_000_000, "--budget", 0.75)
    while not list(folder.iterdir()) and process.is_alive():
        time.sleep(0.1)
    time.sleep(1)
    process.terminate()
    process.join(300)
    assert log.read_text().endswith("error: Interrupted.\n")
    assert process.exitcode == 130
    assert not list(folder.iterdir())


def test_a_named_engine_samples_calibrates_and_measures(run, tmp_path, monkeypatch):
    source, engine = tiny.save_dense(tmp_path / "dense", max_position_embeddings=32), Witness(monkeypatch)
    for name in ("torch", "cpu"):
        assert not engine.requests
        assert run("convert", source, tmp_path / name, "--tokens", 64, "--engine", name, "--budget", 0.75).status == 0
    kinds = {(r.batch.length, r.stream is not None, bool(r.settings)) for r in engine.requests}
    sampled, dense_unit, routed_unit, measured = (
        (1, False, False),
        (32, True, False),
        (32, True, True),
        (32, False, True),
    )
    assert kinds >= {sampled, dense_unit, routed_unit, measured}
    torch.testing.assert_close(load(tmp_path / "cpu").state_dict(), load(tmp_path / "torch").state_dict())


@pytest.mark.parametrize(
    ("preset", "refuses"),
    [
        ("retrofit", lambda request: request.stream is not None and bool(request.settings)),
        ("retrofit", lambda request: request.stream is None and bool(request.settings)),
        ("paper", lambda request: request.topk),
    ],
    ids=["routed units", "whole passes", "top-k"],
)
def test_a_named_engine_refuses_before_the_work(preset, refuses, source, text, tmp_path, monkeypatch):
    engine, amount = Witness(monkeypatch, refuses), {"budget": 0.75} if preset == "retrofit" else {}
    with pytest.raises(MoDError, match='"cpu" engine cannot run this: it has no kernel'):
        convert(source, tmp_path / "out", data=text, preset=preset, engine="cpu", **amount)
    assert sum(request.batch.length for request in engine.requests) < 10
    assert not list(tmp_path.iterdir())


def test_an_offloaded_source_calibrates_like_a_whole_one(source, converted, text, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    places |= {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(tiny.DEPTH)}
    model = convert(source, tmp_path / "out", data=text, device_map=places, budget=0.75)
    # Not the tensors themselves: the factors of a bypass are fixed only up to their signs.
    torch.testing.assert_close(model(IDS).logits, load(converted)(IDS).logits, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_routed_model_loads_with_offloading(name, tmp_path):
    model = tiny.routed(name)
    model.save_pretrained(tmp_path / "routed")
    offloaded = load(tmp_path / "routed", device_map="auto", max_memory={"cpu": "100KB"}, offload_folder=tmp_path / "o")
    assert "disk" in offloaded.hf_device_map.values()
    torch.testing.assert_close(offloaded(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(offloaded.generate(IDS[:1], max_new_tokens=6), model.generate(IDS[:1], max_new_tokens=6))


def test_a_large_text_is_sampled(source, text, tmp_path, capsys):
    (tmp_path / "large.txt").write_text(text.read_text() * 20)
    convert(source, data=tmp_path / "large.txt", tokens=128, budget=0.75)
    assert re.search(r"Using a sample of 5\d\d,\d+ tokens", capsys.readouterr().err)  # 32 stretches of about 16,000
