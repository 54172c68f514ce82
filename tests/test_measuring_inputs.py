"""Whatever the measuring commands and the data reader are given, they finish or raise a `MoDError`."""

import inspect
import json
from contextlib import chdir, suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hf_mod import MoDError
from hf_mod.bench import bench
from hf_mod.compare import compare
from hf_mod.data import load_tokens
from hf_mod.data.prompts import read_prompts
from hf_mod.evaluate import evaluate
from hf_mod.routes import routes
from hf_mod.sweep import sweep

MODEL, TOKENIZER = tiny.prompts_alone(), tiny.tokenizer()
TEXT = "Whoever opens the last door finds a small room, with one chair and no window at all."
SMALL = {
    evaluate: {"windows": 1, "length": 48},
    sweep: {"windows": 1, "length": 48, "runs": 1},
    compare: {"max_new_tokens": 1},
    bench: {"prompt_tokens": 8, "new_tokens": 1, "runs": 1, "stock": False},
    routes: {"answer": "Yes"},
    load_tokens: {},
}
NUMBERS = [-1, 0, 2.5, 5e-324, 1e308, float("nan"), float("inf"), 10**18, 2**63, -(2**63), 10**400]
NESTED = [[], [[1]], [["a"]], {"a": 1}, b"a"]
TEXTS = ["", "\ud83d", "a\udcff", "\0"]


def call(function, **changes):
    given = {"model": MODEL, "data": "text.txt", "text": TEXT, "tokenizer": TOKENIZER, "engine": "torch"}
    given = {name: value for name, value in given.items() if name in inspect.signature(function).parameters}
    return function(**given | SMALL[function] | changes)


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("odd")), open("text.txt", "w", 1) as file:
        print(TEXT, file=file)
        yield


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "tokenizer"]


@pytest.mark.parametrize("function", SMALL)
@settings(max_examples=40)
@given(data=st.data())
def test_an_odd_argument_is_taken_or_refused(function, data):
    name = data.draw(st.sampled_from(arguments(function)))
    with suppress(MoDError):
        call(function, **{name: data.draw(st.sampled_from([*NUMBERS, *NESTED, *TEXTS]))})


@pytest.mark.parametrize("function", SMALL)
@pytest.mark.parametrize("value", [[[1]], {"a": 1}, "\ud83d", 2**63])
def test_the_refusal_names_the_argument(function, value):
    for name in arguments(function):
        with pytest.raises(MoDError, match=rf"\b{name} (must be|is not valid UTF-8|is out of range)"):
            call(function, **{name: value})


@pytest.mark.parametrize("function", [evaluate, sweep, compare, bench, routes])
def test_a_tokenizer_that_is_larger_than_the_model(function):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["oe", "er", "e "])
    with pytest.raises(MoDError, match="ids past the model's 259"):
        call(function, tokenizer=tokenizer, **({"data": None} if function is bench else {}))


KEYS = st.sampled_from(
    "text question answer context choices messages role content tools tool_calls function name arguments "  # noqa: SIM905
    "history paragraphs qas title label weight system chosen rejected \ud83d".split()
)
VALUES = st.recursive(
    st.sampled_from([None, True, *NUMBERS, *TEXTS, "user", "assistant", "tool", "[1]", '{"a": 1}']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=2)
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ROWS = st.builds(
    dict.__or__,
    st.sampled_from([{}, {"question": "Q", "answer": "A"}])
    | st.builds(lambda one, other: {"messages": [CHAT[0] | one, CHAT[1] | other]}, FIELDS, FIELDS),
    FIELDS,
)


@settings(max_examples=100)
@given(ROWS)
@example({"messages": [{"role": "\ud83d", "content": "a"}, *CHAT]})
def test_an_odd_row_is_read_as_valid_text_or_refused(row):
    with open("row.json", "w") as file:
        json.dump([row], file)
    with suppress(MoDError):
        assert load_tokens("row.json", TOKENIZER).highest_id < tiny.VOCABULARY
    with suppress(MoDError):
        for prompt in read_prompts("row.json", None):
            assert json.dumps([prompt.messages, prompt.references], ensure_ascii=False).encode()


def test_parquet_with_invalid_unicode():
    pq.write_table(pa.table({"text": pa.array([b"caf\xe9"]).view(pa.string())}), "bad.parquet")
    with pytest.raises(MoDError, match="is not valid Parquet"):
        load_tokens("bad.parquet", TOKENIZER)
