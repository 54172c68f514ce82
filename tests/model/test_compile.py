"""Top-k routing is one static graph, forward and backward."""

import pytest
import tiny
import torch
from cases import close, plain
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.mark.parametrize(
    ("name", "preset", "depth", "routing"),
    [
        ("llama", "paper", 1, {}),
        ("gpt2", "paper", 1, {"causal": "predictor"}),
        ("mistral", "retrofit", 2, {"routed_layers": [1]}),
    ],
)
def test_one_graph_serves_all_tokens_of_a_shape(name, preset, depth, routing):
    """Tracing takes seconds for each layer, so only one case has a dense layer as well."""
    torch.compiler.reset()
    model = tiny.wrap(tiny.dense(name, num_hidden_layers=depth), preset=preset, **routing).train()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, parameters = torch.compile(model, backend=counter, fullgraph=True), list(model.parameters())
    for seed in range(3):
        ids = tiny.token_ids(2, 80, seed)
        ours, eager = (run(ids, labels=ids, routing="topk").loss for run in (compiled, model))
        close(ours, eager)
        close(torch.autograd.grad(ours, parameters), torch.autograd.grad(eager, parameters))
    assert counter.frame_count == 1
    calls = {str(node.target) for node in counter.graphs[0].graph.nodes}
    assert not any(word in call for call in calls for word in ("nonzero", "bincount", "scalar_dense"))
    assert not calls & {"item", "tolist"}


def test_a_compiled_model_follows_its_checkpoint_and_its_budget(tmp_path, no_grad):
    torch.compiler.reset()
    saved, ids = plain(tiny.wrap(tiny.dense(num_hidden_layers=1), preset="paper")), tiny.token_ids(2, 40)
    saved.model.budget_table.capacities.mul_(0.5)
    saved.save_pretrained(tmp_path)
    model = type(saved).from_pretrained(tmp_path)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for budget in (0.75, 0.5):
        model.set_budget(budget)
        close(compiled(ids, routing="topk").logits, saved(ids, routing="topk", budget=budget).logits)


def test_eager_topk_never_reads_a_value_from_the_device():
    """Tensors on the meta device have no values, so any such read would raise."""
    model, ids = tiny.routed(preset="paper").train().to("meta"), tiny.token_ids(2, 40).to("meta")
    model(ids, labels=ids).loss.backward()
    assert model.model.routes["block_1"].router.weight.grad is not None
