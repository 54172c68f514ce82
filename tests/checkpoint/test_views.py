"""The functions behind the commands, on one model in memory that others use at the same time."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from accelerate.hooks import ModelHook, add_hook_to_module

from hf_mod.bench import bench
from hf_mod.engines import plan
from hf_mod.evaluate import evaluate
from hf_mod.generate import generate
from hf_mod.routes import routes


def continued(model, **options):
    return generate(model, "hello there", max_new_tokens=12, tokenizer=tiny.tokenizer(), chat=False, **options)


def test_threads_get_what_each_would_get_alone():
    settings = [{"budget": 0.5}, {"budget": 1.0}, {"budget": 0.6, "hold_budget": True}, {"engine": "torch"}]
    settings += [{"temperature": 1.0, "seed": seed} for seed in (1, 2)]
    model, gate = tiny.routed(), threading.Barrier(len(settings), timeout=300)

    def in_step(module, inputs):
        gate.wait()

    model.generation_config.eos_token_id = None
    alone = [continued(copy.deepcopy(model), **options) for options in settings]
    model.register_forward_pre_hook(in_step)
    with ThreadPoolExecutor(len(settings)) as threads:
        assert list(threads.map(lambda options: continued(model, **options), settings)) == alone
    assert len(set(map(str, alone))) == len(settings)


CALLS = {
    "generate": lambda model, text, **options: generate(model, "Hi", max_new_tokens=2, temperature=1.0, **options),
    "bench": lambda model, text, **options: bench(model, text, prompt_tokens=8, new_tokens=1, runs=1, **options),
    "routes": lambda model, text, **options: routes(model, "Hello", **options),
    "evaluate": lambda model, text, **options: evaluate(model, text, windows=1, length=16, **options),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_changes_nothing_even_while_it_runs(name, training, text):
    model, tokenizer, seen = tiny.routed(dtype=torch.bfloat16), tiny.tokenizer(), []
    model.model.backbone.layers[1].train(training)

    def state():
        configs = model.config.to_dict(), model.generation_config.to_dict(), model.model.engine
        modes = [module.training for module in model.modules()], [weight.dtype for weight in model.parameters()]
        return configs, modes, torch.get_rng_state().tolist(), tokenizer.padding_side

    before = state()
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: seen.append(state()))
    CALLS[name](model, text, budget=0.6, hold_budget=True, engine="torch", tokenizer=tokenizer)
    assert seen
    assert all(each == before for each in (*seen, state()))


def test_calls_share_what_the_engine_has_prepared(monkeypatch):
    model, lowered, lower = tiny.routed(), [], plan._lower
    monkeypatch.setattr(plan, "_lower", lambda decoder: lowered.append(1) or lower(decoder))
    assert [continued(model, budget=budget)["engine"] for budget in (0.5, 0.9)] == ["cpu", "cpu"]
    assert len(lowered) == 1


def test_the_settings_reach_a_model_that_accelerate_has_hooked():
    model = tiny.routed()
    expected = continued(model, budget=0.5)
    assert continued(add_hook_to_module(model, ModelHook()), budget=0.5) == expected
