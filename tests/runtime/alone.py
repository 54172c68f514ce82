"""What `generate()` gives a request by itself, which is what the runtime must give it in any company."""

import pytest
import torch

from hf_mod.model.trace import Trace
from hf_mod.runtime.realised import realised_budgets
from hf_mod.runtime.sampler import SamplingParams


def by_itself(model, ids, new, **budgets):
    """The new tokens, and the realised budgets."""
    trace, ids = Trace(), torch.tensor([ids])
    output = model.generate(ids, max_new_tokens=new, do_sample=False, eos_token_id=None, trace=trace, **budgets)
    return output[0, ids.shape[1] :].tolist(), pytest.approx(realised_budgets(trace.reports()))


def request(runtime, ids, new, **options):
    return runtime.sequence(ids, SamplingParams(new, ignore_eos=True), **options)


def result(sequence):
    assert (sequence.finish_reason, sequence.error) == ("length", None)
    return sequence.answer_ids, sequence.realised_budgets


def run(runtime, *sequences):
    """Submit these, and step until nothing is left to do."""
    for sequence in sequences:
        runtime.submit(sequence)
    while runtime.busy:
        runtime.step()
    check_blocks(runtime)


def check_blocks(runtime):
    """Each block is free, idle or in use, and has as many users as there are block tables that name it."""
    scheduler, blocks = runtime.scheduler, runtime.scheduler.blocks
    assert sorted(blocks.users.elements()) == sorted(block for each in scheduler.running for block in each.blocks)
    assert sorted([*blocks.users, *blocks.idle, *blocks.free]) == list(range(runtime.pool.blocks))
    assert {block: key for key, block in blocks.by_hash.items()} == blocks.hash_of
    assert set(blocks.idle) == set(blocks.hash_of) - set(blocks.users)
    assert not any(each.blocks for each in scheduler.waiting)
