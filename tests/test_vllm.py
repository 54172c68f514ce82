"""The parts of the vLLM plugin that need no vLLM. `.ci/check-vllm` runs the rest against the real one."""

import sys
from itertools import combinations, product
from types import SimpleNamespace

import pytest
import tiny
import torch

from hf_mod import MoDError
from hf_mod.vllm import register
from hf_mod.vllm.budgets import Budgets
from hf_mod.vllm.coverage import check_checkpoint

BLOCK = 8


def params(scored=False, **budgets):
    return SimpleNamespace(extra_args=budgets, prompt_logprobs=0 if scored else None, prompt_logprob_token_ids=None)


@torch.no_grad()
def test_blocks_with_one_hash_have_the_same_keys():
    model, ids, requests = tiny.routed(prompt_budget=0.6, prompt_tail=4), tiny.token_ids(1, 4 * BLOCK), []
    for length, budget, prompt_budget in product((3, 12, 15, 30), (1.0, 0.75), (1.0, 0.6)):
        asked = {"budget": budget, "prompt_budget": prompt_budget}
        budgets = Budgets.of(model.config, params(**asked), length)
        keys = model(ids, prompt_length=length, engine="torch", **asked).cache.layers[-1].keys
        requests.append(([budgets.block_key(start, start + BLOCK) for start in range(0, 4 * BLOCK, BLOCK)], keys))
    shared = 0
    for ((hashes, keys), (other_hashes, others)), blocks in product(combinations(requests, 2), range(1, 5)):
        if hashes[:blocks] == other_hashes[:blocks]:
            torch.testing.assert_close(keys[:, :, : blocks * BLOCK], others[:, :, : blocks * BLOCK])
            shared += 1
    assert shared > 20


def test_a_scored_prompt_is_neither_routed_nor_skimmed():
    assert Budgets.of(tiny.prompts_alone().config, params(scored=True), 100).is_dense
    config = tiny.skimming().config
    assert Budgets.of(config, params(), 500).skims
    assert not Budgets.of(config, params(scored=True), 500).skims


@pytest.mark.parametrize("value", [0, 7, -1, float("nan"), "low", [0.5], 0.01])
@pytest.mark.parametrize("name", ["budget", "prompt_budget"])
def test_a_bad_budget_is_refused(name, value):
    with pytest.raises(MoDError, match="udget"):
        Budgets.of(tiny.routed(prompt_budget=0.6).config, params(**{name: value}), 0)


def test_the_paper_preset_is_refused():
    with pytest.raises(MoDError, match="does not cover keep_kv=false"):
        check_checkpoint(tiny.routed(preset="paper").config)


def test_a_vllm_that_cannot_be_hooked_into_is_named_and_left_alone(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.99"))
    register()
    assert "will not load in vLLM 0.99" in caplog.text
