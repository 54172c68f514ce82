"""The equalities again, over drawn lengths, batch sizes, capacities and padding."""

import itertools

import tiny
import torch
from cases import build, check_batch, check_cached, check_row, close
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hf_mod.model.attention import CPU_CHUNK

lengths = st.integers(1, 12) | st.integers(CPU_CHUNK - 1, 3 * CPU_CHUNK)
seeds = st.integers(0, 1000)


@st.composite
def models(draw):
    """Options for `build`. Mistral stands for the sliding windows."""
    options = {
        "name": draw(st.sampled_from(["llama", "gpt2", "mistral"])),
        "attention": draw(st.sampled_from(["eager", "sdpa"])),
        "keep_kv": draw(st.booleans()),
    }
    if draw(st.booleans()):
        return {**options, "preset": "paper", "capacity": draw(st.sampled_from([0.01, 0.125, 0.5, 0.9, 1.0]))}
    return {**options, "budget": draw(st.sampled_from([0.3, 0.5, 0.75, 0.9]))}


@st.composite
def masks(draw):
    """Each row has a run of padding anywhere, of any length short of the whole row."""
    mask = torch.ones(draw(st.integers(1, 3)), length := draw(lengths), dtype=torch.long)
    for row in mask:
        size = draw(st.integers(0, length - 1))
        start = draw(st.sampled_from([0, length - size]) | st.integers(0, length - size))
        row[start : start + size] = 0
    return mask


def pieces(length, cuts):
    edges = sorted({0, length, *(cut % length for cut in cuts)})
    return [end - start for start, end in itertools.pairwise(edges)]


@settings(max_examples=40)
@given(models(), masks(), st.sampled_from(["causal", "topk", "training"]), seeds)
@example({"preset": "paper", "capacity": 0.125}, torch.ones(2, 1), "topk", 0)
@example({"keep_kv": False}, torch.ones(2, 2 * CPU_CHUNK + 1), "training", 0)
@torch.no_grad()
def test_any_batch_equals_the_reference(options, mask, mode, seed):
    model, ids = build(**options), tiny.token_ids(*mask.shape, seed)
    if mode == "training":
        check_batch(model.train(), ids, mask, topk=model.config.selection == "topk")
    else:
        check_batch(model, ids, mask, topk=mode == "topk", routing=mode)


@settings(max_examples=35)
@given(models(), masks(), st.lists(seeds, min_size=1, max_size=4), seeds)
@example({"preset": "paper"}, torch.ones(1, 3 * CPU_CHUNK), [5, 6], 0)
@example({"name": "mistral"}, torch.ones(2, 3 * CPU_CHUNK), [5, 6], 0)
@torch.no_grad()
def test_any_split_through_a_cache_equals_one_pass(options, mask, cuts, seed):
    check_cached(build(**options), tiny.token_ids(*mask.shape, seed), pieces(mask.shape[1], cuts), mask)


@settings(max_examples=25)
@given(models(), masks(), st.lists(seeds, max_size=3), st.booleans())
@torch.no_grad()
def test_any_packing_equals_each_document_alone(options, mask, cuts, topk):
    model, ids = build(**options), tiny.token_ids(*mask.shape)
    positions, documents = torch.zeros_like(ids), []
    for row, real in enumerate(mask):
        for columns in real.nonzero()[:, 0].split(pieces(int(real.sum()), cuts)):
            positions[row, columns] = torch.arange(len(columns))
            documents.append((row, columns))
    output = model(ids, mask, positions, routing="topk" if topk else "causal", output_routing=True)
    for row, columns in documents:
        check_row(model, output, row, ids, columns, topk)


@settings(max_examples=25)
@given(models(), st.integers(1, 3), lengths, lengths, seeds)
@torch.no_grad()
def test_no_continuation_changes_earlier_logits(options, rows, length, more, seed):
    model, ids = build(**options), tiny.token_ids(rows, length + more, seed)
    close(model(ids).logits[:, :length], model(ids[:, :length]).logits)
