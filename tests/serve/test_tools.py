"""Tool calls, reasoning and structured output, in chat completions and in the Responses API."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
import torch
from scripted import byte_tokenizer, saying
from serving import serving

from hf_mod.chat.call_formats import call_format
from hf_mod.serve.grammar import GrammarCompiler

CALLED = '{"name": "tide", "arguments": {"high": true}}'
SAID = ["Ċ", "<think>", "Low.", "</think>", "Wait.", "<tool_call>", CALLED, "</tool_call>", "<|im_end|>"]
ASKED = [{"role": "user", "content": "Can we sail?"}]


class Tide(pydantic.BaseModel, extra="forbid"):
    high: bool


class Forecast(pydantic.BaseModel, extra="forbid"):
    tides: list[Tide] = pydantic.Field(max_length=2)
    port: str = pydantic.Field(max_length=4)
    wind: int = pydantic.Field(ge=0, le=12)


SCHEMAS = {"tide": Tide.model_json_schema(), "forecast": Forecast.model_json_schema()}
FUNCTIONS = [{"name": name, "description": "", "parameters": schema} for name, schema in SCHEMAS.items()]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMAS["forecast"]}}


@pytest.fixture(scope="module")
def client():
    tokenizer = byte_tokenizer("qwen3", SAID)
    with serving(saying(tokenizer, SAID), tokenizer) as client:
        yield client


def test_reasoning_text_and_calls_come_apart(client):
    answer = client.answer(ASKED, tools=TOOLS)
    assert (answer.reasoning, answer.text, answer.calls) == ("Low.", "Wait.", [("tide", {"high": True})])
    assert (answer.finish, answer.usage["completion_tokens_details"]) == ("tool_calls", {"reasoning_tokens": 3})
    assert client.answer(ASKED).text == f"Wait.<tool_call>{CALLED}</tool_call>"
    cut = client.answer(ASKED, tools=TOOLS, max_tokens=5)
    assert (cut.text, cut.calls, cut.finish) == ("Wait.<tool_call>", [], "length")


def test_with_the_choice_none_no_call_is_begun(client):
    answer = client.answer(ASKED, tools=TOOLS, tool_choice="none")
    assert (answer.text[:5], "<tool_call>" in answer.text, answer.calls) == ("Wait.", False, [])


def test_a_reply_can_be_sent_back_with_results_in_any_order(client):
    def prompt(*messages):
        ids = client.send("/tokenize", {"messages": [*ASKED, *messages], "tools": TOOLS}).json()["tokens"]
        return client.service.tokenizer.decode(ids)

    said = client.replies("chat/completions", messages=ASKED, tools=TOOLS)[0]["choices"][0]["message"]
    said["tool_calls"].append({"id": "second", "type": "function", "function": {"name": "forecast", "arguments": ""}})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": call["id"]} for call in said["tool_calls"]]
    assert prompt(said, *results) == prompt(said, *results[::-1])
    for part in "Low.", "Wait.", CALLED, '{"name": "forecast", "arguments": {}}':
        assert part in prompt(said, *results)


def test_thinking_can_be_turned_off(client):
    def end(**fields):
        return client.service.tokenizer.decode(client.send("/tokenize", {"messages": ASKED} | fields).json()["tokens"])

    assert end(reasoning_effort="none") == end(chat_template_kwargs={"enable_thinking": False}) != end()


def test_sampled_answers_in_one_batch_each_fit_their_own_schema(client):
    def fits(name):
        form = {"type": "json_schema", "json_schema": {"name": name, "schema": SCHEMAS[name]}}
        for answer in client.answers("a", response_format=form, n=8, temperature=9, seed=0, max_tokens=200):
            jsonschema.validate(json.loads(answer.text), SCHEMAS[name])
        return answer.finish

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fits, SCHEMAS)) == ["stop", "stop"]


def test_reasoning_may_come_before_the_json(client):
    options = {"model": "m", "max_tokens": 200}
    message = (
        client.openai.chat.completions.parse(messages=ASKED, response_format=Forecast, **options).choices[0].message
    )
    assert (message.reasoning_content, type(message.parsed)) == ("Low.", Forecast)
    assert isinstance(client.openai.responses.parse(model="m", input="a", text_format=Tide).output_parsed, Tide)
    closes = {str(client.service.tokenizer.convert_tokens_to_ids("}")): 100}
    assert client.answer("a", response_format={"type": "json_object"}, logit_bias=closes).text == "{}"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        *[
            ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, "cannot be compiled")
            for schema in (
                {"type": "colour"},
                {"$ref": "#/$defs/none"},
                {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(9999)} | {9999: {}}},
                {"type": "string", "pattern": "("},
                {"type": "integer", "minimum": 2, "maximum": 1},
                {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
            )
        ],
        ({"response_format": FORMAT, "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "moon"}}}, "moon"),
        ({"tools": TOOLS * 2}, "same name"),
    ],
)
def test_what_cannot_be_enforced_is_refused(client, fields, cause):
    assert cause in client.refusal("chat/completions", messages=ASKED, stream=True, **fields)


def test_a_schema_that_would_compile_for_ever_is_refused(client, monkeypatch):
    monkeypatch.setattr("hf_mod.serve.grammar_trial.SECONDS", 0.5)
    schema = {"type": "string", "allOf": [{"pattern": f"a{number}"} for number in range(100)]}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert "too long" in client.refusal("completions", prompt="a", response_format=form)


@pytest.mark.parametrize(
    ("template", "tags"),
    [
        ("qwen2_5", ("<tool_call>", "</tool_call>")),
        ("qwen2_5", ()),
        ("llama3_1", ()),
        ("mistral_7b_v0_3", ()),
        ("mistral_medium_3_5", ()),
    ],
)
def test_a_call_is_enforced_in_each_format(template, tags):
    tokenizer = byte_tokenizer(template, tags=tags)
    hurry = dict.fromkeys(map(str, tokenizer.convert_tokens_to_ids(["]", "[TOOL_CALLS]"])), 20)
    hurry[str(tokenizer.eos_token_id)] = 40
    options = {"tools": TOOLS, "temperature": 1, "seed": 0, "n": 2, "max_tokens": 200, "logit_bias": hurry}
    with serving(saying(tokenizer), tokenizer) as client:
        required = client.answers(ASKED, tool_choice="required", **options)
        named = client.answers(ASKED, tool_choice={"type": "function", "function": {"name": "tide"}}, **options)
    assert [[name for name, _ in answer.calls] for answer in named] == [["tide"], ["tide"]]
    for answer in required + named:
        assert (answer.finish, answer.text) == ("tool_calls", "")
        for name, arguments in answer.calls:
            jsonschema.validate(arguments, SCHEMAS[name])


def test_a_strict_tool_leaves_the_text_free_and_holds_the_call(client):
    answer = client.answer(
        ASKED, tools=[{"function": FUNCTIONS[1] | {"strict": True}}], max_tokens=400, parallel_tool_calls=False
    )
    ((name, arguments),) = answer.calls
    assert (answer.reasoning, answer.text, name) == ("Low.", "Wait.", "forecast")
    Forecast.model_validate(arguments)


@pytest.mark.parametrize(
    ("template", "opening"),
    [("qwen2_5", "So <tool_call>\n"), ("llama3_1", ""), ("mistral_7b_v0_3", "So [TOOL_CALLS][")],
)
def test_once_the_model_opens_a_call_it_can_only_name_a_tool(template, opening):
    def allowed_after(text):
        grammar = compiler.compile(None, call_format(tokenizer.chat_template, "llama"), SCHEMAS)
        scores = grammar(tokenizer.encode(text), torch.zeros(len(tokenizer)))
        return tokenizer.decode(scores.isfinite().nonzero()[:, 0])

    tokenizer = byte_tokenizer(template, tags=())
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    assert allowed_after(opening + '{"name": "') == "ft"
    assert tokenizer.eos_token in allowed_after("So")


def test_a_response_is_the_same_whole_and_streamed(client):
    def said(response):
        return [{name: item[name] for name in item.keys() - {"id", "call_id"}} for item in response["output"]]

    request = {"input": "Can we sail?", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTIONS[0]}]}
    (whole,), events = (client.replies("responses", stream=stream, **request) for stream in (False, True))
    assert (
        said(whole)
        == said(events[-1]["response"])
        == said({"output": [e["item"] for e in events if e["type"].endswith("item.done")]})
    )
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["delta"] for event in events if "delta" in event] == ["Low.", "Wait.", '{"high": true}']
    with client.openai.responses.stream(model="m", **request) as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.output[2].name, response.status) == ("Wait.", "tide", "completed")
    assert client.replies("responses", max_output_tokens=2, **request)[0]["status"] == "incomplete"


def test_a_responses_items_make_the_prompt_of_the_same_chat(client):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    items = client.replies("responses", input=ASKED, tools=tools)[0]["output"]
    result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "06:40"}
    usage = client.replies("responses", input=[*ASKED, *items, result], tools=tools)[0]["usage"]
    said = client.replies("chat/completions", messages=ASKED, tools=TOOLS)[0]["choices"][0]["message"]
    chat = {"messages": [*ASKED, said, {"role": "tool", "content": "06:40"}], "tools": TOOLS}
    assert usage["input_tokens"] == client.send("/tokenize", chat).json()["count"]
    for field, value in {
        "previous_response_id": "resp_1",
        "background": True,
        "tools": [{"type": "web_search"}],
    }.items():
        assert field in client.refusal("responses", input="a", **{field: value})
