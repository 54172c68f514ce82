"""The models that these tests run on, and the checks that they share."""

import copy
import itertools
import random

import pytest
import reference
import tiny
import torch

PRESETS = ["retrofit", "paper"]
# LongRoPE's angles depend on the longest row so far, so it is neither causal nor independent of the batch.
NAMES = [name for name in tiny.BACKBONES if name != "phi3-longrope"]


def product(**factors):
    """Every combination of these factors' values, each as a dict."""
    return [dict(zip(factors, values, strict=True)) for values in itertools.product(*factors.values())]


def pairwise(cases):
    """A few of these dicts, always the same ones, in which any two settings that occur together still do."""
    pairs = [set(itertools.combinations(map(repr, case.items()), 2)) for case in cases]
    order, missing, chosen = random.Random(0).sample(range(len(cases)), len(cases)), set().union(*pairs), []
    while missing:
        chosen.append(max(order, key=lambda index: len(pairs[index] & missing)))
        missing -= pairs[chosen[-1]]
    subset = [cases[index] for index in sorted(chosen)]
    assert subset, "There must be at least two factors."
    for factors in itertools.combinations(cases[0], 2):
        covered, wanted = ({repr([case[name] for name in factors]) for case in each} for each in (subset, cases))
        assert covered == wanted, factors
    return subset


def each_pair(**factors):
    """Like a stack of `parametrize` marks, but it covers each pair of values and not every combination."""
    return pytest.mark.parametrize(list(factors), [[*case.values()] for case in pairwise(product(**factors))], ids=str)


def _named_mixes():
    """The units and `keep_kv` count as one factor, because together they decide which code runs."""
    units = product(units=[["attention"], ["mlp"], ["attention", "mlp"], ["block"]], keep_kv=[True, False])
    topk = {"selection": "topk", "causal": "router", "random_routing": False}
    cases = product(
        name=["llama", "gpt2"],
        units=[each for each in units if each["keep_kv"] or each["units"] != ["mlp"]],
        gate=["none", "sigmoid", "raw"],
        rank=[0, 2],
        rule=[
            topk | change
            for change in ({"selection": "threshold"}, {}, {"causal": "predictor"}, {"random_routing": True})
        ],
    )
    for case in pairwise(cases):
        yield case["name"], case["units"] | {"gate": case["gate"], "bypass_rank": case["rank"]} | case["rule"]


NAMED_MIXES = list(_named_mixes())
MIXES = [mix for _, mix in NAMED_MIXES]
NO_OP_PRESETS = [f"{preset}+no-ops" for preset in PRESETS]
NO_OPS = list(itertools.product(tiny.MIXTURES, NO_OP_PRESETS))


def attentions(name):
    """SDPA has no soft-cap for Gemma 2, and GPT-2's upcast eager attention refuses float64."""
    return {"gemma2": ["eager"], "gpt2-upcast": ["sdpa"]}.get(name, ["eager", "sdpa"])


def with_attentions(names, presets=PRESETS, **factors):
    """Each of these backbones with each preset. Attention functions and any other factors are covered pairwise."""
    cases = product(name=names, preset=presets, attention=["eager", "sdpa"], **factors)
    return [(*case.values(),) for case in pairwise([c for c in cases if c["attention"] in attentions(c["name"])])]


def mix_id(mix):
    kv = "kept" if mix["keep_kv"] else "dropped"
    causal = "random" if mix.get("random_routing") else mix["causal"]
    return "-".join([*mix["units"], mix["gate"], f"rank{mix['bypass_rank']}", kv, mix["selection"], causal])


_built = {}


def build(name="llama", preset="retrofit", dtype=torch.float64, **options):
    """A fresh `tiny.routed`, by default in float64, where rounding does not flip a threshold."""
    key = repr((name, preset, dtype, options))
    if key not in _built:  # copying takes a quarter of the time of building
        _built[key] = tiny.routed(name, preset, dtype=dtype, **options)
    return copy.deepcopy(_built[key])


def single(name="llama", preset="retrofit", **options):
    """In float32, on the PyTorch reference."""
    return plain(build(name, preset, torch.float32, **options))


def plain(model):
    """The model, kept on the reference. Below float64, "auto" may hand a pass without gradients to another engine."""
    model.set_engine("torch")
    return model


each_preset = pytest.mark.parametrize("preset", PRESETS)
each_backbone = pytest.mark.parametrize("name", tiny.BACKBONES)
llama_and_gpt2 = pytest.mark.parametrize("name", ["llama", "gpt2"])


def close(actual, expected):
    """Stock norms and softmax round to float32 inside, whatever the dtype."""
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def mask_of(*rows):
    """An attention mask from strings such as "..xxx", with a dot for padding."""
    return torch.tensor([[int(mark == "x") for mark in row] for row in rows])


def gradients(model, *losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def moved(model, loss):
    return {name for name, gradient in gradients(model, loss).items() if gradient.any()}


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
