"""The routers for every token and for prompts."""

from collections import Counter

import pytest
import torch
from conftest import BLOCK, TOLERANCE, prompt, routed
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.linear import LinearBase

from tests import tiny

DENSE = {"budget": 1.0, "prompt_budget": 1.0}
MIXED = [
    (prompt(70), {}),
    (prompt(45, 1), DENSE),
    (prompt(50, 2), {"budget": 1.0}),
    (prompt(5, 3), {"budget": 0.6}),
    (prompt(41, 4), {"budget": 0.9, "prompt_budget": 1.0}),
]


@pytest.mark.parametrize("name", [name for name in tiny.BACKBONES if name not in (*tiny.MIXTURES, "phi3-longrope")])
def test_each_family_under_chunked_prefill_with_mixed_budgets(serve, name):
    served = serve(routed(name), max_num_batched_tokens=48)
    outputs = served.check(*MIXED)
    assert served.error(outputs[0], **DENSE) > 100 * TOLERANCE


def test_longrope_keeps_the_short_context_by_default(serve):
    rope = tiny.BACKBONES["phi3-longrope"]["rope_parameters"]
    rope = rope | {name: rope[name] * 4 for name in ("short_factor", "long_factor")}
    served = serve(routed("phi3-longrope", {"rope_parameters": rope, "hidden_size": 128}), max_model_len=None)
    assert served.llm.model_config.max_model_len == tiny.SHORT_CONTEXT
    served.check((prompt(10), {}))


@pytest.mark.parametrize(
    "routing",
    [
        {"preset": "paper", "keep_kv": True, "capacity": 0.5, "causal": "predictor"},
        {"units": ["attention"], "gate": "raw", "budget": 0.8},
        {"units": ["block"], "budget": 0.75, "prompt_budget": 0.6, "prompt_tail": 8},
    ],
    ids=["top-k", "raw gate", "blocks"],
)
def test_other_units_and_gates(serve, routing):
    serve(routed(**routing)).check((prompt(40), {}), (prompt(30, 1), {"budget": 1.0}), (prompt(9), {"budget": 0.9}))


def test_the_prefix_cache_shares_only_what_is_the_same(serve):
    served, text = serve(routed()), prompt(4 * BLOCK)
    for length, budgets, blocks in [
        (100, DENSE, 0),
        (100, {}, 0),
        (100, {"prompt_budget": 0.8}, 0),
        (100, {}, 3),
        (100, {"budget": 1.0}, 2),  # the third block holds some of the tail
        (120, {}, 2),
        (110, {"budget": 0.9}, 3),
        (70, {}, 1),
        (120, DENSE, 3),
    ]:
        (output,) = served.check((text[:length], budgets), new=2)
        assert output.num_cached_tokens == blocks * BLOCK, (length, budgets)


def test_a_preempted_answer_is_not_taken_for_a_prompt(serve):
    served = serve(routed(), num_gpu_blocks_override=5, max_model_len=128, disable_log_stats=False)
    served.check((prompt(50), {}), (prompt(45, 1), {"budget": 1.0}), new=30)
    assert served.preemptions


def test_a_scored_prompt_runs_as_an_answer_does(serve):
    served, ids = serve(routed()), prompt(40)
    (output,) = served.generate((ids, {}), new=1, prompt_logprobs=0)
    ours = served.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(39), ids[1:]]
    theirs = [step[token].logprob for step, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    assert (ours - torch.tensor(theirs)).abs().max() < TOLERANCE


def test_skipped_tokens_skip_their_matmuls(serve):
    served, ids, rows = serve(routed()), prompt(200), Counter()
    for name, module in served.runner.model.named_modules():
        if isinstance(module, LinearBase):
            module.register_forward_pre_hook(lambda _, inputs, name=name: rows.update({name: len(inputs[0])}))
    served.generate((ids, {}), new=1)
    report = served.model(torch.tensor([ids]), prompt_length=200, output_routing=True).routing
    assert report.decisions.float().mean() < 0.8
    for unit, ran in zip(served.model.config.routed_units(), report.decisions, strict=True):
        for name in ("q", "output") if unit.attends else ("mlp_in", "mlp_out"):
            assert rows[f"model.layers.{unit.layer}.{name}"] == ran.sum()


def test_the_pass_that_graphs_capture(serve, monkeypatch):
    """A graph gets only the inputs that it was captured with. Dynamo must also trace that pass whole."""
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")
    served = serve(routed(), enforce_eager=False, max_num_batched_tokens=33, max_num_seqs=2)
    state, replayed = served.runner.model_state, []
    prepare = state.prepare_inputs

    def as_in_a_graph(batch, req_states):
        inputs = prepare(batch, req_states)
        if batch.decode_graph_eligible:
            replayed.append(batch.num_reqs)
            return state.prepare_dummy_inputs(batch.num_reqs, batch.num_tokens)
        return inputs

    monkeypatch.setattr(state, "prepare_inputs", as_in_a_graph)
    served.check((prompt(20), {}), (prompt(21, 1), DENSE))
    assert 2 in replayed
    assert not served.runner.model.model.do_not_compile
    monkeypatch.setattr(served.llm.llm_engine.engine_core.engine_core.scheduler, "max_num_scheduled_tokens", 1)
    served.check((prompt(14, 2), {}), new=2)  # its chunks look like decode steps


def test_with_vllms_drafts(serve):
    served = serve(
        routed(),
        speculative_config={
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 2,
        },
    )
    served.check((prompt(200), {}), (prompt(150, 1), {"budget": 0.9}), new=12)


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(serve, parallel):
    """Llama 3's one KV head is copied to both ranks, and GPT-2's tied embeddings to both stages."""
    name = "llama-3" if parallel.startswith("tensor") else "gpt2"
    serve(routed(name), max_num_batched_tokens=48, **{parallel: 2}).check(*MIXED)


def test_a_bad_budget_fails_its_own_request(serve):
    served = serve(routed())
    for budgets in (
        {"budget": 7},
        {"budget": "low"},
        {"budget": 0.01},
        {"prompt_budget": "auto"},
        {"prompt_budget": [1]},
    ):
        with pytest.raises(VLLMValidationError, match="udget"):
            served.generate((prompt(9), budgets))
    served.check((prompt(9), {}))
