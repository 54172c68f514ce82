"""With routing off, the model takes what the stock one takes: a static cache, and `torch.compile` as one graph."""

import pytest
import tiny
import torch
from cases import close, mask_of
from torch._dynamo.testing import CompileCounter
from transformers import CompileConfig, StaticCache

from hf_mod import MoDError
from hf_mod.model.dynamic_cache import prepare_cache
from hf_mod.model.engine_registry import REFERENCE
from hf_mod.model.passes import make_pass
from hf_mod.model.unrouted import backbone_can_run, run_backbone

pytestmark = pytest.mark.usefixtures("no_grad")
IDS, MASK = tiny.token_ids(2, 9), mask_of("xxxxxxxxx", "...xxxxxx")
GREEDY = {"attention_mask": MASK, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize(
    ("name", "preset"), [("llama", "retrofit"), ("gpt2", "paper"), ("gemma2", "retrofit"), ("mixtral", "paper+no-ops")]
)
def test_a_static_cache_gives_the_stock_text(name, preset):
    model, expected = tiny.routed(name, preset), tiny.dense(name).generate(IDS, **GREEDY)
    for options in ({"cache_implementation": "static"}, {"cache": StaticCache(model.config, max_cache_len=16)}):
        output = model.generate(IDS, budget=1.0, **options, **GREEDY)
        assert isinstance(output.cache, StaticCache)
        close(output.logits, expected.logits)


def test_generate_compiles_its_steps_as_one_graph():
    torch.compiler.reset()
    dense, counter = tiny.dense(num_hidden_layers=1), CompileCounter()
    model, config = tiny.wrap(dense, budget=1.0), CompileConfig(fullgraph=True, backend=counter, mode=None)
    config._compile_all_devices = True
    config.to_dict = lambda: {"fullgraph": True, "backend": counter}  # its own would copy the counter
    model.generation_config.compile_config = None
    model._valid_auto_compile_criteria = lambda *arguments: True
    model._default_compile_config = lambda: config
    close(model.generate(IDS, cache_implementation="static", **GREEDY).logits, dense.generate(IDS, **GREEDY).logits)
    assert counter.frame_count == 1


def test_a_compiled_pass_is_one_graph_and_its_cache_goes_on():
    torch.compiler.reset()
    dense = tiny.dense(num_hidden_layers=1)
    model, expected = tiny.wrap(dense, budget=1.0), dense(IDS, MASK).logits
    output = torch.compile(model, backend="eager", fullgraph=True)(IDS[:, :8], MASK[:, :8])
    close(output.logits[:, 3:], expected[:, 3:8])
    close(model(IDS[:, 8:], MASK, cache=output.cache).logits, expected[:, 8:])


@pytest.mark.parametrize(("options", "message"), [({}, "budget=1.0"), ({"budget": 1.0, "labels": IDS}, "no labels")])
def test_what_a_static_cache_cannot_do_is_refused(options, message):
    model = tiny.routed()
    with pytest.raises(MoDError, match=message):
        model(IDS, cache=StaticCache(model.config, max_cache_len=16), **options)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_the_backbone_stands_in_for_the_plain_path(name):
    decoder = tiny.routed(name).model

    def request(ids, mask=None, positions=None, cache=None, budget=1.0):
        return make_pass(decoder, decoder.batch(ids, mask, positions, cache), cache, False, budget)

    def hidden(run):
        cache, gaps = prepare_cache(decoder.config, None), torch.tensor([[0, 1, 2, 7, 8, 9, 20, 21, 22]])
        pieces = [run(decoder, request(IDS[:, a:b], MASK[:, :b], cache=cache)) for a, b in ((0, 7), (7, 8), (8, 9))]
        return [result.hidden for result in (*pieces, run(decoder, request(IDS, positions=gaps)))]

    close(hidden(run_backbone), hidden(REFERENCE.run))
    assert backbone_can_run(decoder, request(IDS, MASK))
    assert not backbone_can_run(decoder, request(IDS, budget=0.75))
    assert not backbone_can_run(decoder, request(IDS, positions=torch.arange(9)[None] % 4))
