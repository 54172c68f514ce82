"""The harness's "hf-mod" backend: every request gets its own context as the prompt."""

import json
import runpy
import sys
from functools import partialmethod
from types import SimpleNamespace

import pytest
import tiny
import torch

from hf_mod import MoDError

pytest.importorskip("lm_eval", reason="needs lm-eval, from the dev extra")
pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:The prompt budget does not apply")]

TOKENIZER = tiny.tokenizer()
TEXT = "Whoever opens the last door in the corridor finds a small room, with one chair and no window at all."
MAX_LENGTH = 64


@pytest.fixture(scope="module")
def model():
    return tiny.prompts_alone()


def backend(model, **options):
    from hf_mod.harness import RoutedLM

    return RoutedLM(pretrained=model, tokenizer=TOKENIZER, max_length=MAX_LENGTH, **options)


def requests(pairs):
    return [SimpleNamespace(args=pair, task_name="task") for pair in pairs]


def alone(model, context, continuation, prompt=True):
    ids, size = (
        TOKENIZER(context + continuation, return_tensors="pt").input_ids[:, -MAX_LENGTH - 1 :],
        len(continuation),
    )
    logits = model(ids[:, :-1], prompt_length=(ids.shape[1] - size) * prompt).logits[0, -size:]
    return float(logits.log_softmax(-1).gather(1, ids[0, -size:, None]).sum())


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 3}, {"batch_size": 3, "logits_cache": False}, {"batch_size": "auto", "max_batch_size": 2}],
    ids=str,
)
def test_batched_padded_truncated_and_grouped_requests_score_as_each_alone(model, options):
    assert TOKENIZER("!").input_ids == [0]  # what the harness pads with
    pairs = [
        *((TEXT[:40], choice) for choice in "abc"),  # one pass serves all three
        (TEXT[:30], TEXT[30:40] + "a"),  # the same tokens, with another boundary
        (TEXT[:40] + "!!", "a"),  # the same again, once padded
        (TEXT[:24], TEXT[24:28]),
        (TEXT[:90], TEXT[90:]),  # truncated
        (TEXT[10:85], TEXT[85:]),  # to the same tokens
    ]
    scores = [score for score, _ in backend(model, **options).loglikelihood(requests(pairs))]
    assert scores == pytest.approx([alone(model, *pair) for pair in pairs], abs=1e-3)
    assert all(abs(score - alone(model, *pair, prompt=False)) > 5e-3 for score, pair in zip(scores, pairs, strict=True))


def test_a_perplexity_task_has_no_prompt(model):
    from lm_eval.models.huggingface import HFLM

    dense = HFLM(pretrained=tiny.dense(), tokenizer=TOKENIZER, max_length=MAX_LENGTH)
    scores = [each.loglikelihood_rolling(requests([(TEXT,)])) for each in (backend(model), dense)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_the_stock_backend_warns_and_a_dense_model_is_refused(model):
    from lm_eval.models.huggingface import HFLM

    with pytest.warns(UserWarning, match="python -m hf_mod.harness"):
        HFLM(pretrained=model, tokenizer=TOKENIZER).loglikelihood(requests([(TEXT[:40], "a")]))
    with pytest.raises(MoDError, match="not a routed model"):
        backend(tiny.dense())


def test_the_command_scores_and_generates_at_a_given_prompt_budget(model, tmp_path, monkeypatch):
    from lm_eval.api.registry import model_registry
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))  # slow
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(model_registry, "_objs", {k: v for k, v in model_registry._objs.items() if k != "hf-mod"})
    monkeypatch.delitem(sys.modules, "hf_mod.harness", raising=False)
    model.save_pretrained("routed")
    TOKENIZER.save_pretrained("routed")
    contexts = TEXT[:30], TEXT[:49]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": context}) for context in contexts))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    tasks = {
        "scored": {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]},
        "written": {"output_type": "generate_until", "generation_kwargs": {"until": ["</s>"], "max_gen_toks": 12}},
    }
    for name, task in tasks.items():
        task |= common | {"task": name, "doc_to_text": "{{text}}", "doc_to_target": " door"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    command = "harness --model hf-mod --model_args pretrained=routed,prompt_budget=0.7 --device cpu --batch_size 2"
    command += " --tasks scored.yaml,written.yaml --log_samples --output_path results"
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_module("hf_mod.harness", run_name="__main__")

    def answers(task):
        (file,) = (tmp_path / "results").rglob(f"samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"][0] for line in file.read_bytes().splitlines()]

    def expected(budget):
        monkeypatch.setattr(model.config, "prompt_budget", budget)
        prompts = [torch.tensor([TOKENIZER(context).input_ids]) for context in contexts]
        texts = (model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :] for ids in prompts)
        return [alone(model, context, " door") for context in contexts], TOKENIZER.batch_decode(list(texts), True)

    asked, own = expected(0.7), expected(0.6)
    scores = [float(score) for score, _ in answers("scored")]
    assert scores == pytest.approx(asked[0], abs=1e-3)
    assert scores != pytest.approx(own[0], abs=1e-2)
    assert answers("written") == asked[1] != own[1]


def test_half_a_character_is_replaced_and_an_id_without_an_embedding_is_refused(model):
    lm = backend(model)
    assert lm.loglikelihood(requests([("a\ud83d", " b")])) == lm.loglikelihood(requests([("a\ufffd", " b")]))
    lm.tokenizer = tiny.tokenizer()
    lm.tokenizer.add_tokens(["door"])
    for ask, second in (lm.loglikelihood, " b"), (lm.generate_until, {"max_gen_toks": 1}):
        with pytest.raises(MoDError, match="ids past the model's"):
            ask(requests([("\ud83d door", second)]))
