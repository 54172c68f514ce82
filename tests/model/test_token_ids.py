"""An index without an embedding never reaches a look-up."""

import pytest
import tiny
import torch
from transformers import StaticCache

from hf_mod import MoDError
from hf_mod.model import token_ids
from hf_mod.quantize import quantized

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(2, 6)


def ending_in(value, ids=IDS):
    ids = ids.clone()
    ids[-1, -1] = value
    return ids


@pytest.mark.parametrize("int8", [False, True])  # an int8 embedding would read -1 as its last row
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_every_way_in_refuses_an_id_out_of_range(engine, int8):
    model = tiny.routed("gpt2")
    model = quantized(model) if int8 else model
    model.set_engine(engine)
    size = model.config.vocab_size
    ways = [
        model,
        model.model,
        lambda ids: model(ids[:, -1:], cache=model(IDS).cache),
        lambda ids: model(ids, cache=StaticCache(model.config, max_cache_len=8), budget=1.0),
        lambda ids: model(IDS, labels=ids),
        lambda ids: model(IDS, token_type_ids=ids),
        lambda ids: model.generate(ids, max_new_tokens=1, repetition_penalty=1.2),
    ]
    for way in ways:
        for value in (-1, size, 2**40):
            with pytest.raises(MoDError, match=f"holds {value}, but this model takes only 0 to {size - 1}"):
                way(ending_in(value))
    assert model(ending_in(size - 1)).logits.isfinite().all()


def test_fractions_and_positions_without_an_embedding_are_refused():
    model = tiny.routed("gpt2")
    with pytest.raises(MoDError, match="whole numbers"):
        model(IDS.float())
    for value in (-1, model.config.max_position_embeddings):
        with pytest.raises(MoDError, match=f"position_ids holds {value}"):
            model(IDS, position_ids=ending_in(value, torch.arange(6)[None]))


def test_a_pad_token_without_an_embedding_is_refused_once_a_row_needs_it():
    model = tiny.routed()
    first = model.generate(IDS, max_new_tokens=1, pad_token_id=-1)[:, -1].tolist()
    with pytest.raises(MoDError, match="pad_token_id holds -1"):
        model.generate(IDS, max_new_tokens=4, pad_token_id=-1, eos_token_id=first[0])


def test_an_id_that_cannot_be_read_gives_nan_in_its_row_alone(monkeypatch):
    model = tiny.routed()
    cache = model(IDS).cache
    expected = model(IDS[:, :1], cache=model(IDS).cache).logits
    monkeypatch.setattr(token_ids, "is_readable", lambda indices, decoding=False: not decoding)  # as on a GPU
    logits = model(ending_in(10**6, IDS[:, :1]), cache=cache).logits
    assert torch.equal(logits[0], expected[0])
    assert logits[1].isnan().all()
