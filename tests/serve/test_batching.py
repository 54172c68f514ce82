"""Continuous batching gives each request what `generate()` gives it alone."""

import pytest
import tiny
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_mod import MoDError
from hf_mod.batching import passes
from hf_mod.model.trace import Trace
from hf_mod.runtime.realised import realised_budgets

LENGTHS, NEW = (70, 3, 41, 1, 23, 100), 12
PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in LENGTHS]
GREEDY = GenerationConfig(do_sample=False, max_new_tokens=NEW, eos_token_id=-1)
BUDGETS = [
    {"budget": budget, "prompt_budget": prompt_budget}
    for budget, prompt_budget in [(1.0, 0.5), (0.6, None), (0.75, 1.0), (1.0, 1.0), (0.9, 0.7), (0.6, 0.5)]
]


def by_itself(model, ids, **budgets):
    trace, ids = Trace(), torch.tensor([ids])
    new = model.generate(ids, max_new_tokens=NEW, do_sample=False, eos_token_id=None, trace=trace, **budgets)
    return new[0, ids.shape[1] :].tolist(), pytest.approx(realised_budgets(trace.reports()))


def batched(model, budgets, **sizes):
    config = ContinuousBatchingConfig(**{"page_size": 8, "num_blocks": 60, "max_batch_tokens": 48} | sizes)
    manager, traces = model.init_continuous_batching(GREEDY, config), [Trace() for _ in PROMPTS]
    for index, (ids, own, trace) in enumerate(zip(PROMPTS, budgets, traces, strict=True)):
        manager.add_request(ids, str(index), trace=trace, **own)
    manager.start()
    try:
        results = sorted((manager.get_result(timeout=200) for _ in PROMPTS), key=lambda result: result.request_id)
    finally:
        manager.stop(hard_stop=True)
    assert [result.error for result in results] == [None] * len(PROMPTS)
    return [(r.generated_tokens, realised_budgets(t.reports())) for r, t in zip(results, traces, strict=True)], traces


@pytest.fixture
def steps(monkeypatch):
    """The rows of each shared pass."""
    seen, request = [], passes.Together._request
    monkeypatch.setattr(passes.Together, "_request", lambda self, rows: seen.append(rows) or request(self, rows))
    return seen


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, engine) for name in ("llama", "gpt2", "gemma3_text") for engine in ("cpu", "torch")] + [("olmoe", "torch")],
)
def test_requests_at_different_budgets_share_a_pass(name, engine, steps):
    model = tiny.routed(name, prompt_budget=0.6, prompt_tail=4)
    model.set_engine(engine)
    results, traces = batched(model, BUDGETS)
    assert results == [by_itself(model, ids, **own) for ids, own in zip(PROMPTS, BUDGETS, strict=True)]
    assert max(len({(row.job.budget, row.job.prompt_budget) for row in rows}) for rows in steps) >= 4
    assert {trace.engine for trace in traces} == {engine}


def test_pages_that_are_longer_than_a_run_of_keys():
    model = tiny.routed(units="block", prompt_budget=0.6, prompt_tail=4)
    results = batched(model, BUDGETS, page_size=40)[0]
    assert results == [by_itself(model, ids, **own) for ids, own in zip(PROMPTS, BUDGETS, strict=True)]


def test_a_request_that_is_started_again_to_make_room_keeps_its_prompts_end(steps):
    model = tiny.routed(prompt_budget=0.6, prompt_tail=4)
    results = batched(model, BUDGETS, page_size=4, num_blocks=30, safety_margin=0.0)[0]
    assert any(not row.start and len(row.ids) > row.job.prompt_length for rows in steps for row in rows)
    assert results == [by_itself(model, ids, **own) for ids, own in zip(PROMPTS, BUDGETS, strict=True)]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"preset": "paper"}, "leave no keys"),
        ({"hold_budget": True, "prompt_budget": 0.6, "prompt_tail": 4}, "holds its own budget"),
        ({"name": "phi3-longrope"}, "angles change"),
    ],
)
def test_what_cannot_share_the_cache_runs_alone_and_says_so(options, reason, capsys):
    model, budgets = tiny.routed(**options), [{"budget": budget} for budget in (1.0, 0.8, None)] * 2
    assert batched(model, budgets)[0] == [by_itself(model, ids, **b) for ids, b in zip(PROMPTS, budgets, strict=True)]
    assert reason in capsys.readouterr().err


def test_generate_batch_takes_budgets_and_returns_several_sequences():
    model, twice = tiny.prompts_alone(), GenerationConfig(**GREEDY.to_diff_dict() | {"do_sample": True, "top_k": 1})
    twice.num_return_sequences = 2
    results = model.generate_batch(PROMPTS[:3], twice, prompt_budget=0.45)
    expected = [by_itself(model, ids, prompt_budget=0.45)[0] for ids in PROMPTS[:3] for _ in range(2)]
    assert [result.generated_tokens for result in results.values()] == expected
    assert expected[0] != by_itself(model, PROMPTS[0], prompt_budget=1.0)[0]


def test_an_answer_ends_with_the_context():
    model = tiny.wrap(tiny.dense("gpt2", max_position_embeddings=75))
    (result,) = model.generate_batch(PROMPTS[:1], GREEDY).values()
    assert (len(result.generated_tokens), result.error) == (5, None)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "from 1 to 1023 tokens"),
        ([1] * 1024, {}, "not 1024"),
        ([1, 259], {}, "vocabulary"),
        ([1], {"budget": 0.5}, "prompts alone"),
        ([1], {"prompt_budget": 0.01}, "lowest"),
    ],
)
def test_bad_requests_are_refused(prompt, options, cause):
    with pytest.raises(MoDError, match=cause):
        tiny.prompts_alone().generate_batch([[1, 2], prompt], GREEDY, **options)
