"""The checks of .ci/check-clients: `python clients.py ADDRESS MODEL`. Each client keeps its own default settings."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import jsonschema
import lm_eval
import openai
from langchain_openai import ChatOpenAI
from llama_index.core.llms import ChatMessage
from llama_index.llms.openai_like import OpenAILike
from lm_eval.tasks import TaskManager
from pydantic import BaseModel

ADDRESS, MODEL = sys.argv[1:]
URL, QUESTION = f"{ADDRESS}/v1", "What is the capital of France? Answer in one short sentence."
CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Canada": "Ottawa", "Ghana": "Accra"},
    **{"Australia": "Canberra", "Iceland": "Reykjavík", "Bhutan": "Thimphu", "Moldova": "Chișinău"},
}
REPLIES = 200


class Capital(BaseModel):
    city: str
    country: str


class Verdict(BaseModel):
    mood: Literal["happy", "sad", "angry"]
    certain: bool


SCHEMAS = {
    "Name a city and its country, as JSON.": Capital.model_json_schema() | {"additionalProperties": False},
    'What is the mood of "I lost my keys"? Answer as JSON.': Verdict.model_json_schema()
    | {"additionalProperties": False},
    "List up to three ages, as JSON.": {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 120},
        "maxItems": 3,
    },
    "Give a postcode and a price, as JSON.": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]{2}$"},
            "price": {"type": ["number", "null"]},
        },
        "required": ["code", "price"],
        "additionalProperties": False,
    },
}


def check_openai() -> str:
    client = openai.OpenAI(base_url=URL, max_retries=0)
    asked: Any = [{"role": "user", "content": "Name the capital of France and its country, as JSON."}]
    parsed = (
        client.chat.completions.parse(model=MODEL, messages=asked, response_format=Capital).choices[0].message.parsed
    )
    assert isinstance(parsed, Capital)
    assert "Paris" in client.responses.create(model=MODEL, input=QUESTION).output_text
    finished = cut = 0
    for number, (request, schema) in enumerate(SCHEMAS.items(), 1):
        form: Any = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        while wanted := REPLIES * number // len(SCHEMAS) - finished:
            options: Any = {"n": wanted, "temperature": 1, "seed": finished + cut, "max_tokens": 48}
            asked = [{"role": "user", "content": request}]
            for choice in client.chat.completions.create(
                model=MODEL, messages=asked, response_format=form, **options
            ).choices:
                if choice.finish_reason == "stop":
                    jsonschema.validate(json.loads(choice.message.content or ""), schema)
                finished, cut = finished + (choice.finish_reason == "stop"), cut + (choice.finish_reason != "stop")
            assert cut < REPLIES
    return f"parse gave {parsed!r}; {finished} sampled replies finished and fit their schemas; {cut} more were cut off"


def check_langchain() -> str:
    chat = ChatOpenAI(model=MODEL, base_url=URL)
    whole = chat.invoke(QUESTION).content
    assert "Paris" in whole
    assert "".join(chunk.content for chunk in chat.stream(QUESTION)) == whole
    structured = chat.with_structured_output(Capital).invoke("Name the capital of France and its country, as JSON.")
    assert isinstance(structured, Capital)
    return f"chat and streaming gave {whole!r}; structured output gave {structured!r}"


def check_llama_index() -> str:
    chat, asked = OpenAILike(model=MODEL, api_base=URL, is_chat_model=True), [ChatMessage(content=QUESTION)]
    whole = chat.chat(asked).message.content
    assert "Paris" in whole
    assert "".join(chunk.delta for chunk in chat.stream_chat(asked)) == whole
    completion = OpenAILike(model=MODEL, api_base=URL, max_tokens=8).complete("The capital of France is").text
    assert "Paris" in completion
    return f"chat and streaming gave {whole!r}; a completion gave {completion!r}"


def _harness_tasks() -> list[str]:
    """One task of each kind that the harness has, from a file, so that no data set is needed."""
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "city": city, "choices": [cities[at - 1], city]}
        for at, (country, city) in enumerate(CAPITALS.items())
    ]
    Path("capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    asked = {"doc_to_text": "The capital of {{country}} is", "doc_to_target": "{{city}}"}
    kinds = {
        "multiple_choice": asked | {"doc_to_target": 1, "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
        "loglikelihood": asked
        | {"doc_to_target": " {{city}}", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
        "loglikelihood_rolling": {
            "doc_to_text": "",
            "doc_to_target": "{{city}} is the capital of {{country}}.",
            "metric_list": [{"metric": "word_perplexity"}],
        },
        "generate_until": asked
        | {
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}}, "test_split": "test"}
    Path("tasks").mkdir()
    for kind, task in kinds.items():
        Path("tasks", f"{kind}.yaml").write_text(json.dumps({"task": kind, "output_type": kind} | data | task))
    return list(kinds)


def check_harness() -> str:
    tasks, manager = _harness_tasks(), TaskManager(include_path="tasks", include_defaults=False)
    served, local = (
        lm_eval.simple_evaluate(backend, arguments, tasks, task_manager=manager, bootstrap_iters=0, device="cpu")
        for backend, arguments in {
            "local-completions": {"model": MODEL, "base_url": f"{URL}/completions"},
            "hf": {"pretrained": MODEL, "dtype": "float32"},
        }.items()
    )
    lines = []
    for task in tasks:
        for name, score in served["results"][task].items():
            if name.endswith(",none") and "stderr" not in name:
                own = local["results"][task][name]
                lines.append(f"{task} {name.removesuffix(',none')}: {score:.6g} served, {own:.6g} by hf")
                assert abs(score - own) <= 1e-3 * own, lines[-1]
    texts = ([sample["resps"] for sample in each["samples"]["generate_until"]] for each in (served, local))
    assert next(texts) == next(texts)
    return "; ".join(lines)


def check_guidellm() -> str:
    options = ["--backend", f"kind=openai_http,target={ADDRESS}", "--profile", "kind=concurrent,streams=2"]
    options += [
        "--constraint",
        "kind=max_requests,count=6",
        "--data",
        "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
    ]
    subprocess.run(["guidellm", "run", *options], check=True, stdout=subprocess.DEVNULL)
    requests = json.loads(Path("benchmarks.json").read_text())["benchmarks"][0]["requests"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    assert (lengths, requests["errored"]) == ([8] * 6, [])
    return f"{len(lengths)} requests succeeded, and none failed"


CHECKS = {
    "langchain-openai": check_langchain,
    "llama-index-llms-openai-like": check_llama_index,
    "guidellm": check_guidellm,
    "lm-eval": check_harness,
    "openai": check_openai,
}
for package, check in CHECKS.items():
    print(f"{package} {version(package)}: {check()}", flush=True)
