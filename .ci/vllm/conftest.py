"""Tiny checkpoints, vLLM engines for them, and the comparison with hf-mod's PyTorch reference."""

import logging
from contextlib import ExitStack

import pytest
import torch
from vllm import LLM, SamplingParams

from tests import tiny

TOLERANCE, BLOCK = 1e-4, 32
BOTH_ROUTERS = {"budget": 0.75, "prompt_budget": 0.6, "prompt_tail": 8}


def routed(name="llama", changes=None, **routing):
    """vLLM's attention takes no head that is smaller than 32."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2} if name.startswith("gpt2") else {"head_dim": 32}
    model = tiny.wrap(tiny.dense(name, **sizes | (changes or {})), **routing or BOTH_ROUTERS)
    model.config.text_config.dtype = torch.float32  # as `convert` writes it
    model.set_engine("torch")
    return model


def prompt(length, seed=0):
    return tiny.token_ids(1, length, seed)[0].tolist()


@torch.no_grad()
def along(model, ids, answer, **budgets):
    """The reference's log-probabilities before each of the answer's tokens."""
    options = {"prompt_length": len(ids), "logits_to_keep": 1, **budgets}
    steps = [model(torch.tensor([ids]), **options)]
    for token in answer[:-1]:
        steps.append(model(torch.tensor([[token]]), cache=steps[-1].cache, **options))
    return torch.cat([step.logits[0] for step in steps]).log_softmax(-1)


class Served:
    def __init__(self, model, folder, **options):
        tiny.save(folder, model)
        options = {"enforce_eager": True, "max_model_len": 512, "max_num_seqs": 8, "block_size": BLOCK} | options
        options |= {"kv_cache_memory_bytes": 2**24, "kernel_config": {"enable_jit_warmup": False}}
        self.model, self.llm = model, LLM(str(folder), **{"dtype": "float32", "max_logprobs": -1} | options)

    @staticmethod
    def params(new=6, **params):
        return SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, logprobs=-1, detokenize=False, **params)

    def generate(self, *requests, **params):
        """Each request is a prompt and its budgets."""
        each = [self.params(extra_args=budgets or None, **params) for _, budgets in requests]
        return self.llm.generate([{"prompt_token_ids": ids} for ids, _ in requests], each, use_tqdm=False)

    def error(self, output, steps=slice(None), **budgets):
        """The largest difference from the reference's log-probabilities, along vLLM's answer."""
        answer = output.outputs[0]
        theirs = torch.tensor([[step[token].logprob for token in range(tiny.VOCABULARY)] for step in answer.logprobs])
        return float(
            (along(self.model, output.prompt_token_ids, answer.token_ids, **budgets) - theirs)[steps].abs().max()
        )

    def check(self, *requests, **options):
        outputs = self.generate(*requests, **options)
        errors = [self.error(output, **budgets) for output, (_, budgets) in zip(outputs, requests, strict=True)]
        print(f"largest difference: {max(errors):.1e}")
        assert max(errors) < TOLERANCE, errors
        return outputs

    @property
    def preemptions(self):
        return sum(each.value for each in self.llm.get_metrics() if each.name == "vllm:num_preemptions")

    @property
    def runner(self):
        return self.llm.llm_engine.model_executor.driver_worker.model_runner


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """The engine is in the test's own process, so that one call's requests arrive together."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with ExitStack() as stack:

        def start(model, **options):
            served = Served(model, tmp_path / "model", **options)
            stack.callback(served.llm.llm_engine.engine_core.shutdown)
            return served

        yield start


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog
