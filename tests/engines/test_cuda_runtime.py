"""The runtime and question routing on the CUDA engine, against the same requests on the PyTorch reference."""

from unittest import mock

import pytest
import tiny
import torch
from cases import mask_of
from targets import GPU, INTERPRETER

from hf_mod.engines.cuda.engine import CudaEngine
from hf_mod.engines.plan import checked_plan
from hf_mod.model import reading
from hf_mod.model.trace import Trace
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import SamplingParams

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.parametrize("target", [INTERPRETER, GPU])]
TEXT = tiny.token_ids(1, 400)[0].tolist()


@pytest.fixture
def passes():
    """Those that the CUDA engine is given from now on."""
    with mock.patch.object(CudaEngine, "run", autospec=True, side_effect=CudaEngine.run) as run:
        yield lambda: [call.args[2] for call in run.call_args_list]


def served(model, engine, waves, params, **options):
    """Each wave's requests arrive together. Returns the sequences, and all that they have said."""
    model.set_engine(engine)
    runtime, sequences, outputs = Runtime(model, **options), [], []
    for wave in waves:
        for ids, budgets in wave:
            sequences.append(runtime.sequence(ids, params, on_output=outputs.append, **budgets))
            runtime.submit(sequences[-1])
        while runtime.busy:
            runtime.step()
    assert {(each.finish_reason, each.engine) for each in sequences} == {("length", engine)}
    said = {f"{at} {name}": value for at, each in enumerate(sequences) for name, value in each.realised_budgets.items()}
    for at, each in enumerate(sequences):
        said |= {f"{at} tokens": str(each.answer_ids), f"{at} cached": each.cached_tokens}
    return sequences, said | dict(enumerate(sorted(output.logprob.value for output in outputs)))


def test_chunks_steps_and_drafts_at_any_budgets_share_passes_and_blocks(target, passes):
    dense = tiny.dense("qwen2", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    model = tiny.wrap(dense, prompt_budget=0.6, prompt_tail=2).to(target.device)
    budgets = [{"budget": 1.0, "prompt_budget": 0.6}, {"budget": 0.6, "prompt_budget": 1.0}, {"budget": 0.9}]
    waves = [[([7] * 6, budgets[1]), (TEXT[50:53], budgets[2]), (TEXT[:25], budgets[0])], [(TEXT[:22], budgets[0])]]
    options = {"params": SamplingParams(5, logit_bias={7: 6}, logprobs=0), "block_size": 4, "step_tokens": 20}
    sequences, ours = served(model, "cuda", waves, **options)
    assert ours == pytest.approx(served(model, "torch", waves, **options)[1], abs=1e-4)
    assert sequences[3].cached_tokens == 20
    mixed = [each for each in passes() if each.thresholds is not None]
    assert any(each.prompt and each.batch.past and each.batch.rows == 3 for each in mixed)
    assert any(each.batch.generated and each.batch.length > 1 for each in mixed)  # with drafts


def test_warming_up_captures_a_graph_for_each_bucket(target):
    (model := tiny.wrap(tiny.dense(num_hidden_layers=1), budget=1.0).to(target.device)).set_engine("cuda")
    (runtime := Runtime(model, max_sequences=6)).warm_up()
    steps = checked_plan(model.model).derived["cuda"].steps
    assert sorted(bucket for (bucket, *_), step in steps.items() if step.replay) == [1, 2, 4, 8]
    assert not runtime.busy


def test_the_runtime_skims_and_deepens_on_demand(target, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PLACES", 9)
    model, waves = tiny.skimming("gemma2").to(target.device), [[(TEXT[:260], {})]]
    params = SamplingParams(3, logit_bias={TEXT[100]: 4}, logprobs=0)
    (sequence,), ours = served(model, "cuda", waves, params)
    assert ours == pytest.approx(served(model, "torch", waves, params)[1], abs=1e-4)
    assert sequence.reading.skimmed.any()
    assert sequence.reading.demanded.any()


def test_generate_skims_a_padded_batch(target):
    model, ids = tiny.skimming().to(target.device), torch.tensor([TEXT[:200], TEXT[200:]], device=target.device)
    inputs = {"input_ids": ids, "attention_mask": mask_of("." * 195 + "x" * 5, "." * 3 + "x" * 197).to(target.device)}
    inputs |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**inputs, engine="cuda", trace=(trace := Trace()))
    torch.testing.assert_close(ours.logits, model.generate(**inputs, engine="torch").logits, atol=1e-4, rtol=1e-4)
    assert trace.engine == "cuda"
    assert not trace.reports()[0].decisions[-1, 1, 3:].all()
