"""Question routing, against the same in hf-mod's own `forward`."""

import pytest
import torch
from conftest import BLOCK, TOLERANCE, prompt, routed

from tests import tiny

DENSE = {"prompt_budget": 1.0}


def skimming(name="llama", gate=1, changes=None, **routing):
    """Its gate passes every prompt of 160 tokens or more, or for -1 none."""
    routing = routing or {"budget": 1.0, "budgets": [1.0]}
    model = routed(name, changes, prompt_budget="auto", shortest_skim=160, end_of_turn=tiny.EOS, **routing)
    return tiny.with_gate(model, gate)


def deepened_on_demand(served, output):
    ids = torch.tensor([output.prompt_token_ids])
    done = served.model.generate(ids, max_new_tokens=len(output.outputs[0].token_ids), return_dict_in_generate=True)
    return done.cache.layers[0].skim.readings[0].demanded.any()


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3"])
def test_skimming_and_deepening_on_demand_under_chunked_prefill(serve, name):
    changes = {"use_sliding_window": False, "layer_types": ["full_attention"] * 4} if name == "qwen3" else None
    served = serve(skimming(name, changes=changes), max_num_batched_tokens=112, max_num_seqs=4)
    system = [*prompt(20, 5), tiny.EOS, *prompt(250, 6), tiny.EOS, 1]
    requests = (prompt(30, 1), {}), (prompt(400), {}), (prompt(200, 2), DENSE), (system, {})
    outputs = served.check(*requests, new=12)
    assert served.error(outputs[1], **DENSE) > 100 * TOLERANCE < served.error(outputs[3], **DENSE)
    assert deepened_on_demand(served, outputs[1]) or name == "gpt2"  # whose answer repeats one token


def test_a_prompt_that_the_gate_refuses_is_dense_and_shared(serve):
    served, text = serve(skimming(gate=-1), max_num_batched_tokens=112), prompt(400)
    assert served.error(served.generate((text[:300], {}))[0], **DENSE) < TOLERANCE
    assert served.check((text, DENSE))[0].num_cached_tokens == 9 * BLOCK


def test_estimates_never_reach_another_request(serve):
    served, text = serve(skimming(), max_num_batched_tokens=112), prompt(300)
    (first,) = served.check((text, {}), new=30)
    follow_up = [*text, *first.outputs[0].token_ids, *prompt(10, 1)]
    (second,) = served.generate((follow_up, {}))
    assert second.num_cached_tokens == 10 * BLOCK
    assert served.error(second, **DENSE) < TOLERANCE


@pytest.mark.parametrize("step", [112, 512])
def test_requests_that_arrive_together_share_only_what_is_exact(serve, step):
    served, text = serve(skimming(), max_num_batched_tokens=step), prompt(300)
    outputs = served.generate((text[:100], {}), (text, {}), (text, DENSE), ([*text[:200], 1, 2], {}))
    assert all(output.num_cached_tokens for output in outputs[1:])
    assert max(served.error(outputs[index], **DENSE) for index in (0, 2, 3)) < TOLERANCE


def test_deepening_leaves_alone_what_another_request_has_made_exact(serve):
    served, text = serve(skimming()), prompt(330)
    engine = served.llm.llm_engine
    served.llm.enqueue([{"prompt_token_ids": text}], served.params(new=40))
    engine.step(), engine.step()
    served.llm.enqueue([{"prompt_token_ids": text[:200]}], served.params(new=1))
    served.llm.wait_for_completion(use_tqdm=False)
    assert served.check((text, DENSE))[0].num_cached_tokens == 10 * BLOCK


def test_a_preempted_answer_goes_on_as_the_dense_model(serve):
    served = serve(skimming(), num_gpu_blocks_override=14, max_model_len=256, disable_log_stats=False)
    _, output = served.generate((prompt(185), DENSE), (prompt(180, 1), {}), new=30)
    assert served.preemptions
    assert served.error(output, steps=slice(2)) < TOLERANCE
    assert served.error(output, steps=slice(-2, None), **DENSE) < TOLERANCE


def test_beside_requests_that_route_every_token(serve):
    served = serve(skimming(budget=0.75), max_num_batched_tokens=112)
    served.check((prompt(40), {}), (prompt(300, 1), {"budget": 1.0}), (prompt(200, 2), {}))


def test_in_bfloat16(serve):
    """Rounding flips some routes, so this only shows an answer nearer to the routed model than to the dense."""
    served = serve(skimming(budget=0.75), dtype="bfloat16", max_num_batched_tokens=112)
    routed_tokens, skimmed = served.generate((prompt(20), {}), (prompt(300, 1), {"budget": 1.0}), new=1)
    assert served.error(routed_tokens) < served.error(routed_tokens, budget=1.0, **DENSE) / 2
    assert served.error(skimmed, budget=1.0) < served.error(skimmed, budget=1.0, **DENSE) / 2


def test_with_two_tensor_parallel_ranks(serve):
    served = serve(skimming(), tensor_parallel_size=2, max_num_batched_tokens=112)
    (output,) = served.check((prompt(400), {}), new=12)
    assert served.error(output, **DENSE) > 100 * TOLERANCE


def test_where_it_cannot_run_it_is_dense_and_says_so(serve, log):
    served = serve(skimming("mistral"))
    assert "runs every prompt at full depth, because vLLM frees the keys that leave a sliding window" in log.text
    assert served.error(served.generate((prompt(300), {}))[0], **DENSE) < TOLERANCE
