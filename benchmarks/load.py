"""Requests a second, and time to the first token, of `hf-mod serve` beside `transformers serve`, on loopback.

All servers are started first, and then take turns on the same prompts. A trial round finds stock's best settings.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openai
from results import markdown

from hf_mod.checkpoint.names import read_json
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.data import load_tokens
from hf_mod.export import export
from hf_mod.terminal.progress import note

BATCHING = "--continuous-batching --cb-block-size 256 --cb-num-blocks 64 --cb-max-batch-tokens 1024"
STOCK = [f"--dtype {dtype} {more}".strip() for dtype in ("float32", "bfloat16") for more in ("", BATCHING)]
REQUEST = "{}\n\nSummarise this text."


class Side(NamedTuple):
    client: openai.OpenAI
    model: str
    fields: dict[str, float]


class Reply(NamedTuple):
    first_token: float  # seconds
    usage: Any


def _without_an_end(folder: Path, copy: Path, last_token: int) -> Path:
    """Its end-of-sequence token is the vocabulary's rarest, so that every answer has the full length."""
    copy.mkdir()
    for file in folder.resolve().iterdir():
        if file.name != "generation_config.json":
            (copy / file.name).symlink_to(file)
    settings = read_json(folder / "generation_config.json") | {"eos_token_id": last_token, "_from_model_config": False}
    (copy / "generation_config.json").write_text(json.dumps(settings))
    return copy


@contextmanager
def _server(module: str, model: Path, options: str = "") -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", module, "serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
    log = model.with_name(f"{port}.log")
    with log.open("w") as output, subprocess.Popen(command + options.split(), stdout=output, stderr=output) as process:
        try:
            while True:
                if process.poll() is not None:
                    sys.exit(f"error: {module} serve {options} has ended:\n{log.read_text()}")
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
                yield client
        finally:
            process.terminate()


def _ask(side: Side, new_tokens: int, prompt: str) -> Reply:
    started, first = time.perf_counter(), None
    for chunk in side.client.chat.completions.create(
        model=side.model,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=new_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=side.fields,
    ):
        if first is None and any(choice.delta.content for choice in chunk.choices):
            first = time.perf_counter()
    return Reply((first or time.perf_counter()) - started, chunk.usage)


def _round(side: Side, prompts: list[str], clients: int, new_tokens: int) -> tuple[float, list[Reply]]:
    """Requests a second, and the replies. Each client sends its next request when its last one is answered."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(partial(_ask, side, new_tokens), prompts))
    return len(prompts) / (time.perf_counter() - started), replies


def _rows(clients: int, rounds: dict[str, list[tuple[float, list[Reply]]]]) -> Iterator[list[Any]]:
    """The sides are stock, ours without routing, and ours with it."""
    rates = [np.array([rate for rate, _ in own]) for own in rounds.values()]
    for index, (name, own) in enumerate(rounds.items()):
        replies = [reply for _, replies in own for reply in replies]
        prompt, answer, realised = (
            statistics.mean(getattr(reply.usage, field, None) or 1 for reply in replies)
            for field in ("prompt_tokens", "completion_tokens", "realised_prompt_budget")
        )
        ratios = [rates[index] / base for base in rates[:index]]
        yield [
            *(name, clients, len(replies), f"{prompt:,.0f} + {answer:.0f}", f"{realised:.3f}"),
            f"{np.median(rates[index]):.2f}",
            *(f"{each:.2f}" for each in np.percentile([reply.first_token for reply in replies], [50, 95])),
            *(f"{np.median(each):.2f} ({each.min():.2f}-{each.max():.2f})" for each in ratios),
            *[""] * (2 - index),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of a chat model that routes prompts")
    parser.add_argument("--data", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--prompt-budget", type=float, default=0.625)
    parser.add_argument("--prompt-tokens", type=int, default=960, help="without the chat template's")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--runs", type=int, default=2, help="in each, a client sends two requests")
    parser.add_argument("--stock", action="append", metavar="OPTIONS", help="settings to try for transformers serve")
    options = parser.parse_args()
    tokenizer, rows = load_tokenizer(options.model), list[list[Any]]()
    count = 1 + sum(options.clients) * (1 + 2 * options.runs)
    windows = load_tokens(options.data, tokenizer).windows(options.prompt_tokens).evenly(count)
    if len(windows) < count:
        parser.error(f"{options.data} is too short for {count} different prompts")
    prompts = [REQUEST.format(text) for text in tokenizer.batch_decode(windows)]

    def take_turns(sides: dict[str, Side], requests: int, clients: int) -> dict[str, tuple[float, list[Reply]]]:
        asked = [prompts.pop() for _ in range(requests)]
        return {name: _round(side, asked, clients, options.new_tokens) for name, side in sides.items()}

    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        export(options.model, work / "exported")
        dense = _without_an_end(work / "exported", work / "dense", len(tokenizer) - 1)
        routed = _without_an_end(options.model, work / "routed", len(tokenizer) - 1)
        stock = {
            each: Side(stack.enter_context(_server("transformers.cli.transformers", dense, each)), str(dense), {})
            for each in options.stock or STOCK
        }
        client = stack.enter_context(_server("hf_mod", routed))
        ours = {
            f"hf-mod, prompt budget {budget:g}": Side(client, str(routed), {"budget": 1, "prompt_budget": budget})
            for budget in (1, options.prompt_budget)
        }
        take_turns(stock | ours, 1, 1)
        for clients in options.clients:
            trial = {name: rate for name, (rate, _) in take_turns(stock, clients, clients).items()}
            for name, rate in trial.items():
                note(f"{clients} at once: {rate:.2f} a second with {name}")
            best = max(trial, key=trial.__getitem__)
            sides = {f"Stock, `{best}`": stock[best]} | ours
            rounds = [take_turns(sides, 2 * clients, clients) for _ in range(options.runs)]
            rows += _rows(clients, {name: [each[name] for each in rounds] for name in sides})
    headings = ["Server", "Clients", "Requests", "Tokens", "Realised", "Requests a second"]
    print(markdown([*headings, "First token, median", "95th percentile", "Against stock", "From routing"], rows))


if __name__ == "__main__":
    main()
