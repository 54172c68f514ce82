"""The models that these tests run on, and the checks that they share."""

import itertools

import pytest
import reference
import tiny
import torch

PRESETS = ["retrofit", "paper"]
# LongRoPE's angles depend on the longest row so far, so it is neither causal nor independent of the batch.
NAMES = [name for name in tiny.BACKBONES if name != "phi3-longrope"]

MIXES = [
    {"units": units, "gate": gate, "bypass_rank": rank, "keep_kv": keep_kv, "selection": selection, "causal": causal}
    for units, gate, rank, keep_kv, (selection, causal) in itertools.product(
        [["attention"], ["mlp"], ["attention", "mlp"], ["block"]],
        ["none", "sigmoid"],
        [0, 2],
        [True, False],
        [("threshold", "router"), ("topk", "router"), ("topk", "predictor")],
    )
    if keep_kv or units != ["mlp"]
]
MIXES += [mix | {"gate": "raw"} for mix in MIXES if mix["gate"] == "sigmoid" and mix["units"] == ["block"]]
MIXES += [
    mix | {"random_routing": True} for mix in MIXES[::2] if (mix["selection"], mix["causal"]) == ("topk", "router")
]
NO_OPS = [(name, f"{preset}+no-ops") for name in tiny.MIXTURES for preset in PRESETS]


def attentions(name):
    """SDPA has no soft-cap for Gemma 2, and GPT-2's upcast eager attention refuses float64."""
    return {"gemma2": ["eager"], "gpt2-upcast": ["sdpa"]}.get(name, ["eager", "sdpa"])


def mix_id(mix):
    kv = "kept" if mix["keep_kv"] else "dropped"
    causal = "random" if mix.get("random_routing") else mix["causal"]
    return "-".join([*mix["units"], mix["gate"], f"rank{mix['bypass_rank']}", kv, mix["selection"], causal])


def build(name="llama", preset="retrofit", **options):
    """In float64, where rounding does not flip a threshold."""
    return tiny.routed(name, preset, dtype=torch.float64, **options)


each_preset = pytest.mark.parametrize("preset", PRESETS)
each_backbone = pytest.mark.parametrize("name", tiny.BACKBONES)
llama_and_gpt2 = pytest.mark.parametrize("name", ["llama", "gpt2"])


def close(actual, expected):
    """Stock norms and softmax round to float32 inside, whatever the dtype."""
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def mask_of(*rows):
    """An attention mask from strings such as "..xxx", with a dot for padding."""
    return torch.tensor([[int(mark == "x") for mark in row] for row in rows])


def check_row(model, output, row, ids, columns=slice(None), topk=False):
    """These columns of a row of `output` have the logits, decisions, scores and FLOPs of that sequence alone."""
    expected, report = reference.forward(model, ids[row, columns], topk), output.routing
    for unit, decisions, scores in zip(report.units, report.decisions, report.scores, strict=True):
        assert decisions[row, columns].tolist() == expected.decisions[unit].tolist(), unit
        if unit in expected.scores:
            close(scores[row, columns], expected.scores[unit])
    close(output.logits[row, columns], expected.logits)
    assert report.flops[row, columns].tolist() == expected.flops.tolist()
    assert report.dense_flops[row, columns].tolist() == expected.dense_flops.tolist()


def check_batch(model, ids, mask=None, topk=False, **options):
    """Run a batch, compare each row with the reference, and return the output."""
    output = model(ids, mask, output_routing=True, **options)
    for row in range(len(ids)):
        check_row(model, output, row, ids, slice(None) if mask is None else mask[row].bool(), topk)
    return output


def check_cached(model, ids, sizes, mask=None):
    """Feeding pieces of these sizes through a cache gives what one pass gives. Returns the cache."""
    assert sum(sizes) == ids.shape[1]
    whole = model(ids, mask, use_cache=False, output_routing=True)
    cache = None
    for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        step = model(ids[:, start:end], None if mask is None else mask[:, :end], cache=cache, output_routing=True)
        cache = step.cache
        assert torch.equal(step.routing.decisions, whole.routing.decisions[..., start:end])
        assert torch.equal(step.routing.flops, whole.routing.flops[:, start:end])
        close(step.logits, whole.logits[:, start:end])
        assert cache.get_seq_length() == end
    return cache
